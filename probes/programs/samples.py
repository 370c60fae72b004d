"""Finds the dataset's sample that a bad index came from.

A `DataLoader` forgets which samples made a batch. So the indices of the latest batches are kept,
with a copy of their integer tensors by which to know them again, on whatever device.
"""

import contextlib
import operator
import random
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, default_collate

from tokensan.probes.attaching.patching import Call, Probe
from tokensan.probes.programs.stack import holds_all, is_readable_ids

_MODULE = "torch.utils.data.dataloader"
_PENDING = "_tokensan_indices"
# Trainers fetch all the batches of a gradient accumulation before they use the first.
_MAX_BATCHES, _MAX_ELEMENTS = 256, 1 << 22


class _Batch(NamedTuple):
    indices: list[Any]
    tensors: dict[str, Tensor]  # by their path in the batch
    size: int
    dataset: Any  # a weak reference
    collate: Any  # None if it is PyTorch's, whose rows are the samples in order


_batches: deque[_Batch] = deque()
_elements = 0


def note_indices(call: Call) -> None:
    loader = call["self"]
    vars(loader).setdefault(_PENDING, {})[getattr(loader, "_send_idx", None)] = call.result


def note_batch(call: Call) -> None:
    global _elements
    loader = call["self"]
    pending, in_flight = vars(loader).get(_PENDING, {}), getattr(loader, "_task_info", ())
    done = [pending.pop(task) for task in [*pending] if task not in in_flight]
    if len(done) != 1 or isinstance(loader._dataset, torch.utils.data.IterableDataset):
        return
    tensors = {
        path: each for path, each in _ids_in(call.result) if each.numel() <= _MAX_ELEMENTS // 4
    }
    if not tensors:
        return
    is_plain = loader._collate_fn is default_collate or not loader._auto_collation
    batch = _Batch(
        list(done[0]) if loader._auto_collation else done,
        {path: each.clone() for path, each in tensors.items()},  # a worker's holds a file open
        sum(each.numel() for each in tensors.values()),
        _weakly(loader._dataset),
        None if is_plain else loader._collate_fn,
    )
    _batches.append(batch)
    _elements += batch.size
    while len(_batches) > _MAX_BATCHES or (_elements > _MAX_ELEMENTS and len(_batches) > 1):
        _elements -= _batches.popleft().size


def forget_indices(call: Call) -> None:
    vars(call["self"]).pop(_PENDING, None)


PROBES = [
    Probe("sample indices", _MODULE, "_BaseDataLoaderIter._next_index", after=note_indices),
    Probe("batches", _MODULE, "_BaseDataLoaderIter.__next__", after=note_batch),
    Probe("epochs", _MODULE, "_BaseDataLoaderIter._reset", before=forget_indices),
]


def about_sample(ids: Tensor, flat: int, ignored: int | None) -> dict[str, Any]:
    """Return the sample that holds `ids.reshape(-1)[flat]` or, failing that, its batch's."""
    ids = ids.cpu().long()
    value = int(ids.reshape(-1)[flat])
    candidates = [
        (batch, path, tensor.cpu().long())
        for batch in reversed(_batches)
        for path, tensor in batch.tensors.items()
        if bool((tensor == value).any())
    ]
    same = [each for each in candidates if torch.equal(each[2].reshape(-1), ids.reshape(-1))]
    for batch, path, tensor in same or candidates:
        if same or holds_all(tensor, ids, ignored):
            rows = _rows_holding(tensor, value, len(batch.indices))
            if same and rows:
                rows = [flat // (tensor.numel() // len(tensor))]
            return _fields(batch, _sample(batch, path, rows, value))
    return {}


def _rows_holding(tensor: Tensor, value: int, samples: int) -> list[int]:
    if tensor.shape[:1] != (samples,):
        return []
    rows: list[int] = (tensor.reshape(samples, -1) == value).any(1).nonzero()[:, 0].tolist()
    return rows


def _sample(batch: _Batch, path: str, rows: list[int], value: int) -> Any:
    if len(batch.indices) == 1:
        return batch.indices[0]
    if not rows or batch.collate is None:
        return batch.indices[rows[0]] if rows else None
    # Another collate function may sort its samples, so the row's sample must bear the value out.
    with contextlib.suppress(Exception), _random_state_kept():
        alone = dict(_ids_in(batch.collate([batch.dataset()[batch.indices[rows[0]]]])))
        if bool((alone[path] == value).any()):
            return batch.indices[rows[0]]
    return None


def _fields(batch: _Batch, sample: Any) -> dict[str, Any]:
    if sample is None:
        return {"sample": [*map(_number, batch.indices)]}
    dataset, place = batch.dataset(), sample
    while isinstance(dataset, Subset):
        place = dataset.indices[place]
        dataset = dataset.dataset
    whole = {} if dataset is batch.dataset() else {"sample_in_whole": _number(place)}
    return {"sample": _number(sample), **whole}


def _number(index: Any) -> int | None:
    """Return a sample's index if it is a number. Another kind of key may be the user's text."""
    with contextlib.suppress(TypeError):
        return operator.index(index)
    return None


def _weakly(dataset: Any) -> Any:
    try:
        return weakref.ref(dataset)
    except TypeError:  # a plain list
        return lambda: dataset


def _ids_in(batch: Any, path: str = "", depth: int = 3) -> Iterator[tuple[str, Tensor]]:
    if is_readable_ids(batch):
        yield path, batch
    elif depth and isinstance(batch, Mapping | list | tuple):
        for key, item in batch.items() if isinstance(batch, Mapping) else enumerate(batch[:16]):
            yield from _ids_in(item, f"{path}/{key}", depth - 1)


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
