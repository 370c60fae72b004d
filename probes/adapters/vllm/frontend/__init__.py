"""The probes in vLLM's front end, where the engine's outputs become replies."""
