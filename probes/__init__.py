"""The guard, its probes and the hook API."""
