"""Checks a model's weights after they have changed, so that no request has to find the fault."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tokensan.probes.diagnosis.weights import Fields, Weights, largest_magnitude, layer_of
from tokensan.probes.guard.scheduling.health import note_broken_weights
from tokensan.tracer.records import Action, Cause, Event, Severity
from tokensan.tracer.write.writer import emit

NON_FINITE, ALL_ZERO = "non_finite", "all_zero"


class _Parameter(NamedTuple):
    path: str
    module: nn.Module
    name: str
    weight: Tensor

    @property
    def full_name(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")


class WeightCheck:
    """A matrix may be zero by design. It is a fault if the model needs it, or it was not before."""

    def __init__(self, weights: Weights, needed: Collection[str], engine_id: str) -> None:
        """`needed` names the modules with whose weight at zero no output can be right."""
        self.fatal: Fields | None = None  # finite weights from which no reply can be right
        self._weights, self._needed, self._engine_id = weights, needed, engine_id
        self._zero_by_design: set[str] | None = None
        self._witness: _Parameter | None = None
        self._reported: Fields | None = None

    def check(self, after: str, change: int) -> None:
        """Record the first broken parameter. `change` numbers the changes, alike on all ranks."""
        parameters = self._parameters()
        sizes = _largest_magnitudes([each.weight for each in parameters])
        pairs = [*zip(parameters, sizes, strict=True)]
        matrices = [each for each in parameters if each.weight.dim() > 1]
        zero = [each for each, size in pairs if size == 0 and each.weight.dim() > 1]
        if self._zero_by_design is None:
            self._zero_by_design = {
                each.full_name for each in zero if each.path not in self._needed
            }
        zero = [each for each in zero if each.full_name not in self._zero_by_design]
        zero.sort(key=lambda each: each.path not in self._needed)
        is_fatal = bool(zero) and (zero[0].path in self._needed or 2 * len(zero) > len(matrices))
        non_finite = [each for each, size in pairs if _is_broken(each.weight, size)]
        broken, defect = (
            (zero, ALL_ZERO) if is_fatal or not non_finite else (non_finite, NON_FINITE)
        )
        found = self._describe(broken, defect) if broken else None
        if found is not None and is_fatal:
            found["affects_everyone"] = True
        if found is not None and found != self._reported:
            record_weight(found | {"after": after}, f"weights-{self._engine_id}-{change}")
            note_broken_weights()
        self._reported, self._witness = found, zero[0] if is_fatal else None
        self.fatal = found | {"after": after} if found and is_fatal else None

    def is_still_fatal(self) -> bool:
        """Look at one parameter again: a trainer may have written weights with no call of ours."""
        witness = self._witness
        return witness is not None and not largest_magnitude(getattr(witness.module, witness.name))

    def _parameters(self) -> list[_Parameter]:
        found: dict[int, _Parameter] = {}  # a tied weight is read once
        for path, module in self._weights.model.named_modules():
            for name, weight in self._weights.tensors_of(module):
                found.setdefault(id(weight), _Parameter(path, module, name, weight))
        return [*found.values()]

    def _describe(self, broken: list[_Parameter], defect: str) -> Fields:
        first = broken[0]
        names = self._weights.describe(*first) if defect == NON_FINITE else {}
        place = {"parameter": first.full_name, "layer": layer_of(first.path)}
        return place | names | {"defect": defect, "count": len(broken)}


def record_weight(weight: Fields, call_id: str) -> None:
    fields = {"cause": Cause.BROKEN_WEIGHT, "action": Action.OBSERVED, "call_id": call_id}
    emit(Event.WEIGHT, Severity.FAULT, weight=weight, **fields)


def _largest_magnitudes(weights: list[Tensor]) -> list[float]:
    """Launch every reduction before the first is read, so that the device is waited for once."""
    with torch.inference_mode():
        return [*map(float, [largest_magnitude(each) for each in weights])]


def _is_broken(weight: Tensor, size: float) -> bool:
    """A vector may hold -inf by design, as the bias of an expert that is only padding does."""
    if size == math.inf and weight.dim() < 2:
        return bool(weight.float().isposinf().any())
    return not math.isfinite(size)
