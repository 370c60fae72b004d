"""The check for an engine's own embedding layers and position tables."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tokensan.probes.guard.workers.step import ID_TYPES
from tokensan.probes.pytorch.embeddings import embedding, graph_ops, lookups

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


def guard_layer(look_up: Callable[[Any], Result], ids: Any, layer: Any, kind: str) -> Result:
    """Call `guard_lookup` for a `VocabParallelEmbedding`, as vLLM and SGLang have, or its like."""
    bound = getattr(layer, "num_embeddings", 0)
    if not bound:  # a layer of another make, left to the probe on `torch.embedding`
        return look_up(ids)
    stored_rows = getattr(layer, "num_embeddings_padded", bound)
    name = getattr(layer, "_tokensan_name", kind)
    return guard_lookup(look_up, ids, bound, stored_rows, name, kind + ".forward")


def name_layers(kind: type | tuple[type, ...]) -> None:
    """Name layers for `guard_layer` as they are put into their parents: most get no `prefix`."""

    def name_layer(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(child, kind):
            vars(child).setdefault("_tokensan_name", f"{type(parent).__name__}.{name}")

    nn.modules.module.register_module_module_registration_hook(name_layer)
