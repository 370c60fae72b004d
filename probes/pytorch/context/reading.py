"""Reads what a program's objects already hold, and runs none of the program's code to do so.

A property, a `__getitem__` or a lazy mapping may draw random numbers or take items off a queue.
Even `isinstance` wakes a lazy proxy, so classes are told by `type`.
"""

import collections
import contextlib
import inspect
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_STORED_FIELDS = (types.MemberDescriptorType, type(collections.namedtuple("One", "field").field))  # type: ignore[attr-defined]
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_PLAIN_CONTAINERS = ("builtins", "collections", "transformers")
_NUMBERS = (int, np.integer)


class Unreadable(Exception):
    """Only the program's own code could give the value."""


def is_a(value: object, kinds: Any) -> bool:
    return issubclass(type(value), kinds)


def attribute(owner: object, name: str) -> Any:
    """Return an attribute that is stored, and None for one that is computed or missing."""
    found = inspect.getattr_static(owner, name, None)
    if is_a(found, _STORED_FIELDS) and not is_a(owner, type):  # a slot, or a named tuple's field
        with contextlib.suppress(AttributeError):
            return found.__get__(owner)
    if found is None and is_a(owner, nn.Module):
        tables = (inspect.getattr_static(owner, table, {}) for table in _MODULE_TABLES)
        return next((table[name] for table in tables if name in table), None)
    is_computed = inspect.getattr_static(type(found), "__get__", None) is not None
    return None if is_computed and not is_a(owner, types.ModuleType) else found


def contents(container: object) -> dict[Any, Any] | list[Any] | tuple[Any, ...] | None:
    """Return the dictionary, list or tuple in which a container keeps its items, if it has one."""
    if type(container) in (dict, list, tuple):
        return container  # type: ignore[return-value]
    if is_a(container, collections.UserDict):  # such as a tokenizer's output
        return contents(attribute(container, "data"))
    for kind in (list, tuple):
        if is_a(container, kind):
            return [*kind.__iter__(container)]  # type: ignore[arg-type]
    return dict(dict.items(container)) if is_a(container, dict) else None  # type: ignore[arg-type]


def item(container: object, key: object) -> Any:
    """Return `container[key]` if that only looks up what is stored, or raise `Unreadable`."""
    held = contents(container)
    if held is None or type(key) not in (int, str, slice):
        raise Unreadable
    definer = next(kind for kind in type(container).__mro__ if "__getitem__" in vars(kind))
    if package_of(definer) not in _PLAIN_CONTAINERS:
        raise Unreadable
    try:
        return held[key]  # type: ignore[call-overload]
    except (LookupError, TypeError):
        raise Unreadable from None


def number(value: object) -> int | None:
    """Return a whole number of Python's, NumPy's or PyTorch's as an `int`, and otherwise None."""
    is_tensor = type(value) is Tensor and value.numel() == 1 and not value.is_floating_point()
    is_plain = is_a(value, _NUMBERS) and package_of(type(value)) in ("builtins", "numpy")
    return int(value) if is_tensor or is_plain else None  # type: ignore[call-overload]


def elements(sequence: object) -> list[Any] | None:
    """Return the items of a list, tuple, range, array or tensor."""
    if type(sequence) in (Tensor, np.ndarray):
        sequence = sequence.tolist()  # type: ignore[attr-defined]
    held = sequence if type(sequence) is range else contents(sequence)
    return None if held is None or type(held) is dict else [*held]


def submodules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield what `root.named_modules()` does, unless a class has overridden that."""
    seen, waiting = set(), [("", root)]
    while waiting:
        path, module = waiting.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield path, module
            children = reversed((attribute(module, "_modules") or {}).items())
            waiting += [(f"{path}.{name}".lstrip("."), child) for name, child in children]


def package_of(kind: Any) -> str:
    """Return the top package in which a class or a function was defined."""
    return (kind.__module__ or "").partition(".")[0]


def text_of(error: BaseException) -> str:
    """Return the text that an error was made with."""
    return " ".join(each for each in error.args if type(each) is str)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keep our operations from the program's tensor subclasses, function modes and counters."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
