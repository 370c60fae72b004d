"""Names the models of a step, their modules and their arguments, as the user knows them."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from tokensan.probes.pytorch.context import reading
from tokensan.probes.pytorch.training.forward import Held, ModelCall, Notes

_WRAPPERS = {"DistributedDataParallel": "module", "OptimizedModule": "_orig_mod"}


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside DDP and torch.compile."""
    while (name := _WRAPPERS.get(type(model).__name__)) and name in model._modules:
        model = reading.attribute(model, name)
    return model


def model_of(call: ModelCall) -> nn.Module | None:
    return None if (model := call.model()) is None else unwrapped(model)


def models_of(notes: Notes) -> list[nn.Module]:
    found = (model for call in notes.calls if (model := model_of(call)) is not None)
    return [*{id(model): model for model in found}.values()]


def about_module(models: list[nn.Module], module_id: int | None) -> dict[str, Any]:
    """Return the fields that name a module, or none if it is in none of `models`."""
    for model in models:
        for path, module in reading.submodules(model):
            if id(module) == module_id:
                kind = type(module).__name__
                return {"module": path or kind, "module_class": kind}
    return {}


def named_tensors(call: ModelCall) -> Iterator[tuple[str, Held]]:
    """Yield the tensors among a call's arguments that still hold what the model got."""
    forward = inspect.getattr_static(type(model_of(call)), "forward", None)
    parameters = inspect.signature(forward).parameters if inspect.isfunction(forward) else {}
    names = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    for key, value in call.arguments.items():
        name = key if isinstance(key, str) else next(iter(names[key + 1 :]), f"args[{key}]")
        inner = value.items() if type(value) is dict else [(None, value)]
        for field, held in inner:
            if type(held) is Held and held.is_unchanged():
                yield f"{name}[{field!r}]" if type(field) is str else name, held
