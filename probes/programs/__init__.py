"""Explains bad indices in plain PyTorch programs, which have no engine and no requests."""
