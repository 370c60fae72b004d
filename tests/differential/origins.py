"""Judges a `nan_origin` by the fault that was planted. It knows no engine."""

import re
from typing import NamedTuple

NAMED, BRACKETED, EXPLAINED, WRONG = "named", "bracketed", "said why not", "wrong"


class Planted(NamedTuple):
    kind: str  # "weight", "overflow" or "one-off"
    module: str
    position: int | None = None


def judge(fault, origin):
    if not origin:
        return WRONG
    if fault.kind == "one-off":
        return _of_a_one_off(fault, origin)
    weight = f"{fault.module}.weight" if fault.kind == "weight" else None
    # A layer that takes adapters, or one that only lends its weight, computes inside its parent.
    places = (fault.module, fault.module.rpartition(".")[0])
    is_there = origin["module"] in places[: 2 if weight or "base_layer" in fault.module else 1]
    has_kind = origin["kind"] in (("weight",) if weight else ("overflow", "unknown"))
    return NAMED if is_there and has_kind and origin["parameter"] == weight else WRONG


def _of_a_one_off(fault, origin):
    layer = int(re.search(r"layers\.(\d+)", fault.module)[1])
    if origin["module"] or origin.get("repeated") or not origin.get("missing"):
        return WRONG
    if "between" not in origin:
        return EXPLAINED
    is_there = (origin["layer"], origin["position"]) == (layer, fault.position)
    return BRACKETED if is_there else WRONG
