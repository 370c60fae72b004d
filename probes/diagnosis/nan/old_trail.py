"""Finds the module that makes the first non-finite value of a forward pass."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tokensan.probes.attaching.own_errors import dispensable

Origin = dict[str, Any]  # a `nan_origin`. What was not observed is None
Parameters = Iterable[tuple[str, Tensor]]

NOTHING: Origin = dict.fromkeys(("layer", "position", "module", "parameter", "kind", "dtype"))
_LAYER = re.compile(r"(?:^|\.)(\d+)(?:\.|$)")


class Trail:
    """Is shown the values of a forward pass in order, and keeps the first that is not finite."""

    def __init__(
        self, own_parameters: Callable[[str], Parameters], live: Tensor | None = None
    ) -> None:
        """`live` is false at a sequence's padding. Without it, the pass is of one token."""
        self._own_parameters, self._live = own_parameters, live
        self.origin: Origin | None = None
        self.steps = 0  # values seen before it
        self.is_closed = False

    def see(self, module: str, values: Tensor) -> None:
        if not self.is_closed and values.itemsize > 1:  # fp8 has no `isfinite`
            with dispensable("the search for a NaN's origin"):  # other ranks wait for this pass
                self._look_at(module, values)

    def _look_at(self, module: str, values: Tensor) -> None:
        live, broken, position = self._live, ~values.isfinite(), None
        if live is not None and values.dim() >= 3 and values.shape[:2] == (1, len(live)):
            broken = broken[0].flatten(1).any(1) & live.to(values.device)
            first = int(broken.int().argmax())
            values, position = values[0, first], int(live[:first].sum())
        if not broken.any():
            self.steps += 1
            return
        parameter = first_broken(self._own_parameters(module))
        self.is_closed = True
        self.origin = {
            "layer": layer_of(module),
            "position": position,
            "module": module,
            "parameter": parameter,
            "kind": "weight" if parameter else "overflow" if values.isinf().any() else "unknown",
            "dtype": dtype_name(values),
        }

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """See what enters and leaves each module of `model`."""
        names = {module: name or type(model).__name__ for name, module in model.named_modules()}
        running: list[str] = []

        def entering(module: nn.Module, args: Any, kwargs: Any) -> None:
            # Only a layer's main input counts: masks and biases hold -inf on purpose.
            for values in _floats(args[:1] or [kwargs.get("hidden_states")])[: bool(running)]:
                self.see(running[-1], values)
            running.append(names[module])

        def leaving(module: nn.Module, args: Any, output: Any) -> None:
            # Further outputs are a residual in an engine, and in a program may be NaN for padding.
            for values in _floats(output)[: None if self._live is None else 1]:
                self.see(names[module], values)
            running.pop()

        with contextlib.ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
            for module in names:
                hooks.enter_context(module.register_forward_pre_hook(entering, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leaving))
            yield


def find_nan_origin(model: nn.Module, run: Callable[[], object], live: Tensor) -> Origin:
    """Call `run`, a forward pass of one sequence, and return its `nan_origin`.

    `live` is false at the sequence's padding, where a NaN harms nobody.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    trail = Trail(lambda module: own_parameters(parameters.items(), module), live)
    with trail.watching(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
        run()
    return trail.origin or NOTHING | {"kind": "transient"}


def own_parameters(parameters: Parameters, module: str) -> Parameters:
    return (each for each in parameters if each[0].rpartition(".")[0] == module)


def first_broken(parameters: Parameters) -> str | None:
    """Return the name of the first parameter with a non-finite value. Quantized ones pass."""
    for name, weight in parameters:
        is_plain = weight.is_floating_point() and weight.itemsize > 1 and weight.numel()
        # `aminmax` needs no second tensor of the weight's size.
        if is_plain and not torch.stack(weight.detach().aminmax()).isfinite().all():
            return name
    return None


def layer_of(name: str) -> int | None:
    layer = _LAYER.search(name)
    return int(layer[1]) if layer else None


def dtype_name(values: Tensor) -> str:
    return str(values.dtype).removeprefix("torch.")


def _floats(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = [*value.values()]
    if isinstance(value, list | tuple):
        return [each for part in value for each in _floats(part)]
    return [value] if isinstance(value, Tensor) and value.is_floating_point() else []
