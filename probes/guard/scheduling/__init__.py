"""The guard's half in the scheduler: from a verdict to the end of its request."""
