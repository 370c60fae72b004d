"""Finds a model's parameter or buffer that is not finite."""

from collections.abc import Iterator

from torch import Tensor, nn

from tokensan.probes.pytorch.context import reading
from tokensan.probes.pytorch.training.tensors import is_broken, is_float


def named_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the floating-point parameters and buffers that a forward pass reads."""
    for path, module in reading.submodules(model):
        state = vars(module)
        # In training, running statistics are written and not read: a NaN in them is an effect.
        has_statistics = state.get("track_running_stats") and state["training"]
        buffers = {} if has_statistics else state["_buffers"]
        for name, weight in (state["_parameters"] | buffers).items():
            if is_float(weight):
                yield f"{path}.{name}".lstrip("."), weight


def broken_weight(model: nn.Module, *, frozen_only: bool = False) -> tuple[str, Tensor] | None:
    """Return the first parameter that holds NaN or inf, or buffer that holds NaN.

    Buffers hold inf on purpose, as masks and as the bounds of quantization observers.
    """
    for name, weight in named_weights(model):
        if (frozen_only and weight.requires_grad) or not is_broken(weight):
            continue
        if type(weight) is nn.Parameter or weight.isnan().any():
            return name, weight
    return None
