"""Reads what a running program shows of a fault: its stack, samples and tokenizers."""
