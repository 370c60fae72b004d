"""Runs a forward pass again to find the operation that first makes a NaN or inf.

It runs on a twin that shares the model's weights, and has no hooks, dropout or compiled code.
The program cannot notice that, as long as every module in the model is a library's.
"""

import contextlib
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tokensan.probes.pytorch.context import reading
from tokensan.probes.pytorch.context.twins import twin_of
from tokensan.probes.pytorch.training.forward import Held, ModelCall
from tokensan.probes.pytorch.training.tensors import is_broken

_PRODUCTS = ("mm", "addmm", "bmm", "convolution")  # elsewhere -inf may be a mask
_FILLS = ("empty", "new_empty", "full", "new_full", "fill", "scalar_tensor", "lift_fresh")


class Birth(NamedTuple):
    module_id: int
    operation: str
    output: Tensor
    is_masked: bool  # it is a softmax, and got a row that is all -inf


def is_whole(model: nn.Module) -> bool:
    """Return whether a forward pass needs no other rank, and writes to no weight."""
    for _, module in reading.submodules(model):
        weights = filter(lambda each: each is not None, module._parameters.values())
        homes = (kind.__module__ for kind in type(module).__mro__)
        is_sharded = any(each.startswith("torch.distributed") for each in homes)
        if is_sharded or vars(module).get("max_norm") is not None:
            return False
        if any(type(each) is not nn.Parameter or each.is_meta for each in weights):
            return False
    return True


def find_birth(model: nn.Module, call: ModelCall) -> Birth | None:
    """Return the first operation whose output is broken, if the model's output is broken again."""
    if any(each is ... or type(each) is dict for each in call.arguments.values()):
        return None  # an object such as a KV cache, which the pass would change
    if not all(each.is_unchanged() for each in call.arguments.values() if type(each) is Held):
        return None
    given = {key: v.tensor.clone() if type(v) is Held else v for key, v in call.arguments.items()}
    args = [each for key, each in given.items() if isinstance(key, int)]
    kwargs = {key: each for key, each in given.items() if isinstance(key, str)}
    finder = _Finder()
    twin = twin_of(model, finder.hooks)
    devices = {each.device.index for each in tree_leaves(given) if getattr(each, "is_cuda", False)}
    with contextlib.ExitStack() as context:
        context.enter_context(contextlib.suppress(Exception))  # not every model can run this way
        context.enter_context(torch.random.fork_rng(devices))
        device, dtype = call.autocast or ("cuda" if devices else "cpu", None)
        context.enter_context(torch.autocast(device, dtype, dtype is not None, cache_enabled=False))
        # The fused attention of `eval()` treats masks differently from the one that was trained.
        attention = torch.backends.mha
        context.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        with finder:
            output = twin(*args, **kwargs)
        if any(map(is_broken, tree_leaves(reading.contents(output) or output))):
            return finder.birth
    return None


class _Finder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.running: list[int] = []  # the ids of the modules that the running twins stand for
        self.birth: Birth | None = None

    def hooks(self, module: nn.Module, table: str) -> dict[int, Any]:
        def enter(*_: Any) -> None:
            self.running.append(id(module))

        def leave(*_: Any) -> None:
            self.running.pop()

        return {-1: leave if table == "_forward_hooks" else enter}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.strip("_")
        if self.birth is not None or func.is_view or name.startswith(_FILLS):
            return func(*args, **(kwargs or {}))
        was_sound = not any(is_broken(each, may_mask=True) for each in tree_leaves(args))
        result = func(*args, **(kwargs or {}))
        output: Any = next(iter(tree_leaves(result)), None)
        if was_sound and is_broken(output, may_mask=name not in _PRODUCTS):
            is_masked = "softmax" in name and bool((args[0] == -math.inf).all(args[1]).any())
            self.birth = Birth(self.running[-1], name, output.clone(), is_masked)
        return result
