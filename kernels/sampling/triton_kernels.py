"""The steps of speculative sampling in Triton. `torch_kernels` is their twin and says what each
computes. Tensors are contiguous, and ids and offsets are 64 bits wide."""

# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensan.kernels.sampling.torch_kernels import owners
from tokensan.kernels.triton_interpreter import allow_scalar_loop_bounds

allow_scalar_loop_bounds()

_ROTATION_BLOCK = 256


@triton.jit
def _span(ends: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    start = tl.load(ends + row - 1, mask=row > 0, other=0)
    return start, tl.load(ends + row)


@triton.jit
def _recover(
    out: tl.tensor, probs: tl.tensor, noise: tl.tensor, drafts: tl.tensor, rows: tl.tensor,
    vocab_size: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + index)
    draft = tl.load(drafts + index)
    best_score = tl.full((), float("-inf"), tl.float32)
    best = tl.zeros((), tl.int64)
    for first in range(0, vocab_size, TILE):
        lanes = first + tl.arange(0, TILE)
        inside = lanes < vocab_size
        prob = tl.load(probs + index * vocab_size + lanes, mask=inside, other=0.0)
        score = prob / tl.load(noise + row * vocab_size + lanes, mask=inside, other=1.0)
        # Lanes past the vocabulary must lose even to a row that has no probability to offer.
        score = tl.where(inside & (lanes != draft) & (score == score), score, float("-inf"))
        top, lane = tl.max(score, axis=0, return_indices=True)
        best = tl.where(top > best_score, (first + lane).to(tl.int64), best)
        best_score = tl.maximum(top, best_score)
    tl.store(out + index, best)


def sample_recovered_tokens(
    probs: Tensor, noise: Tensor, drafts: Tensor, draft_ends: Tensor, tile: int
) -> Tensor:
    out = torch.empty_like(drafts)
    rows = owners(draft_ends, len(drafts))
    _recover[(len(drafts),)](out, probs, noise, drafts, rows, probs.shape[1], TILE=tile)
    return out


@triton.jit
def _verify(
    out: tl.tensor, drafts: tl.tensor, draft_ends: tl.tensor, chances: tl.tensor,
    uniform: tl.tensor, recovered: tl.tensor, bonus: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    start, end = _span(draft_ends, row)
    columns = tl.arange(0, BLOCK)
    index = start + columns
    is_draft = index < end
    draft = tl.load(drafts + index, mask=is_draft, other=-1)
    chance = tl.load(chances + index, mask=is_draft, other=0.0)
    accepted = (tl.load(uniform + index, mask=is_draft, other=1.0) < chance) & (draft >= 0)
    last = tl.min(tl.where(accepted, BLOCK, columns), axis=0)
    replacement = tl.load(recovered + index, mask=is_draft, other=0)
    final = tl.where(is_draft, replacement, tl.load(bonus + row))
    ids = tl.where(columns < last, draft, tl.where(columns == last, final, -1))
    tl.store(out + row * width + columns, ids, mask=columns < width)


def rejection_sample(
    drafts: Tensor,
    draft_ends: Tensor,
    chances: Tensor,
    uniform: Tensor,
    recovered: Tensor,
    bonus: Tensor,
    width: int,
) -> Tensor:
    out = bonus.new_empty(len(bonus), width)
    block = triton.next_power_of_2(width)
    _verify[(len(bonus),)](
        out, drafts, draft_ends, chances, uniform, recovered, bonus, width, BLOCK=block
    )
    return out


@triton.jit
def _next_token(
    next_ids: tl.tensor, counts: tl.tensor, sampled: tl.tensor, discarded: tl.tensor,
    backup: tl.tensor, vocab_size: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    ids = tl.load(sampled + row * width + columns, mask=columns < width, other=-1)
    count = tl.min(tl.where((ids >= 0) & (ids < vocab_size), BLOCK, columns), axis=0)
    count = tl.where(tl.load(discarded + row) != 0, 0, count)
    last = tl.sum(tl.where(columns == count - 1, ids, 0), axis=0)
    tl.store(next_ids + row, tl.where(count > 0, last, tl.load(backup + row)))
    tl.store(counts + row, count.to(tl.int64))


def prepare_next_token_ids_padded(
    sampled: Tensor, discarded: Tensor, backup: Tensor, vocab_size: int
) -> tuple[Tensor, Tensor]:
    next_ids, counts = torch.empty_like(backup), torch.empty_like(backup)
    rows, width = sampled.shape
    block = triton.next_power_of_2(width)
    _next_token[(rows,)](
        next_ids, counts, sampled, discarded, backup, vocab_size, width, BLOCK=block
    )
    return next_ids, counts


@triton.jit
def _rotate(
    out: tl.tensor, lasts: tl.tensor, ids: tl.tensor, ends: tl.tensor, next_ids: tl.tensor,
    rejected: tl.tensor, EXTRA: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    start, end = _span(ends, row)
    new_start = start + EXTRA * row
    length = end - start + EXTRA
    last = length - 1 - tl.load(rejected + row)
    next_id = tl.load(next_ids + row)
    for first in range(0, length, BLOCK):
        slots = first + tl.arange(0, BLOCK)
        kept = tl.load(ids + start + slots + 1 - EXTRA, mask=slots < last, other=0)
        rotated = tl.where(slots == last, next_id, kept)
        tl.store(out + new_start + slots, rotated, mask=slots < length)
    tl.store(lasts + row, new_start + last)


def rotate_inputs(
    ids: Tensor, ends: Tensor, next_ids: Tensor, rejected: Tensor, extra: int
) -> tuple[Tensor, Tensor]:
    out, lasts = ids.new_empty(len(ids) + extra * len(ends)), torch.empty_like(ends)
    _rotate[(len(ends),)](
        out, lasts, ids, ends, next_ids, rejected, EXTRA=extra, BLOCK=_ROTATION_BLOCK
    )
    return out, lasts
