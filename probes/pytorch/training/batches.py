"""Finds the dataset's samples behind the rows of a batch, which may hold only floats."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tokensan.probes.attaching.patching import Call
from tokensan.probes.pytorch.context import reading, samples
from tokensan.probes.pytorch.context.stack import is_readable_ids
from tokensan.probes.pytorch.training.tensors import is_float

_VALUES_PER_ROW = 8


def remember_floats(call: Call) -> None:
    """Have `samples`, which knows a batch by its integer tensors, know its floats too."""
    held = reading.contents(call.result)
    held = [call.result] if held is None else held
    fields = held if isinstance(held, dict) else dict(enumerate(held))
    with reading.unobserved():
        marks = {f"mark of {at}": _mark(each) for at, each in enumerate(_floats(fields.values()))}
    if marks:
        marked = copy.copy(call)
        marked.result = fields | marks
        samples.note_batch(marked)


def _floats(values: Iterable[Any]) -> list[Tensor]:
    return [each for each in values if is_float(each) and each.dim()]


def _mark(tensor: Tensor) -> Tensor:
    """Return the bits of a few values of each row."""
    rows = tensor.detach().reshape(len(tensor), -1)
    stride = max(1, rows.shape[1] // _VALUES_PER_ROW)
    return rows[:, ::stride].float().contiguous().view(torch.int32)


def about_rows(tensors: Iterable[Tensor], rows: list[int]) -> dict[str, Any]:
    """Return the samples in `rows` of the first of `tensors` that came from a `DataLoader`."""
    for tensor in tensors:
        ids = _mark(tensor) if _floats([tensor]) else tensor
        if not is_readable_ids(ids) or not ids.dim() or not samples.about_batch(ids):
            continue
        found = [samples.about_sample(ids, row * ids[0].numel(), None) for row in rows]
        if found and all(found):
            if len(found) == 1 or any(type(each["sample"]) is list for each in found):
                return found[0]
            return {"sample": [each["sample"] for each in found]}
    return {}
