"""Keeps a trace folder within its cap, in a thread that the serving thread never waits for."""
