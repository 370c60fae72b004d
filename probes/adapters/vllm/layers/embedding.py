"""Probes vLLM's embedding layers, where `torch.embedding` would see too little or too late: the
table is padded, tensor parallelism turns a bad id into zeros, and LoRA adds an offset to it."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from tokensan.probes.adapters.vllm.layers import compile_cache
from tokensan.probes.pytorch import embedding, graph_ops, lookups

_LAYER = "VocabParallelEmbedding"
_LORA_LAYER = "VocabParallelEmbeddingWithLoRA"

_status: dict[str, str | None] = {
    "embedding": "vllm.model_executor.layers.vocab_parallel_embedding is not imported",
}


def attach(module: ModuleType) -> None:
    if module.__name__.startswith("vllm.lora."):
        _status["lora_embedding"] = _probe(module, _LORA_LAYER, _forward_of_lora)
    else:
        _status["embedding"] = _probe(module, _LAYER, _forward_of_layer)
        if _status["embedding"] is None:
            _name_layers(getattr(module, _LAYER))


def attached() -> dict[str, str | None]:
    """Each probe's name, with None or the reason why it is missing. LoRA's is listed only once
    vLLM has imported that layer."""
    return {**_status, "compile_cache": compile_cache.missing()}


def _probe(module: ModuleType, name: str, wrap: Callable[[Any], Any]) -> str | None:
    # Where the layer is a CustomOp, `forward` is inherited and leads to every platform's variant.
    layer: Any = getattr(module, name, None)
    forward = getattr(layer, "forward", None)
    if not inspect.isfunction(forward):
        return f"{module.__name__} has no function {name}.forward"
    if forward.__code__.co_filename == __file__:
        return None
    probed = wrap(forward)
    ours, theirs = (inspect.getfullargspec(each) for each in (probed, forward))
    if theirs.args[1:2] != ours.args[1:2] and not (theirs.varargs and len(theirs.args) == 1):
        return f"{name}.forward takes no argument {ours.args[1]}"
    layer.forward = functools.wraps(forward)(probed)
    return None


def _forward_of_layer(forward: Any) -> Any:
    def probed(self: Any, input_: Tensor, *args: Any, **kwargs: Any) -> Any:
        return _look_up(forward, self, self, _LAYER, input_, args, kwargs)

    return probed


def _forward_of_lora(forward: Any) -> Any:
    def probed(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return _look_up(
            forward, self, getattr(self, "base_layer", None), _LORA_LAYER, x, args, kwargs
        )

    return probed


def _look_up(
    forward: Any, layer: Any, table: Any, kind: str, ids: Tensor, args: Any, kwargs: Any
) -> Any:
    bound = getattr(table, "num_embeddings", 0)
    if not bound:  # a layer of another make, left to the probe on `torch.embedding`
        return forward(layer, ids, *args, **kwargs)
    stored_rows = getattr(table, "num_embeddings_padded", bound)
    where = (bound, stored_rows, getattr(table, "_tokensan_name", kind), kind + ".forward")
    if torch.compiler.is_dynamo_compiling():
        return forward(layer, graph_ops.check_layer(ids, *where), *args, **kwargs)
    if lookups.enclosing.checked or not (isinstance(ids, Tensor) and embedding.is_readable(ids)):
        return forward(layer, ids, *args, **kwargs)
    safe = lookups.check_layer(ids, *where)
    lookups.enclosing.checked = True
    try:
        return forward(layer, safe, *args, **kwargs)
    finally:
        lookups.enclosing.checked = False


embedding.checking_layers.append(__file__)


@functools.cache
def _name_layers(layer_class: type) -> None:
    """Most models give the layer no `prefix`, so it is named as it is put into its parent."""

    def name_layer(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(child, layer_class):
            vars(child).setdefault("_tokensan_name", f"{type(parent).__name__}.{name}")

    nn.modules.module.register_module_module_registration_hook(name_layer)
