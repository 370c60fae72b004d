"""The adapter of the built-in engine."""
