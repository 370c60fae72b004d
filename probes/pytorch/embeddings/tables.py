"""Names an embedding table from the Python stack, and tells what it is indexed by.

Walking the stack is slow, so a clean call does it at most once for each table.
"""

import re

from torch import Tensor, nn

from tokensan.probes.guard.sites import Index
from tokensan.probes.pytorch.context.lengths import is_positional
from tokensan.probes.pytorch.context.reading import is_a, submodules
from tokensan.probes.pytorch.context.stack import current_stack, is_module, receiver

_COORDINATE = re.compile(r"^[xyhw]_position")  # as in LayoutLM
_TOKEN_TYPE = re.compile(r"(^|_)token_type(_|\d|$)|TokenType")
_MODULE_CALLS = ("_call_impl", "__call__", "forward")


def index_of(*names: str) -> Index:
    """Return what a table is indexed by, going by the last word of its dotted or class names."""
    for name in names:
        last = name.rstrip(".0123456789").rpartition(".")[2]  # an index in a list says nothing
        if _COORDINATE.search(last):
            return Index.OTHER
        if is_positional(last) or _TOKEN_TYPE.search(last):
            return Index.POSITION
    return Index.TOKEN


def table_of(weight: Tensor | None, *, thorough: bool) -> tuple[str | None, Index]:
    """Return the path of `weight` in the outermost module that holds it, and its kind of index.

    Reading a frame's variables keeps them alive as long as the frame, so only a `thorough` search,
    which is for faults, looks beyond the modules that are running.
    """
    frames = [frame for frame, _ in current_stack()]
    running = [
        module
        for frame in frames
        if frame.f_code.co_name in _MODULE_CALLS and (module := receiver(frame)) is not None
    ]
    roots = running[::-1]
    if thorough:
        variables = (value for frame in frames for value in tuple(frame.f_locals.values()))
        roots += filter(is_module, variables)
    for root in roots if weight is not None else ():
        holders = [
            (path, module, attribute)
            for path, module in submodules(root)
            for attribute, held in (*module._parameters.items(), *module._buffers.items())
            if _is_same(held, weight)
        ]
        if holders:
            # An output layer may be tied to the table.
            path, module, attribute = max(
                holders,
                key=lambda each: (id(each[1]) in map(id, running), is_a(each[1], nn.Embedding)),
            )
            return _table(path, module, attribute)
    if running and is_a(running[0], nn.Embedding):  # it computes its weight at each call
        paths = (path for path, module in submodules(roots[0]) if module is running[0])
        return _table(next(paths, ""), running[0], "weight")
    return None, Index.TOKEN


def _table(path: str, module: nn.Module, attribute: str) -> tuple[str, Index]:
    kind = type(module).__name__
    name = ".".join(part for part in path.split(".") if part not in ("", "_orig_mod")) or kind
    if attribute != "weight":
        return f"{name}.{attribute}", index_of(attribute)
    return name, index_of(name, kind)


def _is_same(held: Tensor | None, weight: Tensor | None) -> bool:
    """Return whether two tensors are one: a compiled graph gets an alias of the parameter."""
    if held is None or weight is None or held is weight:
        return held is weight
    plain = type(held) in (Tensor, nn.Parameter) and type(weight) in (Tensor, nn.Parameter)
    try:
        return plain and held.shape == weight.shape and held.data_ptr() == weight.data_ptr()
    except RuntimeError:  # sparse and batched tensors have no storage
        return False
