"""CUDA graphs on a CPU: a capture lists what runs, and a replay runs that list and no other Python.

As in a real graph, tensors and scalar arguments stay those of the capture. Unlike a real graph,
the list keeps its tensors alive, and the work is done during the capture too.
"""

import contextlib
import functools
import sys
from collections import Counter

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

# Operators written in Python. A graph holds their launches, not their code.
_PYTHON_OPERATORS = ("vllm", "tokensan")
_BELOW_PYTHON = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

replays = Counter()  # by the name of the vLLM function that asked for them
_capturing = None


class Graph:
    def __init__(self):
        self.nodes = []

    def replay(self):
        replays[sys._getframe(1).f_code.co_name] += 1
        with torch.inference_mode():
            for function, args, kwargs, captured in self.nodes:
                result = function(*args, **kwargs)
                for old, new in zip(tree_leaves(captured), tree_leaves(result), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def reset(self):
        self.nodes = []


class _Recorder(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace in _PYTHON_OPERATORS:
            with self:
                return operator.redispatch(_BELOW_PYTHON, *args, **kwargs)
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a tensor was read on the host during a capture")
        result = operator(*args, **kwargs)
        if "empty" not in operator.name():
            _capturing.nodes.append((operator, args, kwargs, result))
        return result


def is_capturing():
    return _capturing is not None


@contextlib.contextmanager
def capture(graph, pool=None, stream=None):
    global _capturing
    _capturing = graph
    try:
        with _Recorder():
            yield
    finally:
        _capturing = None


def kernel(function):
    """Makes `function` one node of a graph. It must give its results by writing to tensors."""

    def run(*args, **kwargs):
        function(*args, **kwargs)

    @functools.wraps(function)
    def launch(*args, **kwargs):
        if _capturing is None or _get_current_dispatch_mode() is None:  # or inside another kernel
            return run(*args, **kwargs)
        _capturing.nodes.append((run, args, kwargs, None))
        with _disable_current_modes():
            return run(*args, **kwargs)

    return launch


def install():
    from torch._inductor.async_compile import AsyncCompile
    from vllm.compilation import cuda_graph
    from vllm.distributed.parallel_state import GroupCoordinator

    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, capture
    torch.cuda.is_current_stream_capturing = is_capturing
    GridExecutor.__call__ = kernel(GridExecutor.__call__)
    bind = AsyncCompile.cpp_pybinding
    AsyncCompile.cpp_pybinding = lambda *args: kernel(bind(*args))
    cuda_graph.weak_ref_tensors = lambda tensors: tensors
    GroupCoordinator.graph_capture = lambda self, context=None: contextlib.nullcontext(context)
    for name, module in tuple(sys.modules.items()):
        if name.startswith("tokensan.") and hasattr(module, "is_capturing"):
            module.is_capturing = lambda device: is_capturing()  # its own asks for a CUDA device
