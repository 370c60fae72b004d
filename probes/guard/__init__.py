"""Turns what the kernels find in a step into verdicts, records and failed requests."""
