"""Reads an autograd graph: its nodes, the tensors that they saved, and their gradients."""

import ctypes
import functools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensan.probes.attaching.own_errors import contained
from tokensan.probes.pytorch.context import reading
from tokensan.probes.pytorch.training.dynamo import uncompiled
from tokensan.probes.pytorch.training.forward import Held, Notes, line_of
from tokensan.probes.pytorch.training.tensors import is_float, is_plain

Node = Any

# Their derivative can be NaN or inf where the loss is finite: at 0, at the end of their domain,
# or where `torch.where` hides their result.
_SINGULAR = {
    *("sqrt", "pow", "std", "std_mean", "norm", "linalg_vector_norm", "cdist"),
    *("acos", "acosh", "asin", "atan2", "atanh", "linalg_eigh", "linalg_svd"),
    *("div", "reciprocal", "exp", "log", "log10", "log1p", "log2", "logsumexp", "xlogy"),
}
_LABEL_LOSSES = ("nll_loss", "nll_loss2_d")
_OPERANDS = ("self", "other", "input", "mat1", "mat2", "target")
_MAX_KEPT_OPERAND = 1 << 20


class Place(NamedTuple):
    """Where a node was made. It outlives the graph."""

    operation: str
    module_id: int | None
    line: str | None

    @staticmethod
    def of(node: Node, notes: Notes) -> "Place":
        return Place(operation_of(node.__class__), notes.span_of(node).module_id, line_of(node))


def walk(roots: Iterable[Node], first: int = 0) -> list[Node]:
    """Return the nodes under `roots` whose number is `first` or more, the latest first."""
    numbers, waiting = {}, [*roots]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in numbers and (number := node._sequence_nr()) >= first:
            numbers[node] = number
            waiting += [parent for parent, _ in node.next_functions]
    return sorted(numbers, key=numbers.__getitem__, reverse=True)


def leaves(nodes: Iterable[Node]) -> list[Tensor]:
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]


@functools.lru_cache(1024)
def operation_of(kind: type) -> str:
    """Return a node's operation as users write it: `log_softmax` for `LogSoftmaxBackward0`."""
    name = re.sub(r"Backward\d*$", "", kind.__name__)
    is_custom = hasattr(kind, "_forward_cls")
    return name if is_custom else re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()


def saved(node: Node, name: str) -> Tensor | None:
    """Return a tensor that `node` saved, unless unpacking it would run a hook.

    Activation checkpointing has such a hook, which runs the program's code again.
    """
    try:
        is_stored = getattr(node, f"_raw_saved_{name}").unpack_hook is None
        tensor = getattr(node, f"_saved_{name}") if is_stored else None
    except (AttributeError, RuntimeError):  # it saves no such tensor, or that is freed or changed
        return None
    return tensor if is_plain(tensor) else None


@functools.lru_cache(1024)
def saved_names(kind: type) -> list[str]:
    prefix = "_raw_saved_"
    return [name.removeprefix(prefix) for name in dir(kind) if name.startswith(prefix)]


class Operand(NamedTuple):
    """A tensor that went into an operation and needs no gradient, such as labels or rewards."""

    place: Place
    held: Held
    ignore_index: int | None  # if it holds labels


def operands(nodes: list[Node], notes: Notes, *, small_only: bool = False) -> Iterator[Operand]:
    """Yield the operands that `nodes` saved, the earliest first."""
    for node in reversed(nodes):
        for name in saved_names(node.__class__):
            tensor = saved(node, name) if name in _OPERANDS else None
            if tensor is None or tensor.requires_grad:
                continue
            if not small_only or tensor.numel() <= _MAX_KEPT_OPERAND:
                yield Operand(Place.of(node, notes), Held.of(tensor), _ignore_index(node, name))


def takes_labels(node: Node) -> bool:
    return operation_of(node.__class__) in _LABEL_LOSSES


def _ignore_index(node: Node, operand: str) -> int | None:
    if operand != "target" or not takes_labels(node):
        return None
    return ctypes.c_int64(node._saved_ignore_index).value  # it comes back unsigned


def is_singular(node: Node) -> bool:
    """Return whether `node` is one of those that can break a gradient under a finite loss."""
    operation = operation_of(node.__class__)
    if operation not in _SINGULAR:
        return _is_the_programs_own(node.__class__)
    if operation == "pow":
        exponent = getattr(node, "_saved_exponent", 0) if _has_one_operand(node) else 0
        return type(exponent) not in (int, float) or exponent < 1
    if operation == "div" and node.next_functions[-1][0] is None:
        divisor = saved(node, "other")
        return divisor is not None and divisor.dim() > 0  # and not a number, such as a scale
    return operation != "div" or not _has_one_operand(node)


def _has_one_operand(node: Node) -> bool:
    return len(node.next_functions) == 1


@functools.lru_cache(1024)
def _is_the_programs_own(kind: type) -> bool:
    """Return whether `kind` is the node of an `autograd.Function` that is not a library's."""
    function = getattr(kind, "_forward_cls", None)
    if function is None or reading.package_of(function) == "torch":
        return False
    return "-packages" not in (getattr(sys.modules.get(function.__module__), "__file__", "") or "")


class GradientTap:
    """Keeps, on their device, the row sums of the gradients that enter and leave one node."""

    def __init__(self, node: Node, notes: Notes) -> None:
        self.place = Place.of(node, notes)
        self.entering: list[Tensor] = []
        self.leaving: list[Tensor] = []
        self.hook = node.register_hook(uncompiled(contained("a gradient", self._keep)))

    def _keep(self, leaving: tuple[Any, ...], entering: tuple[Any, ...]) -> None:
        with reading.unobserved():
            self.entering = [_row_sums(each) for each in entering if is_float(each)]
            self.leaving = [_row_sums(each) for each in leaving if is_float(each)]


def _row_sums(gradient: Tensor) -> Tensor:
    gradient, wide = gradient.detach(), torch.promote_types(gradient.dtype, torch.float32)
    others = tuple(range(1, gradient.dim()))
    return gradient.sum(others, dtype=wide) if others else gradient.clone()
