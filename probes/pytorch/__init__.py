"""Guards and explains PyTorch programs, with or without an engine."""
