"""The probes in vLLM's two model runners."""
