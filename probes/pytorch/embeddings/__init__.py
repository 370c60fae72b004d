"""Probes embedding lookups, eager and compiled."""
