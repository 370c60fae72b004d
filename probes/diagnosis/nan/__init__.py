"""Finds where a NaN was born."""
