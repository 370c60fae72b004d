"""Finds where a NaN began from the tensors that autograd saved, without running anything again."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tokensan.probes.pytorch.training.graph import Node, operation_of, saved, saved_names
from tokensan.probes.pytorch.training.tensors import is_broken, is_float

# Operations whose result is not saved, and the saved operands from which it can be had.
_RESULTS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "addmm": (torch.mm, ("mat1", "mat2")),
    "bmm": (torch.bmm, ("self", "mat2")),
    "div": (torch.div, ("self", "other")),
    "log": (torch.log, ("self",)),
    "log10": (torch.log10, ("self",)),
    "log1p": (torch.log1p, ("self",)),
    "log2": (torch.log2, ("self",)),
    "mm": (torch.mm, ("self", "mat2")),
    "mul": (torch.mul, ("self", "other")),
}
_ONLY_MOVE = {
    *("alias", "clone", "expand", "reshape_alias", "squeeze", "unsafe_view", "unsqueeze", "view"),
    *("cat", "gather", "index", "select", "slice", "split", "stack"),
    *("neg", "permute", "relu", "t", "transpose"),
}


class Birth(NamedTuple):
    node: Node
    output: Tensor | None
    is_exact: bool  # nothing between it and the last finite tensors could have done it
    is_masked: bool  # it is a softmax, and a mask filled one of its rows
    before: list[Node]  # the nodes between it and those tensors


def find_birth(nodes: list[Node]) -> Birth | None:
    """Return the earliest node on the way to the loss whose output is known to be broken."""
    outputs: dict[Node, Tensor] = {}
    for node in nodes:
        for name in saved_names(node.__class__):
            if is_float(tensor := saved(node, name)) and tensor.grad_fn is not None:
                outputs.setdefault(tensor.grad_fn, tensor)
    known: dict[Node, bool | None] = {}
    root = next(node for node in nodes if node.next_functions)

    def has_broken_output(node: Node) -> bool | None:
        if node not in known:
            output = outputs[node] if node in outputs else _result_of(node)
            known[node] = is_broken(output) if output is not None else _divides_by_zero(node)
            if known[node] and output is not None:
                outputs[node] = output
        return known[node]

    suspects = _behind(root, lambda node: has_broken_output(node) is not False)
    broken = [node for node in suspects if known[node] or node is root]
    node = min(broken, key=lambda each: each._sequence_nr())
    output, before = (
        outputs.get(node),
        _behind(node, lambda each: has_broken_output(each) is None)[1:],
    )
    makers = [each for each in before if _operation(each) not in _ONLY_MOVE]
    if _operation(node) in _ONLY_MOVE and makers:
        node = max(makers, key=lambda each: each._sequence_nr())
        makers.remove(node)
    if node is root and not known[root] and makers:
        return None  # nothing was saved that says more than the loss does
    is_masked = "softmax" in _operation(node) and any(_fills_a_row(node, each) for each in before)
    is_exact = is_masked or not makers or bool(_divides_by_zero(node))
    return Birth(node, output, is_exact, is_masked, before)


def _behind(start: Node, may_pass: Callable[[Node], bool]) -> list[Node]:
    """Return `start`, and the nodes that lead to it through nodes that `may_pass`."""
    may_pass(start)
    found, waiting = {start: None}, [start]
    while waiting:
        for parent, _ in waiting.pop().next_functions:
            is_operation = parent is not None and parent.next_functions
            if is_operation and parent not in found and may_pass(parent):
                found[parent] = None
                waiting.append(parent)
    return [*found]


def _operation(node: Node) -> str:
    return operation_of(node.__class__)


def _result_of(node: Node) -> Tensor | None:
    function, names = _RESULTS.get(_operation(node), (None, ()))
    operands = [each for name in names if (each := saved(node, name)) is not None]
    if function is None or len(operands) < len(names):
        return None
    with torch.autocast(operands[0].device.type, enabled=False):
        return function(*operands)


def _divides_by_zero(node: Node) -> bool | None:
    divisor = saved(node, "other") if _operation(node) == "div" else None
    return True if divisor is not None and bool((divisor == 0).any()) else None


def _fills_a_row(softmax: Node, node: Node) -> bool:
    mask = saved(node, "mask") if _operation(node) == "masked_fill" else None
    result = saved(softmax, "result")
    if mask is None or result is None or mask.dim() > result.dim():
        return False
    is_last = softmax._saved_dim in (result.dim() - 1, (1 << 64) - 1, -1)
    return is_last and bool(mask.all(-1).any())
