"""Matrix products and norms, with each weight laid out once for the fastest kernel at hand.

Decoding reads every weight for a handful of rows, so on a CPU its speed is that of memory.
"""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Op = Callable[[Tensor], Tensor]


def linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> Op:
    is_16_bit = weight.element_size() == 2
    weight = weight.to(device, dtype)
    bias = None if bias is None else bias.to(device, dtype)
    if device.type == "cpu" and dtype == torch.float32:
        if is_16_bit and "fbgemm" in torch.backends.quantized.supported_engines:
            return _stored_in_halves(weight, bias)
        if torch.backends.mkldnn.is_available():
            return _prepacked(weight, bias)
    return functools.partial(F.linear, weight=weight, bias=bias)


def _stored_in_halves(weight: Tensor, bias: Tensor | None) -> Op:
    """Float32 arithmetic over weights that stay 16 bits wide, as the checkpoint has them.

    FBGEMM stores float16. Scaled by a power of two to the top of that range, it holds a bfloat16
    weight exactly, down to 2**-31 of the largest.
    """
    _, exponent = math.frexp(float(weight.abs().max()))
    scale = 2.0 ** (15 - exponent)
    packed = torch.ops.quantized.linear_prepack_fp16(
        weight * scale, None if bias is None else bias * scale
    )
    multiply = torch.ops.quantized.linear_dynamic_fp16.default.op  # past a slow Python wrapper
    unscale = torch.tensor(1 / scale)
    return lambda x: multiply(x, packed).mul_(unscale)


def _prepacked(weight: Tensor, bias: Tensor | None) -> Op:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")


def rms_norm(weight: Tensor, epsilon: float) -> Op:
    if weight.is_cuda or weight.dtype != torch.float32:
        return lambda x: torch.rms_norm(x, weight.shape, weight, epsilon)
    # The same in four kernels. PyTorch's takes twice as many on a CPU: a tenth of a small model's
    # step.
    root = math.sqrt(len(weight))
    scaled, floor = weight * root, torch.tensor(root * math.sqrt(epsilon))
    return lambda x: (x / torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor)).mul_(scaled)
