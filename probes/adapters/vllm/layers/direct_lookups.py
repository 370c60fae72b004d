"""Probes the code in vLLM's models that indexes a table itself, with no embedding layer."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from tokensan.probes import Index, Probe, guard_lookup
from tokensan.probes.pytorch.embeddings.tables import index_of

_ROTARY = "vllm.model_executor.layers.rotary_embedding"


def guard_fused_lookup(original: Callable[..., Any]) -> Callable[..., Any]:
    name, names = original.__name__, list(inspect.signature(original).parameters)

    def probed(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        rows = given["embed_table"].shape[0]
        given["input_ids"] = _safe(given["input_ids"], rows, "embed_table", name)
        return original(**given)

    return probed


# The fused kernels with which DeepSeek V3.2 and GLM read a whole table on one rank.
PROBES = [
    Probe(
        "fused embedding",
        "vllm.model_executor.layers.fused_embed_norm",
        function,
        ("input_ids", "embed_table"),
        wrap=guard_fused_lookup,
        optional=True,
    )
    for function in ("fused_embed_norm", "fused_embed_eh_norm")
]


def probe_short_position_tables(model: nn.Module, max_model_len: int) -> None:
    """Check the positions of each table that a request can outgrow.

    The scheduler keeps positions below `max_model_len`, so a table that long needs no check.
    """
    for path, module in model.named_modules():
        if 0 < (rows := _position_rows(path, module)) < max_model_len and not _is_probed(module):
            module.register_forward_pre_hook(_position_check(module, rows), with_kwargs=True)


def _position_rows(path: str, module: nn.Module) -> int:
    kind = type(module)
    if kind.__module__.startswith(_ROTARY):
        return len(getattr(module, "cos_sin_cache", ()))
    if isinstance(module, nn.Embedding) and kind.forward is not nn.Embedding.forward:
        return module.num_embeddings * (index_of(path) is Index.POSITION)  # as Whisper's is
    return 0


def _is_probed(module: nn.Module) -> bool:
    """Return whether it has our hook already: vLLM shares rotary modules between models."""
    return any(hook.__module__ == __name__ for hook in module._forward_pre_hooks.values())


def _position_check(module: nn.Module, rows: int) -> Callable[..., Any]:
    name, function = (f"{type(module).__name__}.{part}" for part in ("positions", "forward"))

    def check(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (_safe(args[0], rows, name, function), *args[1:]), kwargs
        if "positions" in kwargs:
            return args, {**kwargs, "positions": _safe(kwargs["positions"], rows, name, function)}
        return None

    return check


def _safe(ids: Any, rows: int, name: str, function: str) -> Any:
    return guard_lookup(lambda safe: safe, ids, rows, rows, name, function)
