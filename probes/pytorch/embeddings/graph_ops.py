"""The checks as PyTorch operators, which is how they get into compiled graphs.

Each returns the ids that the lookup then uses, so no compiler can drop it or move it later, and
each reads the policy when it runs, so one graph serves all four.
"""

from typing import Any

import torch
from torch import Tensor

from tokensan.probes.pytorch.embeddings import lookups
from tokensan.probes.pytorch.embeddings.compile_cache import guards_graphs

# `torch.library.custom_op` is shorter, but imports torch._dynamo and slows every call.
_library = torch.library.Library("tokensan", "FRAGMENT")


def define(schema: str, check: Any) -> Any:
    """Return a new operator, whose first argument is the ids that `check` returns."""

    def run(ids: Tensor, *args: Any) -> Tensor:
        safe: Tensor = check(ids, *args)
        # An operator may not return its input.
        return ids.clone(memory_format=torch.contiguous_format) if safe is ids else safe

    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, lambda ids, *args: ids.new_empty(ids.shape), "Meta")
    return getattr(torch.ops.tokensan, name).default


def while_guarded(check: Any) -> Any:
    # A graph outlives the `activate` under which it was compiled.
    return lambda ids, *args: check(ids, *args) if guards_graphs.is_set() else ids


check_table = define(
    "check_table(Tensor ids, SymInt rows, Tensor? weight) -> Tensor",
    while_guarded(lookups.check_table),
)
check_renorm = define(
    "check_renorm(Tensor ids, SymInt rows) -> Tensor", while_guarded(lookups.check_renorm)
)
check_layer = define(
    "check_layer(Tensor ids, SymInt bound, SymInt stored_rows, str name, str function) -> Tensor",
    lookups.check_layer,
)


def _check_batched(
    info: object, dims: tuple[int | None, ...], ids: Tensor, rows: int, weight: Tensor | None
) -> tuple[Tensor, int | None]:
    return check_table(ids, rows, weight if dims[2] is None else None), dims[0]


torch.library.register_vmap(check_table, _check_batched, lib=_library)
