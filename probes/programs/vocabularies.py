"""Finds what the process's tokenizers and models know of an id."""

import gc
import sys
import weakref
from collections import deque
from typing import Any

from torch import Tensor, nn

from tokensan.tracer.write.flood import Allowance

_MAX_LISTED = 4
_generated: deque[tuple[weakref.ref[nn.Module], Tensor]] = deque(maxlen=4)
# A search of the heap takes a fraction of a second, which a flood of faults must not multiply.
_searches = Allowance(burst=32, per_second=0.2)


def remember_generated(model: nn.Module, ids: Tensor) -> None:
    """Note the ids that `model` has just generated, in case they reach another model's table."""
    _generated.append((weakref.ref(model), ids))


def vocab_size_of(model: object) -> int | None:
    """Return the size of the vocabulary in a transformers model's configuration."""
    config: Any = getattr(getattr(model, "module", model), "config", None)
    text_config = (
        config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config
    )
    size = getattr(text_config, "vocab_size", None)
    return size if isinstance(size, int) else None


def about_token(value: int, rows: int) -> dict[str, Any]:
    """Return the evidence on where a token id at or past `rows` may have come from."""
    for reference, ids in reversed(_generated):
        size = vocab_size_of(model := reference()) or 0
        if rows <= value < size and bool((ids == value).any()):
            return {"generated_by": type(model).__name__, "vocab_size": size}
    if value < rows or not _searches.take():
        return {}
    tokenizers, models = _loaded()
    sizes = {*map(len, tokenizers)}
    for tokenizer in tokenizers:
        token = tokenizer.added_tokens_decoder.get(value)
        if token is not None and tokenizer.vocab_size <= rows:
            return {"added_token": str(token), "tokenizer_size": len(tokenizer)}
    larger = {f"a tokenizer of {size} ids" for size in sizes if value < size}
    larger |= {
        f"{type(model).__name__} with {size} ids"
        for model in models
        if value < (size := vocab_size_of(model) or 0) and model.base_model is not model
    }
    if larger:
        return {"other_vocabularies": sorted(larger)[:_MAX_LISTED]}
    return {"tokenizer_size": max(sizes)} if sizes else {}


def _loaded() -> tuple[list[Any], list[Any]]:
    """Return the tokenizers and transformers models that are alive, without importing either."""
    tokenizer, model = (
        getattr(sys.modules.get(f"transformers.{module}"), name, ())
        for module, name in (
            ("tokenization_utils_base", "PreTrainedTokenizerBase"),
            ("modeling_utils", "PreTrainedModel"),
        )
    )
    if not (tokenizer or model):
        return [], []
    gc.collect()  # a tokenizer that the program has dropped is no evidence
    found = [each for each in gc.get_objects() if issubclass(type(each), (tokenizer, model))]
    return (
        [each for each in found if isinstance(each, tokenizer)],
        [each for each in found if isinstance(each, model)],
    )
