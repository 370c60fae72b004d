"""Attaches probes to an engine's functions as its modules are imported."""
