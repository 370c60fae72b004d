"""Brackets a NaN's birth by the KV cache, which logs every layer at every position.

It is what is left to go by if the NaN does not come again. Layers come before positions, since
attention that masks by arithmetic spreads a NaN to earlier positions of later layers.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from tokensan.probes.diagnosis.nan.trail import NOTHING
from tokensan.probes.diagnosis.weights import Fields, dtype_name, is_finite


class Break(NamedTuple):
    """The first broken entry of a request's cache."""

    layer: int
    position: int
    is_whole: bool  # all its keys and values, as a broken input to the layer makes them


class CacheScan(NamedTuple):
    """What one rank found in its layers."""

    layers: Sequence[int]
    first_break: Break | None
    stale_layers: list[int]  # before it, with a NaN in slots that the request has not written
    dtype: str


def scan_cache(layers: Sequence[int], read: Callable[[int], Tensor], length: int) -> CacheScan:
    """Scan one request's cache. `read` gives a layer's [slots, ...], of which `length` are live."""
    stale: list[int] = []
    dtype = ""
    for layer in layers:
        entries = read(layer)
        dtype = dtype_name(entries)
        if not is_finite(entries[:length]):
            broken = ~entries[:length].isfinite().flatten(1)
            position = int(broken.any(1).int().argmax())
            entry = Break(layer, position, bool(broken[position].all()))
            return CacheScan(layers, entry, stale, dtype)
        if not is_finite(entries[length:]):
            stale.append(layer)
    return CacheScan(layers, None, stale, dtype)


class Bracket:
    """The scans of all ranks, taken together."""

    def __init__(self, scans: Sequence[CacheScan]) -> None:
        entry = min(filter(None, (each.first_break for each in scans)), default=None)
        if entry is not None:
            alike = [each.first_break for each in scans if entry.layer in each.layers]
            entry = entry._replace(is_whole=set(alike) == {entry._replace(is_whole=True)})
        self.entry = entry
        self._seen = NOTHING | {"position": entry and entry.position, "dtype": scans[0].dtype}
        # The last layer whose cache is sound, and so whose output may be the first to break.
        self._before = entry.layer - 1 if entry else max(each.layers[-1] for each in scans)
        self._is_stale = any(self._before in each.stale_layers for each in scans)

    def stale_slots(self) -> Fields | None:
        """Return the origin, if attention may have read a NaN that another request left."""
        found = self._seen | {"layer": self._before, "kind": "stale_cache"}
        return found if self._is_stale else None

    def inherited(self, inherited_tokens: int) -> Fields | None:
        """Return the origin, if it lies in blocks that came from a request with a NaN."""
        if self.entry is None or self.entry.position >= inherited_tokens:
            return None
        return self._seen | {"kind": "stale_cache", "from_prefix_cache": True}

    def narrow(self) -> Fields:
        """Return the last place seen finite, the first seen broken, and the layer between."""
        entry, broken = self.entry, self._first_broken_place()
        if entry is not None and not entry.is_whole:
            return self._between(f"the input of layer {entry.layer}", broken, entry.layer)
        finite = _kv_of(self._before)
        return self._between(finite, broken, self._before if entry and entry.layer else None)

    def wide(self) -> Fields:
        """Return a bracket of two layers, since a draft's NaN takes one to reach the other rows."""
        between = self._between(_kv_of(self._before - 1), self._first_broken_place(), None)
        return between | {"position": None, "had_drafts": True}

    def may_come_from_a_draft(self, first_of_step: int) -> bool:
        """The drafts' slots cannot tell: under async scheduling the next step has reused them."""
        entry = self.entry
        return entry is None or (
            entry.position >= first_of_step and entry.is_whole and entry.layer > 0
        )

    def _first_broken_place(self) -> str:
        return _kv_of(self.entry.layer) if self.entry else "the logits"

    def _between(self, finite: str, broken: str, layer: int | None) -> Fields:
        return self._seen | {"layer": layer, "between": [finite, broken]}


def _kv_of(layer: int) -> str:
    return "the embedding's input" if layer < 0 else f"the KV of layer {layer}"
