"""The probes that need no engine: `torch.embedding`, embedding layers and `check_ids`."""
