"""The two compiled CUDA kernels that DFlash calls directly, in plain PyTorch."""

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding


def install():
    _custom_ops.rms_norm, _custom_ops.rotary_embedding = rms_norm, rotary_embedding


def rms_norm(out, hidden, weight, epsilon):
    """`weight` may have a row for each index of the first dimension."""
    if weight.dim() == 2:
        weight = weight.view(len(weight), *[1] * (hidden.dim() - 2), -1)
    out.copy_(torch.rms_norm(hidden, hidden.shape[-1:], eps=epsilon) * weight)


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox):
    rotated = RotaryEmbedding.forward_static(
        positions, query, key, head_size, cos_sin_cache.shape[1], cos_sin_cache, is_neox
    )
    for tensor, result in zip((query, key), rotated, strict=True):
        if tensor is not None:
            tensor.copy_(result)
