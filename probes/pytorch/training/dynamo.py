"""Keeps torch.compile from compiling our hooks, which it would take for the program's code."""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame

from tokensan.probes.attaching.import_watch import when_imported

_skipped: set[CodeType] = set()


def never_compile(function: Callable[..., Any]) -> None:
    """Have Dynamo run `function` as it is. What it calls may still be compiled."""
    if (code := function.__code__) not in _skipped:
        _skipped.add(code)
        when_imported("torch._dynamo.eval_frame", lambda module: module.skip_code(code))


def uncompiled(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `hook` so that it runs with Dynamo off, and is left out of what Dynamo traces.

    `torch.compiler.disable` would import Dynamo, and break the graph.
    """

    def run(*arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return None
        callback = set_eval_frame(None)
        try:
            return hook(*arguments)
        finally:
            set_eval_frame(callback)

    never_compile(run)
    return run


def set_module_call(call: Callable[..., Any]) -> None:
    """Replace `nn.Module.__call__`, and have Dynamo skip over it as it does over PyTorch's own."""
    replaced = torch.nn.Module.__call__
    torch.nn.Module.__call__ = call  # type: ignore[method-assign]
    for name in ("torch._dynamo.utils", "torch._dynamo.variables.nn_module"):
        if getattr(module := sys.modules.get(name), "unpatched_nn_module_call", None) is replaced:
            vars(module)["unpatched_nn_module_call"] = call
