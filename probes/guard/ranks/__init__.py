"""Brings verdicts to the scheduler from all of an engine's ranks."""
