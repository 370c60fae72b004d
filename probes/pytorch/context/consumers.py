"""PyTorch's functions that take indices, and how to find the index that one of them refuses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensan.probes.guard.sites import Index

_INDEX_TYPES = (torch.int32, torch.int64)
_NO_BOUND = 2**63 - 1


class Use(NamedTuple):
    """Indices as one function takes them. Valid ones lie in `[floor, bound)`."""

    function: str
    argument: str
    ids: Tensor
    bound: int
    floor: int = 0
    index: Index = Index.OTHER  # type: ignore[assignment]
    ignored: int | None = None

    def first_bad(self) -> int | None:
        """Return the flat position of the first bad index. On a GPU this syncs."""
        ids = self.ids.reshape(-1).long()
        bad = (ids < self.floor) | (ids >= self.bound)
        if self.ignored is not None:
            bad &= ids != self.ignored
        return int(bad.nonzero()[0]) if bad.any() else None


class Arguments(NamedTuple):
    function: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def get(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


def takes_indices(function: str) -> bool:
    return function == "multinomial" or _base_name(function) in _FINDERS


def _base_name(function: str) -> str:
    return function if function.endswith("__") else function.removesuffix("_")


def uses(function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Use]:
    """Return the indices in a call of the function with this name, if it takes any."""
    find = _FINDERS.get(_base_name(function))
    try:
        found = [*find(Arguments(function, args, kwargs))] if find else []
    except (AttributeError, IndexError, TypeError):
        return []  # the call is wrong in another way, which PyTorch will name
    return [use for use in found if isinstance(use.ids, Tensor) and use.ids.dtype in _INDEX_TYPES]


def _along_a_dimension(call: Arguments) -> Iterator[Use]:
    size = call.get(0, "input").shape[call.get(1, "dim")]
    wraps = call.function.startswith("index_fill")
    yield Use(call.function, "index", call.get(2, "index"), size, -size * wraps)


def _take(call: Arguments) -> Iterator[Use]:
    size = call.get(0, "input").numel()
    yield Use(call.function, "index", call.get(1, "index"), size, -size)


def _subscript(call: Arguments) -> Iterator[Use]:
    shape, key = call.args[0].shape, call.args[1]
    parts = [torch.tensor(each) if _is_int_list(each) else each for each in _as_tuple(key)]
    dimension = 0
    for place, part in enumerate(parts):
        if part is Ellipsis:
            dimension = len(shape) - sum(map(_dimensions_taken, parts[place + 1 :]))
            continue
        if isinstance(part, Tensor) and part.dtype in _INDEX_TYPES:
            yield Use("tensor indexing", "index", part, shape[dimension], -shape[dimension])
        dimension += _dimensions_taken(part)


def _as_tuple(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _is_int_list(part: Any) -> bool:
    return isinstance(part, list) and bool(part) and all(type(each) is int for each in part)


def _dimensions_taken(part: Any) -> int:
    if part is None or isinstance(part, bool):
        return 0
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.dim()
    return 1


def _loss(call: Arguments) -> Iterator[Use]:
    scores, ignored = call.get(0, "input"), call.get(4, "ignore_index", -100)
    classes = scores.shape[min(1, scores.dim() - 1)]
    yield Use(call.function, "target", call.get(1, "target"), classes, 0, Index.LABEL, ignored)


def _one_hot(call: Arguments) -> Iterator[Use]:
    classes = call.get(1, "num_classes", -1)
    bound = _NO_BOUND if classes < 0 else classes
    yield Use(call.function, "input", call.get(0, "input"), bound, 0, Index.LABEL)


def _embedding_bag(call: Arguments) -> Iterator[Use]:
    ids, weight = call.get(0, "input"), call.get(1, "weight")
    yield Use(call.function, "input", ids, len(weight), 0, Index.TOKEN)


_FINDERS: dict[str, Callable[[Arguments], Iterator[Use]]] = {
    "take": _take,
    "one_hot": _one_hot,
    "embedding_bag": _embedding_bag,
    **dict.fromkeys(("cross_entropy", "nll_loss"), _loss),
    **dict.fromkeys(("__getitem__", "__setitem__", "index_put"), _subscript),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _along_a_dimension),
    **dict.fromkeys(
        ("index_select", "index_add", "index_copy", "index_fill"),
        _along_a_dimension,
    ),
}


def broken_probabilities(
    function: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[int, float] | None:
    """Return the first row that `multinomial` would refuse, and the peak of logits like it."""
    rows = Arguments(function, args, kwargs).get(0, "input") if function == "multinomial" else None
    if not isinstance(rows, Tensor) or not rows.numel() or not rows.is_floating_point():
        return None
    peaks = rows.reshape(-1, rows.shape[-1]).amax(-1).float().log()
    broken = (~peaks.isfinite()).nonzero()
    return (int(broken[0]), float(peaks[broken[0]])) if len(broken) else None
