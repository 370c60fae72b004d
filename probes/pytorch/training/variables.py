"""Follows a tensor that is not finite back through the program's variables, to its line.

Tensors that need no gradient leave no autograd node. So the source says which line assigned a
variable and what that line read, and the frame says what those variables hold. Nothing is run.
"""

import ast
import linecache
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from tokensan.probes.pytorch.context import reading
from tokensan.probes.pytorch.context.stack import Stack
from tokensan.probes.pytorch.training.tensors import is_broken, is_float

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_SPREADS = ("std", "var")
_MAX_HOPS = 16


class Variable(NamedTuple):
    name: str
    tensor: Tensor
    frame: FrameType
    line: int  # at which it is read
    key: str | None = None  # if the variable is a dictionary that holds the tensor


def broken_variables(frames: Stack) -> Iterator[Variable]:
    """Yield the tensors in the variables of `frames` that need no gradient and are not finite."""
    for frame, line in frames:
        for name, value in [*frame.f_locals.items()]:
            held = reading.contents(value)
            for key, each in [*held.items()] if type(held) is dict else [(None, value)]:
                is_data = is_float(each) and each.grad_fn is None
                if is_data and is_broken(each, may_mask="mask" in f"{name}{_text(key)}"):
                    yield Variable(name, each, frame, line, _text(key) or None)


def holder_of(tensor: Tensor, frames: Stack) -> Variable | None:
    """Return the first variable that holds `tensor`, a view of it, or what it was cut from."""
    address = tensor.untyped_storage().data_ptr()
    found = broken_variables(frames)
    return next(
        (each for each in found if each.tensor.untyped_storage().data_ptr() == address), None
    )


def broken_operand(frame: FrameType, line: int) -> Variable | None:
    """Return a variable that the statement at `line` reads, and that is not finite."""
    for statement in _statements(frame, line):
        if not hasattr(statement, "body") and statement.lineno <= line <= _end(statement):
            return _broken_among(_names(statement, ast.Load), frame, statement.lineno)
    return None


def trace_back(variable: Variable, frames: Stack) -> tuple[Variable, dict[str, Any]]:
    """Return the earliest broken variable behind `variable`, and what its assignment shows."""
    for _ in range(_MAX_HOPS):
        assignment = _assignment(variable)
        if assignment is None:  # an argument, perhaps
            places = [place for place, each in enumerate(frames) if each[0] is variable.frame]
            earlier = holder_of(variable.tensor, frames[places[0] + 1 :]) if places else None
            if earlier is None:
                break
        else:
            read = _names(assignment.value, ast.Load) - _names(assignment, ast.Store)
            earlier = _broken_among(read, variable.frame, assignment.lineno)
            if earlier is None:
                return variable, _about(variable, assignment)
        variable = earlier
    return variable, _about(variable, None)


def _about(variable: Variable, assignment: ast.Assign | None) -> dict[str, Any]:
    name = variable.name + (f"[{variable.key!r}]" if variable.key else "")
    if assignment is None:
        return {"variable": name}
    code = variable.frame.f_code
    line = f"{code.co_filename}:{assignment.lineno} in {code.co_name}"
    return {"variable": name, "line": line, "divisor": _spread_divided_by(assignment.value)}


def _spread_divided_by(value: ast.expr) -> str | None:
    """Return a call such as `rewards.std()`, if `value` divides by that and nothing more."""
    for node in ast.walk(value):
        match node:
            case ast.BinOp(
                op=ast.Div(), right=ast.Call(func=ast.Attribute(ast.Name(name), method))
            ):
                if method in _SPREADS:
                    return f"{name}.{method}()"
    return None


def _assignment(variable: Variable) -> ast.Assign | None:
    """Return the statement that last assigned the variable, if the source leaves no doubt."""
    statements = [*_statements(variable.frame, variable.line)]
    writes = [
        each
        for each in statements
        if each.lineno < variable.line and variable.name in _written_by(each)
    ]
    if not writes or type(last := max(writes, key=_start)) is not ast.Assign:
        return None
    is_conditional = any(
        isinstance(each, ast.If | ast.Try)
        and each.lineno <= last.lineno <= _end(each) < variable.line
        for each in statements
    )
    is_whole = variable.name in _names(last, ast.Store)
    return last if is_whole and variable.key is None and not is_conditional else None


def _written_by(statement: ast.stmt) -> set[str]:
    """Return the variables that a statement assigns, or of which it assigns a part."""
    targets = [*getattr(statement, "targets", ()), getattr(statement, "target", None)]
    return {name for each in targets if each for name in _names(each, ast.expr_context)}


def _statements(frame: FrameType, line: int) -> Iterator[ast.stmt]:
    """Yield the statements of the function, or the script, that `frame` runs."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):
        return
    around = [n for n in ast.walk(tree) if isinstance(n, _SCOPES) and n.lineno <= line <= _end(n)]
    waiting = [*ast.iter_child_nodes(max(around, key=_start) if around else tree)]
    while waiting:
        if not isinstance(node := waiting.pop(), _SCOPES):
            waiting += ast.iter_child_nodes(node)
            if isinstance(node, ast.stmt):
                yield node


def _broken_among(names: set[str], frame: FrameType, line: int) -> Variable | None:
    return next((each for each in broken_variables([(frame, line)]) if each.name in names), None)


def _names(node: ast.AST, use: type) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}


def _start(node: Any) -> int:
    return int(node.lineno)


def _end(node: Any) -> int:
    return int(node.end_lineno)


def _text(key: object) -> str:
    return key if type(key) is str and key.isidentifier() else ""
