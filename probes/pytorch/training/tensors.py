"""Tells whether tensors are finite, with or without waiting for their device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from tokensan.tracer.settings import settings

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SMALL = 1 << 14


def is_plain(value: Any) -> TypeGuard[Tensor]:
    """Return whether `value` is a dense tensor with values, on a CPU or a GPU."""
    return (
        type(value) in (Tensor, nn.Parameter)
        and (value.is_cpu or value.is_cuda)
        and value.layout is torch.strided
        and not value.is_nested
        and value.numel() > 0
    )


def is_float(value: Any) -> TypeGuard[Tensor]:
    return is_plain(value) and value.dtype in _FLOATS


def is_on_a_gpu(tensor: Tensor) -> bool:
    """Return whether reading `tensor` would sync. With the Triton backend a CPU stands for one."""
    return tensor.is_cuda or settings().backend == "triton"


def is_broken(value: Any, *, may_mask: bool = False) -> bool:
    """Return whether `value` is a tensor that holds NaN or inf. With `may_mask`, -inf is sound."""
    if not is_float(value):
        return False
    low, high = map(float, value.detach().aminmax())
    return not high < math.inf or (low == -math.inf and not may_mask)


def first_broken(tensor: Tensor) -> tuple[int, ...]:
    """Return the index of the first NaN or +inf or, if there is none, of the first -inf."""
    broken = ~(tensor < math.inf) if is_broken(tensor, may_mask=True) else tensor.isinf()
    flat = broken.reshape(-1).byte().argmax()
    return tuple(map(int, torch.unravel_index(flat, tensor.shape))) if tensor.dim() else ()


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def parts_to_check(gradient: Tensor) -> list[Tensor]:
    """Return the parts of a gradient in which a NaN would show.

    A NaN in a layer's input or output gradient fills a whole column or row of its weight's
    gradient. So a CPU, on which a full pass is slow, reads only the first row and column of a
    large one. A float16 gradient is read whole, since one entry can overflow alone.
    """
    gradient = getattr(gradient, "_local_tensor", gradient)  # of a DTensor
    gradient = gradient._values() if gradient.is_sparse else gradient
    if not is_float(gradient):
        return []
    if gradient.numel() <= _SMALL or gradient.is_cuda or gradient.dtype is torch.float16:
        return [gradient]
    return [gradient[0], gradient[:, 0]] if gradient.dim() > 1 else [gradient]


class _Group(NamedTuple):
    places: list[int]
    sums: Tensor  # on the host
    copied: Any  # a CUDA event, or None


class Sums:
    """The sums of some tensors, on their way to the host. Only `read` waits for them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        alike: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for place, tensor in enumerate(tensors):
            alike.setdefault((tensor.device, tensor.dtype), []).append(place)
        self._groups = []
        for (device, dtype), places in alike.items():
            wide = torch.promote_types(dtype, torch.float32)
            group, copied = [tensors[at] for at in places], None
            if device.type == "cuda":  # the sums of magnitudes, which take one kernel for all
                sums = torch.stack(torch._foreach_norm(group, 1, dtype=wide))
                sums = sums.to("cpu", non_blocking=True)
                copied = torch.cuda.current_stream(device).record_event()
            else:
                sums = torch.stack([each.sum(dtype=wide) for each in group])
            self._groups.append(_Group(places, sums, copied))

    def have_arrived(self) -> bool:
        return all(each.copied is None or each.copied.query() for each in self._groups)

    def read(self) -> dict[int, float]:
        """Return each tensor's sum, by its place in the list."""
        sums: dict[int, float] = {}
        for group in self._groups:
            if group.copied is not None:
                group.copied.synchronize()
            sums.update(zip(group.places, group.sums.tolist(), strict=True))
        return sums

    def broken(self) -> list[int]:
        """Return the places of the tensors that are not finite."""
        return sorted(place for place, total in self.read().items() if not math.isfinite(total))
