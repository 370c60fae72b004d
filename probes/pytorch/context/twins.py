"""Copies a model for a forward pass that its program cannot notice."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

from tokensan.probes.pytorch.context.reading import submodules

HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_LIBRARIES = (
    *("abc", "builtins", "typing"),
    *("bitsandbytes", "huggingface_hub", "kernels", "peft", "torch", "transformers"),
)

# Takes a module and one of `HOOKS`, and returns that table of hooks for the module's twin.
Hooks = Callable[[nn.Module, str], dict[int, Any]]


def can_run_unnoticed(model: nn.Module) -> bool:
    """Return whether a twin's forward pass would run none of the program's own code."""
    is_watched = any(vars(nn.modules.module)[f"_global{each}"] for each in HOOKS)
    return not is_watched and all(_is_a_librarys(each) for _, each in submodules(model))


def twin_of(model: nn.Module, hooks: Hooks) -> Any:
    """Return a copy with the same tensors, these hooks alone, and no dropout or compiled call."""
    made: dict[int, nn.Module] = {}

    def copy(module: Any) -> Any:
        if module is None or id(module) in made:
            return made.get(id(module))
        if type(module).__name__ == "OptimizedModule":
            return copy(module._orig_mod)
        twin = made[id(module)] = object.__new__(type(module))
        state = {
            name: each.copy() if type(each) in (dict, OrderedDict, list, set) else each
            for name, each in vars(module).items()
            if name not in ("forward", "_compiled_call_impl")
        }
        state |= {table: OrderedDict(hooks(module, table)) for table in HOOKS}
        children = {name: copy(child) for name, child in state["_modules"].items()}
        vars(twin).update(state, _modules=children, training=False)
        return twin

    return copy(model)


def _is_a_librarys(module: nn.Module) -> bool:
    """Return whether a module's class is a library's, and it holds no function of the program's."""
    functions = [inspect.getattr_static(type(module), "forward"), *vars(module).values()]
    homes = [kind.__module__ for kind in type(module).__mro__]
    for function in functions:
        if function is vars(module).get("forward"):
            continue  # the twin drops it
        while type(function) is functools.partial:
            function = function.func
        if callable(function) and not inspect.isfunction(function):
            # A method is bound to the original, whose hooks it would run.
            homes.append("" if inspect.ismethod(function) else type(function).__module__)
        while inspect.isfunction(function):
            homes.append(function.__globals__.get("__name__", ""))
            function = vars(function).get("__wrapped__")
    return all(home.partition(".")[0] in _LIBRARIES for home in homes)
