"""Tells when a program's fault is a sequence that is longer than its model's positions."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokensan.probes.pytorch.context import reading, samples, stack

_POSITIONAL = re.compile(r"(^|_)(wpe|position(s|al)?|pos_emb[a-z]*)(_|\d|$)")
# How PyTorch refuses to add or expand tensors of two lengths.
_TWO_SIZES = re.compile(r"size of (?:the )?tensor (?:a )?\((\d+)\) must match [a-z ]+\((\d+)\)")


class Overflow(NamedTuple):
    length: int
    limit: int
    row: int | None = None  # of the batch, if the positions show it


def is_positional(name: str) -> bool:
    """Return whether the name of an attribute or a class is that of a position table."""
    return bool(_POSITIONAL.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def overflow_of_positions(positions: Tensor, rows: int, frames: stack.Stack) -> Overflow | None:
    """Return the overflow behind indices that do not fit `rows`, if they count tokens."""
    table = next((each for each in _tables(frames) if _rows(each) == rows), None)
    if table is None or not positions.dim() or int(positions.min()) < 0:
        return None
    offset, by_row = _offset(table), positions.reshape(-1, positions.shape[-1]).cpu()
    ends = by_row.amax(1)
    row = int(ends.argmax())
    last = int(by_row[row].argmax())
    # A sequence counts up to its end. Any other large number is a bad position, and no length.
    counts_up = last > 0 and by_row[row, last - 1] == ends[row] - 1
    if not (counts_up or (by_row.shape[1] == 1 and ends[row] == rows)):
        return None
    length = int(ends[row]) + 1 - offset
    has_a_cache = by_row.shape[1] == 1 or any(f.f_code.co_name == "generate" for f, _ in frames)
    if not (has_a_cache or _input_of(length, frames)):
        return None  # no input is that long, so its positions do not start at 0
    return Overflow(length, rows - offset, row if (ends != ends[row]).any() else None)


def overflow_of_shapes(message: str, frames: stack.Stack) -> Overflow | None:
    """Return the overflow behind a shape error. BERT slices its positions, and gets too few."""
    if (sizes := _TWO_SIZES.search(message)) is None:
        return None
    limit, length = sorted(map(int, sizes.groups()))
    is_a_limit = any(_rows(each) - _offset(each) == limit for each in _tables(frames))
    return Overflow(length, limit) if is_a_limit and _input_of(length, frames) else None


def about_overflow(overflow: Overflow, frames: stack.Stack) -> dict[str, Any]:
    """Return the fields that say how long the sequence is, and which one it is."""
    fields: dict[str, Any] = {"length": overflow.length, "limit": overflow.limit}
    if (found := _input_of(overflow.length, frames)) is None:
        return fields  # it has grown past the limit while generating
    name, ids = found
    row = _longest_row(ids, frames) if overflow.row is None else overflow.row
    if row is None or row >= len(ids):
        sample = samples.about_batch(ids)
        return fields | {"argument": name, "column": overflow.limit, **sample}
    place = {"argument": name, "row": row, "column": overflow.limit, "at": (row, overflow.limit)}
    return fields | place | samples.about_sample(ids, row * ids.shape[1] + overflow.limit, None)


def _tables(frames: stack.Stack) -> list[nn.Module]:
    """Return the position tables that are running, or that the innermost modules hold."""
    running = [module for frame, _ in frames if (module := stack.receiver(frame)) is not None]
    inner = [*{id(each): each for each in running}.values()][:2]
    return [
        child
        for module in inner
        for name, child in reading.attribute(module, "_modules").items()
        if reading.is_a(child, nn.Embedding) and is_positional(name)
    ]


def _rows(table: nn.Module) -> int:
    return reading.number(reading.attribute(table, "num_embeddings")) or 0


def _offset(table: nn.Module) -> int:
    """Return the row of position 0: BART and OPT have an offset, and RoBERTa a padding row."""
    if (offset := reading.number(reading.attribute(table, "offset"))) is not None:
        return offset
    padding = reading.number(reading.attribute(table, "padding_idx"))
    return 0 if padding is None else padding + 1


def _input_of(length: int, frames: stack.Stack) -> tuple[str, Tensor] | None:
    """Return the model's first argument with rows of at least `length` ids, the narrowest first."""
    found = [
        (name, each)
        for name, each in stack.outermost_call(frames)[1]
        if stack.is_readable_ids(each) and each.dim() == 2 and each.shape[1] >= length
    ]
    tokens = [each for each in found if not re.search("mask|position|type", each[0])]
    return min(tokens, key=lambda each: (each[1].shape[1], each[0] == "labels"), default=None)


def _longest_row(ids: Tensor, frames: stack.Stack) -> int | None:
    """Return the row to which the others were padded, if the mask or the pad id shows one."""
    model, arguments = stack.outermost_call(frames)
    masks = [each for name, each in arguments if "mask" in name and type(each) is Tensor]
    mask = next((each for each in masks if each.shape == ids.shape), None)
    pad = reading.number(reading.attribute(stack.config_of(model), "pad_token_id"))
    if mask is None:
        mask = torch.ones_like(ids) if pad is None else ids != pad
    lengths = mask.count_nonzero(1)
    return int(lengths.argmax()) if len(ids) == 1 or lengths.min() < lengths.max() else None
