"""Gathers the fields that explain one bad index of a program. A fault pays for this, once."""

import re
from typing import Any

import torch

from tokensan.probes.attaching.own_errors import dispensable
from tokensan.probes.guard.sites import Index
from tokensan.probes.pytorch.context import reading, samples, stack, vocabularies
from tokensan.probes.pytorch.context.consumers import Use

_OF_TOKENS = re.compile(r"tok(?!en_type)|word|wte|vocab|shared|^emb(ed(ding)?s?)?(_in|bag)?$", re.I)


def evidence(use: Use, flat: int, frames: stack.Stack, table: str | None = None) -> dict[str, Any]:
    """Return a record's own fields for `use.ids.reshape(-1)[flat]`. `table` names an embedding."""
    fields: dict[str, Any] = {"index": use.index, "argument": use.argument}
    fields["caller"] = stack.caller(frames)
    with dispensable("the evidence of a fault"), torch._C.DisableTorchFunction():
        model, _ = stack.outermost_call(frames)
        index = fields["index"] = _kind(use, model, table)
        source = stack.source_of(frames, use.ids, flat, use.index, use.ignored)
        ids, at = use.ids, stack.unravel(flat, use.ids)
        if source is not None:
            fields["argument"] = fields["supplied_as"] = source.name
            ids, at = (ids, at) if source.tensor is None else (source.tensor, source.at)
        elif index is not Index.TOKEN and (computed := stack.computed_from(frames))[0]:
            fields["argument"], fields["computed_by"] = computed
        fields.update(zip(("row", "column"), at, strict=False), at=at)
        fields |= _about_the_consumer(use, model, frames)
        value = int(ids[at])
        if index is Index.TOKEN or use.bound == vocabularies.vocab_size_of(model):
            fields |= vocabularies.about_token(value, use.bound)
        place = sum(each * ids.shape[axis + 1 :].numel() for axis, each in enumerate(at))
        if index is not Index.POSITION or source is not None:
            fields |= (sample := samples.about_sample(ids, place, use.ignored))
            if not sample and stack.is_called_by_unknown_library(frames):
                fields.pop("supplied_as", None)
    return fields


def _kind(use: Use, model: object, table: str | None) -> Index:
    if table is not None:
        last = table.rstrip(".0123456789").rpartition(".")[2]
        is_other = "token_type" in last or (
            use.index is Index.TOKEN and not _OF_TOKENS.search(last)
        )
        is_vocabulary = use.bound == vocabularies.vocab_size_of(model) and "token_type" not in last
        return Index.OTHER if is_other and not is_vocabulary else use.index
    is_vocabulary = use.bound == vocabularies.vocab_size_of(model)
    return Index.TOKEN if use.index is Index.OTHER and is_vocabulary else use.index


def _about_the_consumer(use: Use, model: object, frames: stack.Stack) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if use.index is Index.LABEL:
        fields["ignore_index"] = use.ignored
        labels = reading.contents(reading.attribute(stack.config_of(model), "id2label"))
        if labels is not None and len(labels) == use.bound:
            fields["num_labels"] = use.bound
    for frame, _ in stack.outside_pytorch(frames)[:1]:
        owner = frame.f_locals.get("self")
        if any(kind.__name__ == "LogitsProcessor" for kind in type(owner).__mro__):
            fields.update(logits_processor=type(owner).__name__, index=Index.TOKEN)
            fields["logits_width"] = vocabularies.vocab_size_of(model) or use.bound
    return fields
