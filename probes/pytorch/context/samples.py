"""Finds the dataset's sample that a bad index came from.

A `DataLoader` forgets which samples made a batch. So the indices of the latest batches are kept,
with a copy of their integer tensors by which to know them again, on whatever device.
"""

import contextlib
import copy
import weakref
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, default_collate, get_worker_info

from tokensan.probes.attaching.own_errors import dispensable
from tokensan.probes.attaching.patching import Call, Probe
from tokensan.probes.pytorch.context import reading
from tokensan.probes.pytorch.context.stack import holds_all, is_readable_ids

_MODULE = "torch.utils.data.dataloader"
_PENDING, _COLLATED = "_tokensan_indices", "_tokensan_samples"
# Trainers fetch all the batches of a gradient accumulation before they use the first.
_MAX_BATCHES, _MAX_ELEMENTS = 256, 1 << 22
_MAX_FIELDS, _MAX_FIELD_SIZE, _DEPTH = 16, 1 << 17, 3

_Ids = Tensor | np.ndarray | list[int] | int


class _Batch(NamedTuple):
    indices: list[int | None]  # another kind of key than a number may be the user's text
    tensors: list[Tensor]
    size: int
    subset: weakref.ref[Subset[Any]] | None
    is_in_order: bool  # its collate function is known to make a row of each sample, in order
    samples: list[list[_Ids]]  # otherwise the ids in each sample, if they were seen
    positions: Tensor | None  # its `position_ids`, which start again at each packed sequence


class PlaceInPack(NamedTuple):
    sequence: int
    sequences: int
    token: int  # in that sequence


_batches: deque[_Batch] = deque()
_elements = 0


def note_indices(call: Call) -> None:
    loader = call["self"]
    vars(loader).setdefault(_PENDING, {})[getattr(loader, "_send_idx", None)] = call.result


@contextlib.contextmanager
def _noting_samples(fetcher: Any) -> Iterator[None]:
    collate = fetcher.collate_fn

    def note_and_collate(samples: Any) -> Any:
        with dispensable("the samples of a batch"):
            vars(fetcher)[_COLLATED] = [
                *map(_ids_of_sample, samples if type(samples) is list else ())
            ]
        return collate(samples)

    fetcher.collate_fn = note_and_collate
    try:
        yield
    finally:
        fetcher.collate_fn = collate


def note_samples(call: Call) -> contextlib.AbstractContextManager[None] | None:
    """Look at the samples on their way into a collate function that may reorder them."""
    fetcher = call["self"]
    is_needed = fetcher.auto_collation and not _keeps_order(fetcher.collate_fn)
    return _noting_samples(fetcher) if is_needed and get_worker_info() is None else None


def note_batch(call: Call) -> None:
    global _elements
    loader = call["self"]
    pending, in_flight = vars(loader).get(_PENDING, {}), getattr(loader, "_task_info", ())
    done = [pending.pop(task) for task in [*pending] if task not in in_flight]
    if len(done) != 1 or reading.is_a(loader._dataset, IterableDataset):
        return
    with reading.unobserved():
        batch = _remembered(loader, done[0], call.result)
    if batch is not None:
        _batches.append(batch)
        _elements += batch.size
    while len(_batches) > _MAX_BATCHES or (_elements > _MAX_ELEMENTS and len(_batches) > 1):
        _elements -= _batches.popleft().size


def forget_indices(call: Call) -> None:
    vars(call["self"]).pop(_PENDING, None)


PROBES = [
    Probe("sample indices", _MODULE, "_BaseDataLoaderIter._next_index", after=note_indices),
    Probe(
        "samples", "torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch", around=note_samples
    ),
    Probe("batches", _MODULE, "_BaseDataLoaderIter.__next__", after=note_batch),
    Probe("epochs", _MODULE, "_BaseDataLoaderIter._reset", before=forget_indices),
]


def _remembered(loader: Any, index: object, batch: object) -> _Batch | None:
    keys = reading.elements(index) if loader._auto_collation else [index]
    copies = {
        id(each): each.clone()  # a worker's tensor holds a file open
        for each in _fields_of(batch)
        if is_readable_ids(each) and each.numel() <= _MAX_ELEMENTS // 4
    }
    tensors = [*copies.values()]
    if not keys or not tensors:
        return None
    dataset, indices = loader._dataset, [*map(reading.number, keys)]
    is_in_order = not loader._auto_collation or _keeps_order(loader._collate_fn)
    samples = [] if is_in_order else _samples_of(loader, indices)
    held = [*tensors, *(ids for sample in samples for ids in sample)]
    subset = weakref.ref(dataset) if type(dataset) is Subset else None
    fields = reading.contents(batch)
    positions = fields.get("position_ids") if isinstance(fields, dict) else None
    positions = copies.get(id(positions))
    return _Batch(indices, tensors, sum(map(_count, held)), subset, is_in_order, samples, positions)


def _keeps_order(collate: object) -> bool:
    if collate is default_collate:
        return True
    kind = collate if type(collate) is type(default_collate) else type(collate)
    if reading.package_of(kind) != "transformers":
        return False
    inner = reading.attribute(collate, "data_collator")  # a Trainer wraps the user's
    return inner is None or _keeps_order(inner)


def _samples_of(loader: Any, indices: list[int | None]) -> list[list[_Ids]]:
    """Return the ids in each sample: as they were fetched here, or as a list holds them."""
    if fetcher := vars(loader).get("_dataset_fetcher"):
        seen: list[list[_Ids]] = vars(fetcher).pop(_COLLATED, [])
        return seen
    with contextlib.suppress(reading.Unreadable):  # a worker has fetched them
        places = (_in_whole(loader._dataset, index) for index in indices)
        return [_ids_of_sample(reading.item(*place)) for place in places]
    return []


def about_sample(ids: Tensor, flat: int, ignored: int | None) -> dict[str, Any]:
    """Return the sample that holds `ids.reshape(-1)[flat]` or, failing that, its batch's."""
    ids = ids.cpu().long()
    value = int(ids.reshape(-1)[flat])
    candidates = [
        (batch, tensor.cpu().long())
        for batch in reversed(_batches)
        for tensor in batch.tensors
        if bool((tensor == value).any())
    ]
    same = [each for each in candidates if torch.equal(each[1].reshape(-1), ids.reshape(-1))]
    for batch, tensor in same or candidates:
        if same or holds_all(tensor, ids, ignored):
            return _fields(batch, _row_of_sample(batch, tensor, value, flat if same else None))
    return {}


def about_batch(ids: Tensor) -> dict[str, Any]:
    """Return the samples of the batch that `ids` came in."""
    ids = ids.cpu().long()
    for batch in reversed(_batches):
        if any(torch.equal(each.cpu().long(), ids) for each in batch.tensors):
            return _fields(batch, None)
    return {}


def place_in_pack(positions: Tensor, column: int) -> PlaceInPack | None:
    """Return which of a row's packed sequences holds a column, or None if the row has only one."""
    starts = positions == positions.min()
    starts[:-1] &= positions[1:] == positions[:-1] + 1  # padding repeats a position
    starts[-1] = False
    columns = starts.nonzero().flatten().tolist()
    before = [each for each in columns if each <= column]
    if len(columns) < 2 or not before:
        return None
    return PlaceInPack(len(before) - 1, len(columns), column - before[-1])


def _packed_sample(batch: _Batch, tensor: Tensor, flat: int) -> int | None:
    """Return the place in the batch of the sample whose ids lie around `flat`, in any row."""
    if batch.is_in_order:
        is_one_row = tensor.shape == (1, tensor.numel())
        if batch.positions is None or not is_one_row or batch.positions.shape != tensor.shape:
            return None
        place = place_in_pack(batch.positions[0], flat)
        return place.sequence if place and place.sequences == len(batch.indices) else None
    packed = tensor.reshape(-1).tolist()

    def lies_there(ids: list[int | None]) -> bool:
        starts = (flat - at for at, each in enumerate(ids) if each == packed[flat] and at <= flat)
        return len(ids) > 1 and any(packed[start : start + len(ids)] == ids for start in starts)

    samples = batch.samples if len(batch.samples) == len(batch.indices) else []
    rows = [row for row, fields in enumerate(samples) if any(map(lies_there, map(_listed, fields)))]
    return rows[0] if len(rows) == 1 else None


def _row_of_sample(batch: _Batch, tensor: Tensor, value: int, flat: int | None) -> int | None:
    """Return the place in the batch of the sample that holds `value`, if that is known."""
    if (count := len(batch.indices)) == 1:
        return 0
    if flat is not None and (packed := _packed_sample(batch, tensor, flat)) is not None:
        return packed
    if tensor.shape[:1] != (count,):
        return None
    rows = tensor.reshape(count, -1)
    row = int((rows == value).any(1).nonzero()[0]) if flat is None else flat // rows.shape[1]
    if batch.is_in_order:
        return row
    # Another collate function may sort its samples, so the row's sample must bear the value out.
    fields = batch.samples[row] if len(batch.samples) == count else []
    return row if any(_was_made_of(rows[row], ids, value) for ids in fields) else None


def _was_made_of(row: Tensor, ids: _Ids, value: int) -> bool:
    """Return whether `ids` hold `value`, and `row` is they, padded or cut short."""
    shorter, longer = sorted((row.tolist(), _listed(ids)), key=len)
    is_enough = len(shorter) > 1 or len(longer) == 1
    starts = range(len(longer) - len(shorter) + 1)
    is_inside = any(longer[start : start + len(shorter)] == shorter for start in starts)
    return value in shorter and is_enough and is_inside


def _listed(ids: _Ids) -> list[int | None]:
    listed = ids.reshape(-1).tolist() if isinstance(ids, Tensor | np.ndarray) else ids
    return [*map(reading.number, listed)] if isinstance(listed, list) else [listed]


def _fields(batch: _Batch, row: int | None) -> dict[str, Any]:
    if row is None:
        return {"sample": batch.indices}
    fields = {"sample": batch.indices[row]}
    if (subset := batch.subset and batch.subset()) is not None:
        with contextlib.suppress(reading.Unreadable):
            fields["sample_in_whole"] = _in_whole(subset, batch.indices[row])[1]
    return fields


def _in_whole(dataset: object, index: int | None) -> tuple[object, int | None]:
    """Return the dataset behind any `Subset`, and a sample's index there."""
    while type(dataset) is Subset and index is not None:
        indices = dataset.indices
        is_array = type(indices) in (range, Tensor, np.ndarray)
        index = reading.number(indices[index] if is_array else reading.item(indices, index))
        dataset = dataset.dataset
    return dataset, index


def _fields_of(value: object, depth: int = _DEPTH) -> Iterator[Any]:
    """Yield a batch or a sample, and all that it stores."""
    yield value
    if depth and (held := reading.contents(value)) is not None:
        is_numbers = type(held) is list and depth < _DEPTH and held and type(held[0]) is int
        items = held.values() if isinstance(held, dict) else islice(held, _MAX_FIELDS)
        for each in () if is_numbers else items:
            yield from _fields_of(each, depth - 1)


def _ids_of_sample(sample: object) -> list[_Ids]:
    def are_ids(value: Any) -> bool:
        is_array = type(value) is np.ndarray and value.dtype.kind in "iu"
        is_list = type(value) is list and bool(value) and type(value[0]) is int
        return type(value) is int or is_list or is_array or is_readable_ids(value)

    with reading.unobserved():
        found = filter(are_ids, _fields_of(sample))
        return [_copy(ids) for ids in found if _count(ids) <= _MAX_FIELD_SIZE]


def _copy(ids: _Ids) -> _Ids:
    """Return a copy, since a view would keep alive all that it was cut from."""
    return ids.clone() if isinstance(ids, Tensor) else copy.copy(ids)


def _count(ids: _Ids) -> int:
    if isinstance(ids, Tensor):
        return ids.numel()
    return len(ids) if isinstance(ids, list) else getattr(ids, "size", 1)
