"""Reads from the Python stack a table's name, the caller's line, and where the id came in.

Walking the stack is slow, so a clean call does it at most once for each table.
"""

import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from tokensan.probes.guard.sites import Index

_POSITIONAL = re.compile(r"(^|_)(wpe|position(s|al)?|pos_emb[a-z]*|token_type)(_|\d|$)")
_MODULE_CALLS = ("_call_impl", "__call__", "forward")
_MACHINERY = ("torch.", "tokensan.probes.", "tokensan.kernels.")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")


def index_of(*names: str) -> Index:
    """Return what a table is indexed by, going by the last word of its dotted or class names."""
    for name in names:
        last = name.rstrip(".0123456789").rpartition(".")[2]  # an index in a list says nothing
        if _POSITIONAL.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", last).lower()):
            return Index.POSITION
    return Index.TOKEN


def table_of(weight: Tensor | None, *, thorough: bool) -> tuple[str | None, Index]:
    """Return the path of `weight` in the outermost module that holds it, and its kind of index.

    Reading a frame's variables keeps them alive as long as the frame, so only a `thorough` search,
    which is for faults, looks beyond the modules that are running.
    """
    running = [
        module
        for frame in _frames()
        if frame.f_code.co_name in _MODULE_CALLS and (module := _receiver(frame)) is not None
    ]
    roots = running[::-1]
    if thorough:
        variables = (value for frame in _frames() for value in tuple(frame.f_locals.values()))
        roots += filter(_is_module, variables)
    for root in roots if weight is not None else ():
        holders = [
            (path, module, attribute)
            for path, module in root.named_modules()
            for attribute, held in (*module._parameters.items(), *module._buffers.items())
            if _is_same(held, weight)
        ]
        if holders:
            # An output layer may be tied to the table.
            path, module, attribute = max(
                holders, key=lambda each: (each[1] in running, isinstance(each[1], nn.Embedding))
            )
            return _table(path, module, attribute)
    if running and isinstance(running[0], nn.Embedding):  # it computes its weight at each call
        paths = (path for path, module in roots[0].named_modules() if module is running[0])
        return _table(next(paths, ""), running[0], "weight")
    return None, Index.TOKEN


def caller() -> str | None:
    """Return the innermost line of the user's own code or, if there is none, of a library's."""
    fallback = None
    for frame in _frames():
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        generated = code.co_filename.startswith("<") and module != "__main__"
        if generated or f"{module}.".startswith(_MACHINERY):
            continue
        line = f"{code.co_filename}:{frame.f_lineno} in {code.co_name}"
        if not (code.co_filename.startswith(_STANDARD_LIBRARY) or _INSTALLED.search(line)):
            return line
        fallback = fallback or line
    return fallback


def supplied_as(value: int) -> str | None:
    """Return the outermost model's argument or setting that holds `value`, if one does."""
    for frame in reversed(list(_frames())):
        model = _receiver(frame)
        if model is None:
            continue
        if isinstance(model, nn.Embedding):
            return None  # a bare table is always handed its ids, which says nothing of their origin
        # Named parameters may have been assigned to since, as a sampling loop does to its ids.
        args, kwargs = _variadic(frame)
        for name, argument in (*(("input", each) for each in args), *kwargs.items()):
            if isinstance(argument, Tensor) and _holds(argument, value):
                return name
            if name.endswith("_token_id") and type(argument) is int and argument == value:
                return name
        for name in ("generation_config", "config"):
            config = kwargs.get(name) or getattr(model, name, None)
            if getattr(config, "pad_token_id", None) == value:
                return f"{name}.pad_token_id"
        return None
    return None


def _table(path: str, module: nn.Module, attribute: str) -> tuple[str, Index]:
    kind = type(module).__name__
    name = ".".join(part for part in path.split(".") if part not in ("", "_orig_mod")) or kind
    if attribute != "weight":
        return f"{name}.{attribute}", index_of(attribute)
    return name, index_of(name, kind)


def _frames() -> Iterator[FrameType]:
    """Yield the stack's frames but for our own, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not (frame.f_globals.get("__name__") or "").startswith("tokensan.probes."):
            yield frame
        frame = frame.f_back


def _receiver(frame: FrameType) -> nn.Module | None:
    """Return the module whose method runs in `frame`, perhaps through a decorator."""
    code = frame.f_code
    if code.co_argcount:
        first = frame.f_locals.get("self") if code.co_varnames[0] == "self" else None
    else:
        first = next(iter(_variadic(frame)[0]), None)
    return first if _is_module(first) else None


def _variadic(frame: FrameType) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    code = frame.f_code
    names = iter(code.co_varnames[code.co_argcount + code.co_kwonlyargcount :])
    args = frame.f_locals.get(next(names)) if code.co_flags & CO_VARARGS else None
    kwargs = frame.f_locals.get(next(names)) if code.co_flags & CO_VARKEYWORDS else None
    return args if isinstance(args, tuple) else (), kwargs if isinstance(kwargs, dict) else {}


def _is_module(value: object) -> bool:
    # `isinstance` would wake lazy proxies, and a module has no `_modules` until it is initialised.
    return issubclass(type(value), nn.Module) and "_modules" in vars(value)


def _is_same(held: Tensor | None, weight: Tensor | None) -> bool:
    """Return whether two tensors are one: a compiled graph gets an alias of the parameter."""
    if held is None or weight is None or held is weight:
        return held is weight
    plain = type(held) in (Tensor, nn.Parameter) and type(weight) in (Tensor, nn.Parameter)
    try:
        return plain and held.shape == weight.shape and held.data_ptr() == weight.data_ptr()
    except RuntimeError:  # sparse and batched tensors have no storage
        return False


def _holds(tensor: Tensor, value: int) -> bool:
    if type(tensor) is not Tensor or tensor.dtype not in (torch.int32, torch.int64):
        return False
    try:
        return bool((tensor.long() == value).any())
    except RuntimeError:  # nor can meta and batched ones be read
        return False
