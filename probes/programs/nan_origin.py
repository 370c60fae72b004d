"""Finds the module in which a model's first non-finite value is made, by running it with hooks."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_LAYER = re.compile(r"(?:^|\.)(\d+)(?:\.|$)")
_FIELDS = ("layer", "position", "module", "parameter", "kind", "dtype")


class _Born(Exception):
    pass


def find_nan_origin(model: nn.Module, run: Callable[[], object], live: Tensor) -> dict[str, Any]:
    """Call `run`, a forward pass of one sequence, and return its `nan_origin`.

    `live` is false at the sequence's padding, where a NaN harms nobody. What was not seen is None.
    """
    running: list[nn.Module] = []
    names = {module: name for name, module in model.named_modules()}

    def entering(module: nn.Module, args: Any, kwargs: Any) -> None:
        # Only a layer's main input counts: masks and biases hold -inf on purpose.
        values = _first_floats(args[:1] or [kwargs.get("hidden_states")])
        if running and values is not None and _broken(values, live).any():
            raise _Born(_origin(names, running[-1], values, live))
        running.append(module)

    def leaving(module: nn.Module, args: Any, output: Any) -> None:
        values = _first_floats(output)
        if values is not None and _broken(values, live).any():
            raise _Born(_origin(names, module, values, live))
        running.pop()

    with contextlib.ExitStack() as hooks, torch.no_grad(), torch.random.fork_rng(devices=[]):
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(entering, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leaving))
        try:
            with torch.compiler.set_stance("force_eager"):
                run()
        except _Born as born:
            return dict(born.args[0])
    return dict.fromkeys(_FIELDS) | {"kind": "transient"}


def _first_floats(value: Any) -> Tensor | None:
    if isinstance(value, Mapping):
        value = [*value.values()]
    if isinstance(value, list | tuple):
        return _first_floats(value[0]) if value else None
    return value if isinstance(value, Tensor) and value.is_floating_point() else None


def _has_positions(values: Tensor, live: Tensor) -> bool:
    return values.dim() >= 3 and values.shape[:2] == (1, len(live))


def _broken(values: Tensor, live: Tensor) -> Tensor:
    """Return which positions hold a non-finite value, or a single flag for another shape."""
    broken = ~values.isfinite()
    if _has_positions(values, live):
        return broken[0].flatten(1).any(1) & live.to(values.device)
    return broken.any()[None]


def _origin(
    names: dict[nn.Module, str], module: nn.Module, values: Tensor, live: Tensor
) -> dict[str, Any]:
    name, position = names[module], int(_broken(values, live).nonzero()[0])
    own = module.named_parameters(name, recurse=False)
    parameter = next((path for path, each in own if not each.isfinite().all()), None)
    first = values[0, position] if _has_positions(values, live) else values
    layer = _LAYER.search(name)
    return {
        "layer": int(layer[1]) if layer else None,
        "position": int(live[:position].sum()) if _has_positions(values, live) else None,
        "module": name or type(module).__name__,
        "parameter": parameter,
        "kind": "weight" if parameter else "overflow" if first.isinf().any() else "unknown",
        "dtype": str(values.dtype).removeprefix("torch."),
    }
