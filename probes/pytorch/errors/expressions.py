"""Works out an expression's value from what a frame holds, without running the program's code.

It follows names, stored attributes and stored items, and repeats the tensor operations that have
no effect and always give the same result. Anything else is `Unreadable`.
"""

import ast
import builtins
import operator
import types
from collections import ChainMap
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokensan.probes.pytorch.context import reading
from tokensan.probes.pytorch.context.reading import Unreadable

_PURE = frozenset(
    """
    abs add arange argmax argmin argsort as_tensor bool cat clamp clamp_max clamp_min clip clone
    contiguous cpu cumsum detach dim div double eq exp expand expand_as flatten flip float full
    full_like gather ge gt half index_select int item le len list log log_softmax long lt
    masked_fill masked_select max mean min movedim mul narrow ne new_full new_ones new_tensor
    new_zeros nonzero numel ones ones_like permute range repeat repeat_interleave reshape
    reshape_as roll select sigmoid size softmax squeeze stack sub sum t tensor to tolist transpose
    tuple type type_as unflatten unsqueeze view view_as where zeros zeros_like
    """.split()  # noqa: SIM905
)
_OF_A_TENSOR = ("T", "data", "device", "dtype", "mT", "ndim", "shape")
_SCALARS = (bool, int, float, str, range, types.NoneType, types.EllipsisType)
_OF_PYTORCH = (torch.Size, torch.device, torch.dtype)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class Callee(NamedTuple):
    name: str
    function: Callable[..., Any]
    bound: tuple[Any, ...] = ()  # the tensor, for a method


def plain(value: Any) -> Any:
    """Return `value` as data on which no operation reaches the program's code."""
    kind = type(value)
    if kind is Tensor or kind in _SCALARS or kind in _OF_PYTORCH:
        return value
    if issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
        with torch._C.DisableTorchFunction():
            return Tensor.as_subclass(value, Tensor)
    if kind in (list, tuple):
        return kind(map(plain, value))
    if kind is slice:
        return slice(*map(plain, (value.start, value.stop, value.step)))
    if kind is np.ndarray and not value.dtype.hasobject:
        return value
    if (number := reading.number(value)) is not None:
        return number
    raise Unreadable


class Expressions:
    def __init__(self, frame: FrameType) -> None:
        self._names = ChainMap(dict(frame.f_locals), frame.f_globals, frame.f_builtins)

    def value(self, node: ast.expr | None) -> Any:
        """Return the value of `node`, or raise `Unreadable`."""
        match node:
            case None:
                return None
            case ast.Constant(value=constant):
                return constant
            case ast.Name(id=name) if name in self._names:
                return self._names[name]
            case ast.Tuple(elts=parts):
                return tuple(map(self.value, parts))
            case ast.List(elts=parts):
                return [*map(self.value, parts)]
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*map(self._operand, (lower, upper, step)))
            case ast.Attribute(value=owner, attr=name):
                return _attribute(self.value(owner), name)
            case ast.Subscript(value=container, slice=key):
                return _item(self.value(container), self._operand(key))
            case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](self._operand(operand))
            case (
                ast.BinOp(left=left, op=sign, right=right)
                | ast.Compare(left=left, ops=[sign], comparators=[right])
            ) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](self._operand(left), self._operand(right))
            case ast.Call():
                return self._call(node)
        raise Unreadable

    def callee(self, node: ast.expr) -> Callee:
        """Return the function of PyTorch's or Python's that `node` names, or raise `Unreadable`."""
        if not isinstance(node, ast.Attribute):
            return _function(self.value(node))
        owner = self.value(node.value)
        if not reading.is_a(owner, (Tensor, torch.Size)):
            return _function(_attribute(owner, node.attr))
        kind = torch.Size if type(owner) is torch.Size else torch._C.TensorBase
        if node.attr not in vars(kind):
            raise Unreadable
        return Callee(node.attr, vars(kind)[node.attr], (plain(owner),))

    def _operand(self, node: ast.expr | None) -> Any:
        return plain(self.value(node))

    def _call(self, node: ast.Call) -> Any:
        name, function, bound = self.callee(node.func)
        if name not in _PURE or any(each.arg in (None, "out") for each in node.keywords):
            raise Unreadable
        kwargs = {str(each.arg): self._operand(each.value) for each in node.keywords}
        return function(*bound, *map(self._operand, node.args), **kwargs)


def _function(found: Any) -> Callee:
    if type(found) in (types.BuiltinFunctionType, type):
        homes = (torch._C._VariableFunctions, torch._C._nn, builtins)
        if any(getattr(home, found.__name__, None) is found for home in homes):
            return Callee(found.__name__, found)
    elif type(found) is types.FunctionType and found.__globals__ is vars(functional):
        return Callee(found.__name__, found)
    raise Unreadable


def _attribute(owner: object, name: str) -> Any:
    if reading.is_a(owner, Tensor) and name in _OF_A_TENSOR:
        return getattr(plain(owner), name)
    found = reading.attribute(owner, name)
    if found is None and reading.package_of(type(owner)) == "transformers":
        return reading.item(owner, name)  # a tokenizer's output has its items as attributes too
    if found is None:
        raise Unreadable
    return found


def _item(container: object, key: Any) -> Any:
    if reading.is_a(container, Tensor) or type(container) in (np.ndarray, torch.Size):
        return plain(container)[key]
    return reading.item(container, key)
