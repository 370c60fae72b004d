"""Finds what the process's tokenizers and models know of an id."""

import gc
import sys
import weakref
from collections import deque
from typing import Any, NamedTuple

from torch import Tensor, nn

from tokensan.probes.pytorch.context.reading import attribute, contents, is_a, package_of
from tokensan.probes.pytorch.context.stack import Stack, config_of, is_library
from tokensan.tracer.write.flood import Allowance

_MAX_LISTED = 4
_generated: deque[tuple[weakref.ref[nn.Module], Tensor]] = deque(maxlen=4)
# A search of the heap takes a fraction of a second, which a flood of faults must not multiply.
_searches = Allowance(burst=32, per_second=0.2)


class _Tokenizer(NamedTuple):
    size: int
    base_size: int  # without the added tokens
    added: dict[int, Any]


def remember_generated(model: nn.Module, ids: Tensor) -> None:
    """Note the ids that `model` has just generated, in case they reach another model's table."""
    _generated.append((weakref.ref(model), ids))


def vocab_size_of(model: object) -> int | None:
    """Return the size of the vocabulary in a transformers model's configuration."""
    config = config_of(model)
    inner = (attribute(config, name) for name in ("decoder", "generator", "text_config"))
    config = next((each for each in inner if each is not None), config)
    aliases = contents(attribute(config, "attribute_map"))
    name = aliases.get("vocab_size", "vocab_size") if isinstance(aliases, dict) else "vocab_size"
    sizes = (attribute(config, each) for each in ("decoder_vocab_size", name))
    return next((size for size in sizes if type(size) is int), None)


def about_token(value: int, rows: int, frames: Stack, *, of_a_model: bool) -> dict[str, Any]:
    """Return the evidence on where a token id at or past `rows` may have come from.

    `of_a_model` says that the rows are a transformers model's, and no table of the program's own.
    """
    for reference, ids in reversed(_generated):
        size = vocab_size_of(model := reference()) or 0
        if rows <= value < size and bool((ids == value).any()):
            return {"generated_by": type(model).__name__, "vocab_size": size}
    if value < rows or not _searches.take():
        return {}
    alive, models = _loaded()
    alive += _bare_tokenizers(frames)
    tokenizers = [*filter(None, map(read_tokenizer, alive))]
    sizes = {each.size for each in tokenizers}
    for tokenizer in tokenizers:
        if value in tokenizer.added and tokenizer.base_size <= rows:
            return {"added_token": str(tokenizer.added[value]), "tokenizer_size": tokenizer.size}
    if not of_a_model and (holding := [size for size in sizes if value < size]):
        return {"tokenizer_size": min(holding)}
    larger = {f"a tokenizer of {size} ids" for size in sizes if value < size}
    larger |= {
        f"{type(model).__name__} with {size} ids"
        for model in models
        if value < (size := vocab_size_of(model) or 0) and _has_a_head(model)
    }
    if larger:
        return {"other_vocabularies": sorted(larger)[:_MAX_LISTED]}
    return {"tokenizer_size": max(sizes)} if sizes and len(tokenizers) == len(alive) else {}


def is_tokenizer(value: object) -> bool:
    return is_a(value, _class_of("tokenization_utils_base", "PreTrainedTokenizerBase"))


def read_tokenizer(tokenizer: Any) -> _Tokenizer | None:
    """Return the ids of a tokenizer, or None if only the program's code knows them."""
    core = tokenizer if _is_bare(tokenizer) else attribute(tokenizer, "_tokenizer")
    if package_of(type(core)) == "tokenizers":
        sizes = (core.get_vocab_size(with_added_tokens=each) for each in (True, False))
        return _Tokenizer(*sizes, core.get_added_tokens_decoder())  # type: ignore[call-arg]
    if package_of(type(tokenizer)) == "transformers":
        return _Tokenizer(len(tokenizer), tokenizer.vocab_size, tokenizer.added_tokens_decoder)
    return None


def _is_bare(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("tokenizers"), "Tokenizer", None)


def _bare_tokenizers(frames: Stack) -> list[Any]:
    """Return the `tokenizers.Tokenizer`s among the program's variables. The heap lists none."""
    own = [frame for frame, _ in frames if not is_library(frame)]
    variables = (each for frame in own for each in (frame.f_locals, frame.f_globals))
    return [value for each in variables for value in tuple(each.values()) if _is_bare(value)]


def _has_a_head(model: object) -> bool:
    return attribute(model, attribute(model, "base_model_prefix") or "") is not None


def _class_of(module: str, name: str) -> Any:
    """Return a class of transformers without importing it. Until then, nothing is one."""
    return getattr(sys.modules.get(f"transformers.{module}"), name, ())


def _loaded() -> tuple[list[Any], list[Any]]:
    """Return the tokenizers and transformers models that are alive."""
    tokenizer = _class_of("tokenization_utils_base", "PreTrainedTokenizerBase")
    model = _class_of("modeling_utils", "PreTrainedModel")
    if not (tokenizer or model):
        return [], []
    if gc.isenabled():
        gc.collect()  # a tokenizer that the program has dropped is no evidence
    found = [each for each in gc.get_objects() if issubclass(type(each), (tokenizer, model))]
    return [*filter(is_tokenizer, found)], [each for each in found if is_a(each, model)]
