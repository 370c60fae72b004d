"""Probes vLLM's embedding layers, where `torch.embedding` would see too little or too late.

The table is padded, tensor parallelism turns a bad id into zeros, and LoRA adds an offset to it.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from tokensan.probes import Adapter, Probe, guard_lookup
from tokensan.probes.adapters.vllm.layers import compile_cache, direct_lookups

_MODULE = "vllm.model_executor.layers.vocab_parallel_embedding"
_LAYER = "VocabParallelEmbedding"
_LORA_LAYER = "VocabParallelEmbeddingWithLoRA"

Forward = Callable[..., Any]


def attach(module: ModuleType) -> None:
    def name_layer(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """Name a layer as it is put into its parent: most models give it no `prefix`."""
        if isinstance(child, getattr(module, _LAYER, ())):
            vars(child).setdefault("_tokensan_name", f"{type(parent).__name__}.{name}")

    LAYERS.attach()
    nn.modules.module.register_module_module_registration_hook(name_layer)


def guard_layer(forward: Forward) -> Forward:
    def probed(self: Any, input_: Tensor, *args: Any, **kwargs: Any) -> Any:
        return _look_up(lambda ids: forward(self, ids, *args, **kwargs), input_, self, _LAYER)

    return probed


def guard_lora_layer(forward: Forward) -> Forward:
    def probed(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        table = getattr(self, "base_layer", None)
        return _look_up(lambda ids: forward(self, ids, *args, **kwargs), x, table, _LORA_LAYER)

    return probed


def _look_up(forward: Forward, ids: Tensor, table: Any, kind: str) -> Any:
    bound = getattr(table, "num_embeddings", 0)
    if not bound:  # a layer of another make, left to the probe on `torch.embedding`
        return forward(ids)
    stored_rows = getattr(table, "num_embeddings_padded", bound)
    name = getattr(table, "_tokensan_name", kind)
    return guard_lookup(forward, ids, bound, stored_rows, name, kind + ".forward")


LAYERS = Adapter(
    "vLLM's layers",
    [
        # Where the layer is a CustomOp, it inherits a `forward(*args)` that picks a platform's.
        *(
            Probe("embedding", _MODULE, f"{_LAYER}.forward", (argument,), wrap=guard_layer)
            for argument in ("args", "input_")
        ),
        *(
            Probe(
                "lora_embedding",
                f"vllm.lora.layers.{module}",
                f"{_LORA_LAYER}.forward",
                ("x",),
                wrap=guard_lora_layer,
                optional=True,
            )
            for module in ("vocab_parallel_embedding", "vocal_parallel_embedding")  # up to 0.24
        ),
        *direct_lookups.PROBES,
        *compile_cache.PROBES,
    ],
)
