"""The built-in engine's rejection sampling, in Triton and in PyTorch."""
