"""Explains the errors that PyTorch raises, or is about to raise, for a bad index."""
