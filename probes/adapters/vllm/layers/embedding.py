"""Probes vLLM's embedding layers, where `torch.embedding` would see too little or too late.

The table is padded, tensor parallelism turns a bad id into zeros, and LoRA adds an offset to it.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from tokensan.probes import Adapter, Probe
from tokensan.probes.adapters.vllm.layers import compile_cache, direct_lookups
from tokensan.probes.pytorch.embeddings.layers import guard_layer, name_layers

_MODULE = "vllm.model_executor.layers.vocab_parallel_embedding"
_LAYER = "VocabParallelEmbedding"
_LORA_LAYER = "VocabParallelEmbeddingWithLoRA"

Forward = Callable[..., Any]


def attach(module: ModuleType) -> None:
    LAYERS.attach()
    name_layers(getattr(module, _LAYER, ()))


def guard_plain_layer(forward: Forward) -> Forward:
    def probed(self: Any, input_: Tensor, *args: Any, **kwargs: Any) -> Any:
        return guard_layer(lambda ids: forward(self, ids, *args, **kwargs), input_, self, _LAYER)

    return probed


def guard_lora_layer(forward: Forward) -> Forward:
    def probed(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        table = getattr(self, "base_layer", None)
        return guard_layer(lambda ids: forward(self, ids, *args, **kwargs), x, table, _LORA_LAYER)

    return probed


LAYERS = Adapter(
    "vLLM's layers",
    [
        # Where the layer is a CustomOp, it inherits a `forward(*args)` that picks a platform's.
        *(
            Probe("embedding", _MODULE, f"{_LAYER}.forward", (argument,), wrap=guard_plain_layer)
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
