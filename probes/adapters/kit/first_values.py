"""Computes what the first layer of a vLLM or SGLang model caches for each id of its vocabulary."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

_IDS_AT_ONCE = 8192
_MODULES = ("embed_tokens", "layers.0.input_layernorm", "layers.0.self_attn.qkv_proj")


def values_of_ids(model: Any) -> Iterator[Tensor]:
    """Yield the values in parts, if the model is built as Llama is.

    It must be whole on this rank, as other ranks would not join a collective. It must have no
    adapters either, since those go by a batch's rows.
    """
    modules = dict(model.named_modules())
    table, norm, project = (modules.get(f"model.{name}") for name in _MODULES)
    if table and norm and project and hasattr(table, "weight"):
        for rows in table.weight.split(_IDS_AT_ONCE):
            yield project(norm(rows))[0][:, -project.output_partition_sizes[-1] :]
