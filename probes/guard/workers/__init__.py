"""The guard's half in each worker: from a check in a step to a verdict."""
