"""Gathers the fields that explain one bad index of a program. A fault pays for this, once."""

import re
from typing import Any

import torch

from tokensan.probes.attaching.own_errors import dispensable
from tokensan.probes.guard.sites import Index
from tokensan.probes.pytorch.context import lengths, reading, samples, stack, vocabularies
from tokensan.probes.pytorch.context.consumers import Use

_OF_TOKENS = re.compile(r"tok(?!en_type)|word|wte|vocab|shared|^emb(ed(ding)?s?)?(_in|bag)?$", re.I)
_TOKEN_ARGUMENT = re.compile(r"input_ids|^tok(en)?s$|^tok(en)?_ids$")


def evidence(use: Use, flat: int, frames: stack.Stack, table: str | None = None) -> dict[str, Any]:
    """Return a record's own fields for `use.ids.reshape(-1)[flat]`. `table` names an embedding."""
    fields: dict[str, Any] = {"index": use.index, "argument": use.argument}
    fields["caller"] = stack.caller(frames)
    with dispensable("the evidence of a fault"), torch._C.DisableTorchFunction():
        model, _ = stack.outermost_call(frames)
        index = fields["index"] = _kind(use, model, table)
        if use.index in (Index.POSITION, Index.OTHER) and (
            overflow := lengths.overflow_of_positions(use.ids, use.bound, frames)
        ):
            return fields | {"argument": None} | lengths.about_overflow(overflow, frames)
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
        fields |= _about_the_vocabulary(use, value, fields, model, frames)
        if index is Index.LABEL:
            fields |= _about_the_labels(ids, use)
        fields |= _about_the_packing(ids, at, frames)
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


def _about_the_vocabulary(
    use: Use, value: int, known: dict[str, Any], model: object, frames: stack.Stack
) -> dict[str, Any]:
    """Return what the tokenizers know of an index that is a token id, or may be one."""
    running = [model, *(stack.receiver(frame) for frame, _ in frames)]
    is_a_vocabulary = any(use.bound == vocabularies.vocab_size_of(each) for each in running)
    if is_a_vocabulary or use.function == "decode":
        return vocabularies.about_token(value, use.bound, frames, of_a_model=True)
    is_named = use.index is not Index.LABEL and _TOKEN_ARGUMENT.search(known["argument"])
    is_a_token = known["index"] is Index.TOKEN or is_named
    if not is_a_token and use.index is not Index.TOKEN:  # which any embedding's index may be
        return {}
    of_a_model = stack.config_of(model) is not None and known["index"] is Index.TOKEN
    found = vocabularies.about_token(value, use.bound, frames, of_a_model=of_a_model)
    if is_a_token or "added_token" in found or "generated_by" in found:
        return {**found, "index": Index.TOKEN, "own_table": not of_a_model}
    # It may count something else, so a tokenizer that lacks it says nothing.
    return {**found, "own_table": True} if value < found.get("tokenizer_size", 0) else {}


def _about_the_labels(labels: torch.Tensor, use: Use) -> dict[str, Any]:
    labels = labels.reshape(-1) if use.ignored is None else labels[labels != use.ignored]
    bad = labels[(labels < 0) | (labels >= use.bound)]
    return {
        "label_count": len(labels),
        "bad_labels": len(bad),
        "bad_labels_equal": len(bad.unique()) == 1,
        "has_label_0": bool((labels == 0).any()),
    }


def _about_the_packing(
    ids: torch.Tensor, at: tuple[int, ...], frames: stack.Stack
) -> dict[str, Any]:
    positions = dict(stack.outermost_call(frames)[1]).get("position_ids")
    if positions is None or not stack.is_readable_ids(positions) or positions.shape != ids.shape:
        return {}
    packed = samples.place_in_pack(positions[at[0]], at[1]) if len(at) == 2 else None
    return {} if packed is None else {"packed": [*packed]}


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
