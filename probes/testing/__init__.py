"""Turns the guard on inside a test or a notebook, and plants faults for it."""
