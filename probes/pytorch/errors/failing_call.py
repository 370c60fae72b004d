"""Finds the arguments of the PyTorch call that an error came from, after the fact.

A traceback holds no arguments of a C function, and to wrap them all would slow every program. So
they are read off the failing line's source and its frame's variables.
"""

import ast
import contextlib
import linecache
from collections.abc import Mapping, Sequence
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensan.probes.pytorch.context import consumers
from tokensan.probes.pytorch.context.consumers import Use
from tokensan.probes.pytorch.context.reading import Unreadable, unobserved
from tokensan.probes.pytorch.errors.expressions import Expressions, plain


class Culprit(NamedTuple):
    use: Use | None = None
    flat: int = 0
    row: tuple[int, float] | None = None  # of probabilities, with its peak


def culprit_in(function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Culprit | None:
    args, kwargs = [*map(_known, args)], {name: _known(each) for name, each in kwargs.items()}
    for use in consumers.uses(function, args, kwargs):
        if (flat := use.first_bad()) is not None:
            return Culprit(use, flat)
    row = consumers.broken_probabilities(function, args, kwargs)
    return None if row is None else Culprit(row=row)


def culprit_at(frame: FrameType, line: int) -> Culprit | None:
    """Return the bad index that stopped `frame`, the innermost of a traceback, at `line`."""
    if frame.f_globals.get("__name__") == "torch.nn.functional":
        return culprit_in(frame.f_code.co_name, (), frame.f_locals)
    expressions = Expressions(frame)
    for node in _candidates(frame, line):
        # An expression that cannot be read, or that fails in another way, is not the one.
        with contextlib.suppress(Exception), torch.no_grad(), unobserved():
            if (culprit := _culprit_of(node, expressions)) is not None:
                return culprit
    return None


def _culprit_of(node: ast.Call | ast.Subscript, expressions: Expressions) -> Culprit | None:
    def value(operand: ast.expr) -> Any:
        try:
            return expressions.value(operand)
        except Unreadable as unknown:
            return unknown  # not every argument is needed

    if isinstance(node, ast.Subscript):
        indexed = plain(value(node.value))
        is_tensor = type(indexed) is Tensor
        return culprit_in("__getitem__", (indexed, value(node.slice)), {}) if is_tensor else None
    if any(isinstance(each, ast.Starred) for each in node.args):
        return None
    name, _, bound = expressions.callee(node.func)
    kwargs = {each.arg: value(each.value) for each in node.keywords if each.arg}
    return culprit_in(name, [*bound, *map(value, node.args)], kwargs)


def _known(value: object) -> Any:
    try:
        return plain(value)
    except Unreadable as unknown:
        return unknown


def _candidates(frame: FrameType, line: int) -> list[ast.Call | ast.Subscript]:
    """Return the calls and subscripts that span `line`, the shortest first."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:
        return []
    nodes = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call | ast.Subscript)
        and node.lineno <= line <= (node.end_lineno or 0)
    ]
    if hasattr(frame.f_code, "co_positions"):  # from Python 3.11, the very expression is known
        *_, (_, last_line, _, last_column) = islice(
            frame.f_code.co_positions(), frame.f_lasti // 2 + 1
        )
        exact = [
            each
            for each in nodes
            if (each.end_lineno, each.end_col_offset) == (last_line, last_column)
        ]
        nodes = exact or nodes
    return sorted(nodes, key=lambda node: len(ast.unparse(node)))
