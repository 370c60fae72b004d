"""The kernels that check and repair ids and logits, in Triton and in PyTorch."""
