"""Finds where a request's NaN was born, from its KV cache and one token computed again.

The cache is a log of every layer at every position. Its lowest broken layer, at that layer's lowest
broken position, brackets the birth. Layers come first, since attention that masks by arithmetic
spreads a NaN to earlier positions of later layers.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from tokensan.probes.attaching.own_errors import dispensable
from tokensan.probes.diagnosis.nan.old_trail import (
    NOTHING,
    Origin,
    Parameters,
    Trail,
    dtype_name,
    first_broken,
    layer_of,
    own_parameters,
)
from tokensan.probes.guard.verdict import Verdict
from tokensan.tracer.records import Event, Severity
from tokensan.tracer.write.writer import emit

T = TypeVar("T")

_BEFORE_THE_CACHE = re.compile(r"input_layernorm|(qkv|\.k|\.v)_(a_)?proj|k_norm|kv_a")
_NOT_FOR_EVERYONE = re.compile(r"embed|wte|wpe|expert")
_SAME_KEYS = 0.05  # the relative error that another kernel and 16 bits may bring


class Attend(Protocol):
    """Stands in for a layer's attention in a replay. Each tensor is [heads, head size]."""

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor: ...


class Evidence(Protocol):
    """One request's KV cache on this rank, and the model that wrote it."""

    layers: Sequence[int]  # the decoder layers of this pipeline stage
    length: int  # positions, up to the one whose logits were NaN
    is_last_stage: bool = True
    inherited_tokens: int = 0  # from the prefix cache, and from a request that had a NaN

    def cache(self, layer: int) -> Tensor:
        """Return [positions, KV heads, keys and then values]. Slots past `length` are stale."""

    def parameters(self, layer: int | None) -> Parameters:
        """Return those of a decoder layer, or with None all the others."""

    def replay(self, position: int, attend: Attend, trail: Trail) -> bool:
        """Compute that one token and its logits for `trail`, or return False. Write no cache."""
        return False

    def on_every_rank(self, value: T) -> list[T]:
        """Return the `value` of each tensor-parallel rank."""
        return [value]


class _Break(NamedTuple):
    """The first broken entry of the cache."""

    layer: int
    position: int
    is_whole: bool  # all its keys and values, as a broken input to the layer makes them


class Examiner:
    """Examines the requests of one model. Every tensor-parallel rank must make the same calls."""

    def __init__(self, *, records: bool = True) -> None:
        self._records = records
        self._known: dict[int | None, Origin] = {}  # weights that break every request, by symptom

    @torch.inference_mode()
    def examine(self, verdict: Verdict, evidence: Evidence) -> Origin | None:
        """Record and return the `nan_origin` of a verdict's request, if this stage holds it."""
        origin = self._origin(verdict, evidence)
        if origin is not None and self._records:
            fields = {"nan_origin": origin, "first_layer": evidence.layers[0]}
            emit(Event.NAN_ORIGIN, Severity.NOTICE, **verdict.identity(), **fields)
        return origin

    def _origin(self, verdict: Verdict, evidence: Evidence) -> Origin | None:
        scans = _agreed(evidence, lambda: _scan(evidence))
        if scans is None:
            return None
        found = [each for each in scans if each]
        entry = min(found, default=None)
        if entry is not None:
            alike = [each.is_whole for each in found if each[:2] == entry[:2]]
            entry = entry._replace(is_whole=len(alike) == len(scans) and all(alike))
        symptom = entry and entry.layer
        known = self._known.get(symptom)
        if known and any(_agreed(evidence, lambda: _is_still_broken(evidence, known)) or ()):
            return known
        origin = _diagnose(evidence, entry, _may_come_from_a_draft(verdict, evidence, entry))
        if origin and _breaks_everyone(origin, entry):
            origin = self._known[symptom] = origin | {"affects_everyone": True}
        return origin


def _agreed(evidence: Evidence, look: Callable[[], T]) -> list[T] | None:
    """Return what each rank saw, or None if one failed. It must not leave the others waiting."""
    seen: list[T] = []
    with dispensable("the search for a NaN's origin"):
        seen.append(look())
    by_rank = evidence.on_every_rank(seen)
    return [each[0] for each in by_rank] if all(by_rank) else None


def _scan(evidence: Evidence) -> _Break | None:
    for layer in evidence.layers:
        entries = evidence.cache(layer)[: evidence.length]
        if not torch.stack(entries.aminmax()).isfinite().all():
            broken = ~entries.isfinite().flatten(1)
            position = int(broken.any(1).int().argmax())
            return _Break(layer, position, bool(broken[position].all()))
    return None


def _may_come_from_a_draft(verdict: Verdict, evidence: Evidence, entry: _Break | None) -> bool:
    """Return whether a draft's row may have spread the NaN to the rows before it.

    The drafts' slots cannot tell: under async scheduling the next step has overwritten them.
    """
    if not verdict.had_drafts or entry is None:
        return verdict.had_drafts
    is_of_this_step = entry.position >= evidence.length - 1 - verdict.column
    return is_of_this_step and entry.is_whole and entry.layer > 0


def _diagnose(evidence: Evidence, entry: _Break | None, may_have_spread: bool) -> Origin | None:
    position = entry.position if entry else evidence.length - 1
    origin, is_clean = _replay(evidence, position, entry)
    if origin and origin["kind"] == "weight" and entry is None and origin["layer"] is not None:
        # Nothing logs the last layer's output, and such a weight breaks it from the start.
        origin = _replay(evidence, 0, entry)[0] or origin
    if origin:
        return origin
    clues = _agreed(evidence, lambda: _clues(evidence, entry, is_clean)) or [NOTHING]
    clue = next((each for each in clues if each["kind"]), clues[0])
    # What looks like a stale slot may be a draft's.
    if clue["kind"] and not (may_have_spread and clue["kind"] == "stale_cache"):
        return clue
    if entry is None and not evidence.is_last_stage:
        return None
    if may_have_spread:
        return _bracket_with_drafts(evidence, entry) | {"dtype": clue["dtype"]}
    return clue | _bracket(evidence, entry) | {"kind": "transient" if is_clean else "unknown"}


def _replay(evidence: Evidence, position: int, entry: _Break | None) -> tuple[Origin | None, bool]:
    """Return the origin that computing one token again shows, and whether it is sure of none."""
    trail = Trail(lambda module: own_parameters(evidence.parameters(layer_of(module)), module))
    attention = _Attention(evidence, position, entry, trail)

    def run() -> tuple[bool, int, Origin | None]:
        has_run = evidence.replay(position, attention, trail)
        return has_run and attention.is_faithful, trail.steps, trail.origin

    by_rank = _agreed(evidence, run)
    if by_rank is None or not all(is_faithful for is_faithful, _, _ in by_rank):
        return None, False
    # After an all-reduce every rank has the NaN, and only one has the weight.
    found = [(steps, not each["parameter"], each) for _, steps, each in by_rank if each]
    if not found:
        return None, True
    return min(found, key=lambda each: each[:2])[2] | {"position": position}, False


class _Attention:
    """Plain attention of one token over the cache, which checks that it follows the real pass."""

    def __init__(
        self, evidence: Evidence, position: int, entry: _Break | None, trail: Trail
    ) -> None:
        self._evidence, self._position, self._entry, self._trail = evidence, position, entry, trail
        self.is_faithful = True

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Any:
        self._trail.is_closed |= self._entry is not None and layer >= self._entry.layer
        if not self._trail.is_closed:
            was_faithful, self.is_faithful = self.is_faithful, False
            with dispensable("the search for a NaN's origin"):  # other ranks wait for this pass
                cache = self._evidence.cache(layer)[: self._position + 1]
                keys, values = cache.float().transpose(0, 1).split(key.shape[-1], dim=-1)
                scores = query.float().view(len(key), -1, key.shape[-1]) @ keys.mT * scale
                output = (scores.softmax(-1) @ values).flatten(0, 1).to(query.dtype)
                error = (keys[:, -1] - key).norm() / keys[:, -1].norm().clamp(min=1e-6)
                self.is_faithful = was_faithful and bool(error < _SAME_KEYS)
                return output
        return query.new_zeros(len(query), value.shape[-1])


def _clues(evidence: Evidence, entry: _Break | None, is_clean: bool) -> Origin:
    """Return what the weights and the stale slots in the bracket show. Its kind may be None."""
    layers = evidence.layers
    seen = NOTHING | {"position": entry and entry.position}
    seen["dtype"] = dtype_name(evidence.cache(layers[0]))
    before = layers[-1] if entry is None else entry.layer - 1
    if not is_clean:
        suspects = [*evidence.parameters(before)] if before in layers else []
        if entry is not None:
            own = evidence.parameters(entry.layer)
            suspects += [each for each in own if _BEFORE_THE_CACHE.search(each[0])]
        elif evidence.is_last_stage:
            others = evidence.parameters(None)
            suspects += [each for each in others if not _NOT_FOR_EVERYONE.search(each[0])]
        if name := first_broken(suspects):
            found = {"layer": layer_of(name), "module": name.rpartition(".")[0], "parameter": name}
            return seen | found | {"kind": "weight"}
    elif entry is not None and entry.position < evidence.inherited_tokens:
        return seen | {"kind": "stale_cache", "from_prefix_cache": True}
    elif before in layers and not evidence.cache(before)[evidence.length :].isfinite().all():
        # Slots that this request never wrote, in the layer whose output was the first to break.
        return seen | {"layer": before, "kind": "stale_cache"}
    return seen


def _bracket(evidence: Evidence, entry: _Break | None) -> Origin:
    """Return the last place seen to be finite, the first seen not to be, and the layer between."""
    if entry is None:
        return {"between": [f"the KV of layer {evidence.layers[-1]}", "the logits"]}
    broken = f"the KV of layer {entry.layer}"
    if not entry.is_whole:
        return {"layer": entry.layer, "between": [f"the input of layer {entry.layer}", broken]}
    if entry.layer == 0:
        return {"between": ["the embedding's input", broken]}
    if entry.layer == evidence.layers[0]:
        return {"layer": entry.layer - 1, "between": ["an earlier pipeline stage", broken]}
    return {"layer": entry.layer - 1, "between": [f"the KV of layer {entry.layer - 1}", broken]}


def _bracket_with_drafts(evidence: Evidence, entry: _Break | None) -> Origin:
    """Return a bracket of two layers, since a draft's NaN takes one to reach the other rows."""
    layer = (entry.layer if entry else evidence.layers[-1] + 1) - 2
    finite = "the embedding's input" if layer < 0 else f"the KV of layer {layer}"
    broken = f"the KV of layer {entry.layer}" if entry else "the logits"
    return NOTHING | {"kind": "unknown", "between": [finite, broken], "had_drafts": True}


def _breaks_everyone(origin: Origin, entry: _Break | None) -> bool:
    is_common = origin["parameter"] and not _NOT_FOR_EVERYONE.search(origin["parameter"])
    return bool(is_common) and (entry is None or entry.position == 0)


def _is_still_broken(evidence: Evidence, known: Origin) -> bool:
    """An RL trainer may have loaded new weights since."""
    parameters = evidence.parameters(known["layer"])
    return bool(first_broken(each for each in parameters if each[0] == known["parameter"]))
