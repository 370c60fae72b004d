"""Reads from the Python stack who made a call, and in which argument its bad index came."""

import inspect
import itertools
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Mapping
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tokensan.probes.guard.sites import Index
from tokensan.probes.pytorch.context.reading import attribute, is_a, package_of

Stack = list[tuple[FrameType, int]]  # frames with their lines, innermost first

_MACHINERY = ("torch.", "tokensan.probes.", "tokensan.kernels.")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_WRAPPED = ("module", "_orig_mod", "base_model", "model")
_NAMES = {
    Index.LABEL: re.compile("label|target|_positions"),
    Index.POSITION: re.compile("position"),
}


class Source(NamedTuple):
    """An argument or a setting in which the caller supplied an index."""

    name: str
    tensor: Tensor | None = None
    at: tuple[int, ...] = ()


def current_stack() -> Stack:
    return _without_ours(traceback.walk_stack(sys._getframe()))


def stack_of(trace: TracebackType) -> Stack:
    """Return the stack as it was when an error was raised."""
    outer = trace.tb_frame.f_back
    above = traceback.walk_stack(outer) if outer else ()
    return _without_ours([*reversed([*traceback.walk_tb(trace)]), *above])


def _without_ours(frames: Iterable[tuple[FrameType, int]]) -> Stack:
    return [each for each in frames if not module_name(each[0]).startswith("tokensan.probes.")]


def module_name(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def outside_pytorch(stack: Stack) -> Stack:
    def counts(frame: FrameType) -> bool:
        generated = frame.f_code.co_filename.startswith("<") and module_name(frame) != "__main__"
        return not (generated or f"{module_name(frame)}.".startswith(_MACHINERY))

    return [each for each in stack if counts(each[0])]


def is_library(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(_STANDARD_LIBRARY) or bool(_INSTALLED.search(file))


def caller(stack: Stack) -> str | None:
    """Return the innermost line of the user's own code or, if there is none, of a library's."""
    frames = outside_pytorch(stack)
    for frame, line in [each for each in frames if not is_library(each[0])] or frames:
        return f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
    return None


def outermost_call(stack: Stack) -> tuple[nn.Module | None, list[tuple[str, Any]]]:
    """Return the outermost model that is running, and the arguments that it was called with."""
    frames = [frame for frame, _ in reversed(stack)]
    for depth, frame in enumerate(frames):
        if (model := receiver(frame)) is None:
            continue
        if type(model).__module__.startswith("torch.nn.") and not model._modules:
            break  # a bare table or loss is always handed its indices, which says nothing of them
        # Named parameters may have been assigned to since, as a sampling loop does to its ids.
        args, kwargs = _variadic(frame)
        if args or kwargs:
            args = args[not frame.f_code.co_argcount :]  # a decorator's begin with the model
            names = itertools.chain(_parameters(model, frames[depth:]), itertools.repeat("input"))
            return model, [*zip(names, args, strict=False), *kwargs.items()]
    return None, []


def _parameters(model: nn.Module, frames: list[FrameType]) -> tuple[str, ...]:
    """Return the names of the positional parameters in a call of `model`, given its frames.

    A wrapper that takes any arguments, such as DDP, hands them to the model that it holds.
    """
    nested = [model]
    while package_of(type(nested[-1])) in ("torch", "peft") and len(nested) <= len(_WRAPPED):
        if (inner := _wrapped_by(nested[-1])) is None:
            break
        nested.append(inner)
    for frame in frames:
        code, module = frame.f_code, receiver(frame)
        is_named = code.co_argcount > 1 and not code.co_name.startswith("_")
        if is_named and any(module is each for each in nested):
            return code.co_varnames[1 : code.co_argcount]
    return ()


def _wrapped_by(wrapper: object) -> nn.Module | None:
    return next(filter(is_module, (attribute(wrapper, each) for each in _WRAPPED)), None)


def is_called_by_unknown_library(stack: Stack) -> bool:
    """Return whether the outermost model's arguments come from a package that we do not follow.

    It may be an engine that samples its own ids, so they need not be the user's.
    """
    above = itertools.takewhile(lambda each: receiver(each[0]) is None, reversed(stack))
    for frame, _ in outside_pytorch([*above])[-1:]:
        is_followed = module_name(frame).startswith("transformers.")
        return bool(_INSTALLED.search(frame.f_code.co_filename)) and not is_followed
    return False


def source_of(
    stack: Stack, ids: Tensor, flat: int, index: Index, ignored: int | None
) -> Source | None:
    """Return where the outermost model's caller supplied `ids.reshape(-1)[flat]`, if it did."""
    model, arguments = outermost_call(stack)
    tensors = [(name, each) for name, each in arguments if is_readable_ids(each)]
    element = ids[unravel(flat, ids)] if ids.dim() else ids
    if index is Index.LABEL:  # the same tensor often comes as `input_ids` too
        tensors.sort(key=lambda each: not _NAMES[index].search(each[0]))
    for name, tensor in tensors:
        offset = (element.data_ptr() - tensor.data_ptr()) // tensor.element_size()
        if tensor.is_contiguous() and tensor.dtype is ids.dtype and 0 <= offset < tensor.numel():
            return Source(name, tensor, unravel(offset, tensor))
    value = int(element)
    for name, tensor in tensors:
        # Small numbers stand in many tensors, so other kinds of index need more than the value.
        fits = _NAMES[index].search(name) if index in _NAMES else True
        if index is Index.OTHER:
            fits = value < 0 or holds_all(tensor, ids, ignored)
        if fits and len(places := (tensor.long() == value).nonzero()):
            return Source(name, tensor, tuple(places[0].tolist()))
    return _setting(model, dict(arguments), value) if index is Index.TOKEN else None


def computed_from(stack: Stack) -> tuple[str | None, str | None]:
    """Return the model's argument that a library's failing line reads, and that line."""
    names = {name for name, each in outermost_call(stack)[1] if is_readable_ids(each)}
    for frame, number in outside_pytorch(stack)[:1]:
        line = linecache.getline(frame.f_code.co_filename, number).strip()
        read = names.intersection(re.findall(r"\w+", line)) - {"input"}
        if is_library(frame) and len(read) == 1:  # a user's own line may hold their text
            return read.pop(), line
    return None, None


def receiver(frame: FrameType) -> nn.Module | None:
    """Return the module whose method runs in `frame`, perhaps through a decorator."""
    code = frame.f_code
    if code.co_argcount:
        first = frame.f_locals.get("self") if code.co_varnames[0] == "self" else None
    else:
        first = next(iter(_variadic(frame)[0]), None)
    return first if is_module(first) else None


def is_module(value: object) -> bool:
    # A module has no `_modules` until it is initialised.
    return is_a(value, nn.Module) and attribute(value, "_modules") is not None


def is_readable_ids(value: Any) -> bool:
    if type(value) is not Tensor or value.dtype not in (torch.int32, torch.int64):
        return False
    is_dense = value.layout is torch.strided and not value.is_nested
    return (
        is_dense
        and not value.is_meta
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def holds_all(tensor: Tensor, ids: Tensor, ignored: int | None) -> bool:
    ids = ids.reshape(-1) if ignored is None else ids[ids != ignored]
    return bool(torch.isin(ids.cpu().long(), tensor.cpu().long()).all())


def _setting(model: nn.Module | None, given: Mapping[str, Any], value: int) -> Source | None:
    for name, argument in given.items():
        if name.endswith("_token_id") and type(argument) is int and argument == value:
            return Source(name)
    for name in ("generation_config", "config"):
        config = config_of(model, name) if given.get(name) is None else given[name]
        if type(pad := attribute(config, "pad_token_id")) is int and pad == value:
            return Source(f"{name}.pad_token_id")
    return None


def config_of(model: object, name: str = "config") -> object:
    """Return a configuration that a model holds, or the model inside a wrapper such as PEFT's."""
    for _ in _WRAPPED:  # wrappers nest no deeper, and a module may hold itself
        if (config := attribute(model, name)) is not None:
            return config
        model = _wrapped_by(model)
    return None


def unravel(flat: int, tensor: Tensor) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat, tuple(tensor.shape))))


def _variadic(frame: FrameType) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    code = frame.f_code
    names = iter(code.co_varnames[code.co_argcount + code.co_kwonlyargcount :])
    args = frame.f_locals.get(next(names)) if code.co_flags & inspect.CO_VARARGS else None
    kwargs = frame.f_locals.get(next(names)) if code.co_flags & inspect.CO_VARKEYWORDS else None
    return args if type(args) is tuple else (), kwargs if type(kwargs) is dict else {}
