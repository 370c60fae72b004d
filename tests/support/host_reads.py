"""Notices when tokensan's own code reads a tensor on the host, which on a GPU is a sync."""

import sys

import torch
from torch.overrides import TorchFunctionMode

READS = {
    *("item", "tolist", "numpy", "cpu", "nonzero", "equal"),
    *("__bool__", "__int__", "__index__", "__float__", "__array__", "__contains__", "__iter__"),
}
GUARD = ("tokensan.probes.", "tokensan.kernels.guard")


class HostReads(TorchFunctionMode):
    """`places` lists the reads made in this thread. What Triton's interpreter reads stands for
    the device's own work, and what the engine reads is its own affair."""

    def __init__(self, but=()):
        super().__init__()
        self.places = []
        self.but = ("tokensan.kernels.guard.board", *but)  # the board is host memory

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in READS and isinstance(args[0], torch.Tensor):
            frame = sys._getframe(1)
            while frame.f_globals["__name__"].startswith("torch."):
                frame = frame.f_back
            module = frame.f_globals["__name__"]
            if module.startswith(GUARD) and module not in self.but:
                self.places.append(f"{module}:{frame.f_lineno} {function.__name__}")
        return function(*args, **(kwargs or {}))
