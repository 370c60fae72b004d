"""Writes the faults that a test has injected into the tensors that are about to be checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

LOGITS = "logits"  # the name of `Step.scan_logits`, which has no site


@dataclass(eq=False)
class Injection:
    site: str
    value: int | str
    request: str | None
    step: int | None
    planted: bool = False


pending: list[Injection] = []


def plant(
    names: Sequence[str],
    values: Any,
    request_ids: Sequence[str | None],
    step: int | None = None,
    ends: Tensor | None = None,
    client_id: Callable[[str], str] = str,
) -> None:
    """Plant what is pending for a site with these names, in a tensor or in a list of rows."""
    is_logits = isinstance(values, Tensor) and values.is_floating_point()
    for each in [each for each in pending if each.site in names and each.step in (None, step)]:
        rows = [
            row
            for row, name in enumerate(request_ids or [None] * len(values))
            if each.request is None or (name and each.request in (name, client_id(name)))
        ]
        if not rows or is_logits == isinstance(each.value, int):
            continue
        if is_logits:
            values[rows[0] if values.dim() > 1 else ...] = float(each.value)
        elif ends is not None:
            start = int(ends[rows[0] - 1]) if rows[0] else 0
            if start == int(ends[rows[0]]):
                continue
            values[start] = each.value
        elif isinstance(values, Tensor):
            values[(rows[0], *[0] * (values.dim() - 1))] = int(each.value)
        else:
            values[rows[0]][0] = each.value
        each.planted = True
        pending.remove(each)


def planted_in_copy(site: str, values: Tensor, request_ids: Sequence[str] | None) -> Tensor:
    """Return `values` or, if something is planted at `site`, a copy that holds it."""
    copy, before = values.clone(), len(pending)
    plant([site], copy, request_ids or ())
    return values if len(pending) == before else copy
