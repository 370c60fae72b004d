"""The check for an engine's own embedding layers and position tables."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tokensan.probes.guard.step import ID_TYPES
from tokensan.probes.pytorch import embedding, graph_ops, lookups

Result = TypeVar("Result")


def guard_lookup(
    look_up: Callable[[Any], Result],
    ids: Any,
    bound: int,
    stored_rows: int,
    name: str,
    function: str,
) -> Result:
    """Call `look_up` with ids that are safe for the table `name`. torch.compile can trace this.

    `bound` is the true vocabulary, and `stored_rows` counts its padding too. A `torch.embedding`
    inside `look_up` is not checked again.
    """
    if not isinstance(ids, Tensor) or ids.dtype not in ID_TYPES:
        return look_up(ids)
    if torch.compiler.is_dynamo_compiling():
        return look_up(graph_ops.check_layer(ids, bound, stored_rows, name, function))
    if lookups.enclosing.checked or not embedding.is_readable(ids):
        return look_up(ids)
    safe = lookups.check_layer(ids, bound, stored_rows, name, function)
    lookups.enclosing.checked = True
    try:
        return look_up(safe)
    finally:
        lookups.enclosing.checked = False
