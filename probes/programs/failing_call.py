"""Finds the arguments of the PyTorch call that an error came from, after the fact.

A traceback holds no arguments of a C function, and to wrap them all would slow every program. So
the failing line's expressions are evaluated again, as far as they only read and compute tensors.
"""

import ast
import builtins
import linecache
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from tokensan.probes.programs import consumers
from tokensan.probes.programs.consumers import Use

_PLAIN = {getattr(builtins, name) for name in ("abs", "int", "len", "list", "max", "min", "range")}
_FUNCTIONAL = ("torch.nn.functional", "torch.functional", "torch._C._nn")
_WITH_EFFECTS = (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom, ast.Starred, ast.comprehension)


class Culprit(NamedTuple):
    use: Use | None = None
    flat: int = 0
    row: tuple[int, float] | None = None  # of probabilities, with its peak


class _Found(BaseException):
    pass


def culprit_in(function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Culprit | None:
    for use in consumers.uses(function, args, kwargs):
        if (flat := use.first_bad()) is not None:
            return Culprit(use, flat)
    row = consumers.broken_probabilities(function, args, kwargs)
    return None if row is None else Culprit(row=row)


def culprit_at(frame: FrameType, line: int) -> Culprit | None:
    """Return the bad index that stopped `frame`, the innermost of a traceback, at `line`."""
    if frame.f_globals.get("__name__") == "torch.nn.functional":
        return culprit_in(frame.f_code.co_name, (), frame.f_locals)
    names = {**frame.f_globals, **frame.f_locals, "_harmless": _harmless}
    for expression in _expressions(frame, line):
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]), _Watch():
                eval(compile(expression, "<tokensan>", "eval"), names)
        except _Found as found:
            culprit: Culprit = found.args[0]
            return culprit
        except Exception:
            continue  # it cannot be evaluated again, or is not the one
    return None


def _expressions(frame: FrameType, line: int) -> Iterator[ast.Expression]:
    """Yield the calls and subscripts that span `line`, the shortest first."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:
        return
    nodes = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call | ast.Subscript)
        and node.lineno <= line <= (node.end_lineno or 0)
        and not any(isinstance(inner, _WITH_EFFECTS) for inner in ast.walk(node))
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
    for source in sorted(map(ast.unparse, nodes), key=len):
        expression = ast.parse(source, mode="eval")  # which turns `x[i] = ...` into a read
        for call in [each for each in ast.walk(expression) if isinstance(each, ast.Call)]:
            call.func = ast.Call(ast.Name("_harmless", ast.Load()), [call.func], [])
        yield ast.fix_missing_locations(expression)


def _harmless(function: Any) -> Callable[..., Any]:
    """Return `function` if it only computes. `_Watch` refuses those that write in place."""
    name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    is_method = isinstance(owner, torch.Tensor) and not hasattr(function, "__func__")
    is_operator = getattr(torch._C._VariableFunctions, name, None) is function
    is_functional = getattr(function, "__module__", None) in _FUNCTIONAL
    if is_method or is_operator or is_functional or any(function is each for each in _PLAIN):
        return function  # type: ignore[no-any-return]
    raise PermissionError(name)


class _Watch(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if (culprit := culprit_in(name, args, kwargs)) is not None:
            raise _Found(culprit)
        is_in_place = name.endswith("_") and not name.endswith("__")
        if is_in_place or "out" in kwargs or kwargs.get("inplace"):
            raise PermissionError(name)
        return function(*args, **kwargs)
