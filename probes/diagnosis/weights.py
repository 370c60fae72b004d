"""Finds the parameters of a model that are not finite, or are all zero."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

Fields = dict[str, Any]

_LAYER = re.compile(r"(?:^|\.)(\d+)(?:\.|$)")
_FP8_CHUNK = 1 << 24


class Weights:
    """A model's weights. An engine's subclass adds the names that only that engine knows."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def broken_in(self, modules: Iterable[tuple[str, nn.Module]]) -> Fields | None:
        """Describe the first weight that is not finite among these modules' own."""
        for path, module in modules:
            for name, weight in self.tensors_of(module):
                if not is_finite(weight):
                    return self.describe(path, module, name, weight)
            for name, buffer in module.named_buffers(recurse=False):
                # Masks hold -inf on purpose.
                if is_readable(buffer) and largest_magnitude(buffer).isnan():
                    return self.describe(path, module, name, buffer)
        return None

    def tensors_of(self, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        own = module.named_parameters(recurse=False)
        return ((name, weight) for name, weight in own if is_readable(weight))

    def describe(self, path: str, module: nn.Module, name: str, weight: Tensor) -> Fields:
        return {"parameter": f"{path}.{name}".lstrip(".")}


def is_readable(weight: Tensor) -> bool:
    """Return whether a tensor holds floats. Weights that are packed into integers have no NaN."""
    has_values = weight.numel() > 0 and not weight.is_meta
    return has_values and weight.is_floating_point() and "float4" not in str(weight.dtype)


def largest_magnitude(values: Tensor) -> Tensor:
    """Return max(abs(values)), or NaN if there is one, with no second tensor of their size."""
    values = values.detach()
    if values.itemsize == 1:  # fp8 has no reductions
        parts = torch.atleast_1d(values).chunk(values.numel() // _FP8_CHUNK + 1)
        return torch.stack([largest_magnitude(part.float()) for part in parts]).max()
    low, high = values.aminmax()
    return torch.maximum(-low, high).float()


def is_finite(values: Tensor) -> bool:
    return not values.numel() or math.isfinite(float(largest_magnitude(values)))


def layer_of(name: str) -> int | None:
    layer = _LAYER.search(name)
    return int(layer[1]) if layer else None


def dtype_name(values: Tensor) -> str:
    return str(values.dtype).removeprefix("torch.")
