"""Copies between host and device that leave the host free to run ahead."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def upload(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    pinned = device.type == "cuda"
    return torch.tensor(values, dtype=dtype, pin_memory=pinned).to(device, non_blocking=True)


class HostCopy:
    """A tensor on its way to the host. Only `wait` blocks."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True, copy=True)
        self._done = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait(self) -> list[Any]:
        if self._done is not None:
            self._done.synchronize()
        return self._copy.tolist()
