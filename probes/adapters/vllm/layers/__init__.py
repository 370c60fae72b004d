"""The probes inside vLLM's models, which torch.compile traces."""
