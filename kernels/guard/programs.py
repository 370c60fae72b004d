"""The guard's Triton kernels. `interface` states their rules; `triton_kernels` launches them.

One program serves one batch row and owns that row's slot, so there are no atomics, which not every
host bus offers. What changes between steps (repair, buffer, layout) is read from `control` in
device memory, because a CUDA graph freezes scalar arguments.

A kernel has few variants, so that start-up can compile them all. No batch size or alignment makes a
new one, nor does an optional argument: each comes as an int32 pointer and a `_step` between its
entries, which is negative if it was left out.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from tokensan.kernels.guard import board
from tokensan.kernels.guard.interface import Pass
from tokensan.kernels.triton_interpreter import allow_scalar_loop_bounds

allow_scalar_loop_bounds()

# The four int16 fields of `control`, in the order that `control_word` packs them.
_MODE = tl.constexpr(0)  # the repair, plus `_WATCHED`
_BUFFER = tl.constexpr(1)
_LAYOUT_ROWS = tl.constexpr(2)
_LAYOUT_ROLE = tl.constexpr(3)
_WATCHED = tl.constexpr(256)

_DRAFTER = tl.constexpr(int(Pass.DRAFTER))
_DRAFTER_DECODE = tl.constexpr(int(Pass.DRAFTER_DECODE))
_NONE = tl.constexpr(int(board.Repair.NONE))
_CLAMP = tl.constexpr(int(board.Repair.CLAMP))
_REPLACE = tl.constexpr(int(board.Repair.REPLACE))
_UNSEEN = tl.constexpr(int(board.Health.UNSEEN))
_HEALTHY = tl.constexpr(int(board.Health.HEALTHY))
_INFINITE = tl.constexpr(int(board.Health.INFINITE))
_MODEL_NAN = tl.constexpr(int(board.Health.MODEL_NAN))
_FROM_THE_MODEL = tl.constexpr(board.FROM_THE_MODEL)
_STALE = tl.constexpr(board.STALE)
_SITES = tl.constexpr(board.SITES)
_SLOT = tl.constexpr(board.SLOT)
_HEADER = tl.constexpr(board.HEADER)
_WINDOW = tl.constexpr(board.WINDOW)

# A logits row is scanned in this many parts, so that a batch of one still fills a GPU's bus.
PARTS = 32
_PARTS = tl.constexpr(PARTS)


def control_word(repair: int, watched: bool, buffer: int, rows: int = 0, role: int = 0) -> int:
    return repair | watched << 8 | buffer << 16 | rows << 32 | role << 48


def _inline(function: Callable[..., Any]) -> Any:
    return triton.jit(function)


def _unspecialised(function: Callable[..., Any]) -> Any:
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names)


@_inline
def _at(values: tl.tensor, step: tl.tensor, row: tl.tensor, default: tl.constexpr) -> tl.tensor:
    return tl.load(values + row * step, mask=(step >= 0) & (row >= 0), other=default).to(tl.int64)


@_inline
def _span(ends: tl.tensor, step: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return _at(ends, step, row - 1, 0), _at(ends, step, row, 0)


@_inline
def _repair(control: tl.tensor) -> tl.tensor:
    return tl.load(control + _MODE).to(tl.int32) % _WATCHED


@_inline
def _claim_slot(
    control: tl.tensor, slots: tl.tensor, dirty: tl.tensor, board_rows: tl.tensor, site: tl.tensor,
    row: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return the slot, its site's flag, and whether it is free: its first finding is kept."""
    place = tl.load(control + _BUFFER).to(tl.int64) * _SITES + site
    slot = slots + (place * board_rows + row) * _SLOT
    free = tl.load(slot, volatile=True) == 0
    tl.debug_barrier()  # every warp has looked before one of them writes
    return slot, dirty + place, free


@_inline
def _record(
    slot: tl.tensor, free: tl.tensor, ids: tl.tensor, stride: tl.tensor, column: tl.tensor,
    bound: tl.tensor, health: tl.tensor, start: tl.tensor, length: tl.tensor, drafts: tl.tensor,
    sequence_length: tl.tensor, owned_rows: tl.tensor,
) -> None:  # fmt: skip
    """Fill in what must be read before the repair. Offsets follow `board.Finding`."""
    if free:
        lanes = tl.arange(0, _WINDOW)
        columns = column - column % _WINDOW + lanes
        window = tl.load(ids + columns * stride, mask=columns < length, other=0)
        tl.store(slot + _HEADER + lanes, window.to(tl.int64))
        tl.store(slot + 1, column)
        tl.store(slot + 2, tl.load(ids + column * stride).to(tl.int64))
        tl.store(slot + 3, bound)
        tl.store(slot + 4, health)
        tl.store(slot + 5, start)
        tl.store(slot + 6, length)
        tl.store(slot + 7, drafts)
        tl.store(slot + 8, sequence_length)
        tl.store(slot + 9, owned_rows)
    tl.debug_barrier()


@_inline
def _seal(
    slot: tl.tensor, flag: tl.tensor, free: tl.tensor, bad_ids: tl.tensor, low: tl.tensor,
    high: tl.tensor,
) -> None:  # fmt: skip
    """Hand the slot to the host, in the order that `board` asks for."""
    if free:
        tl.store(slot + 10, low)
        tl.store(slot + 11, high)
        tl.store(slot, bad_ids)
        tl.store(flag, 1)


@_inline
def _load_block(
    ids: tl.tensor, stride: tl.tensor, columns: tl.tensor, length: tl.tensor, exempt: tl.tensor,
    drafts: tl.tensor, bound: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    inside = columns < length
    values = tl.load(ids + columns * stride, mask=inside, other=0).to(tl.int64)
    floor = tl.where(columns >= length - drafts, -1, 0)
    return values, inside & (columns >= exempt) & ((values < floor) | (values >= bound))


@_inline
def _check_segment(
    ids: tl.tensor, stride: tl.tensor, copy: tl.tensor, start: tl.tensor, length: tl.tensor,
    exempt: tl.tensor, live: tl.tensor, drafts: tl.tensor, no_draft: tl.tensor, bound: tl.tensor,
    repair: tl.tensor, sequence_length: tl.tensor, owned_rows: tl.tensor, control: tl.tensor,
    slots: tl.tensor, dirty: tl.tensor, board_rows: tl.tensor, site: tl.tensor, row: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Check one row's ids, and repair them in `copy` if there is one, else in place."""
    lanes = tl.arange(0, BLOCK).to(tl.int64)
    first = length
    for offset in range(0, length, BLOCK):
        columns = offset + lanes
        values, bad = _load_block(ids, stride, columns, length, exempt, drafts, bound)
        first = tl.minimum(first, tl.min(tl.where(bad, columns, length)))
        if copy is not None:
            tl.store(copy + columns, values, mask=columns < length)

    if first < length:
        slot, flag, free = _claim_slot(control, slots, dirty, board_rows, site, row)
        value = tl.load(ids + first * stride).to(tl.int64)
        _record(
            slot, free, ids, stride, first, bound, _UNSEEN,
            start, length, drafts, sequence_length, tl.where(first < live, owned_rows, _STALE),
        )  # fmt: skip
        bad_ids = tl.full((), 0, tl.int64)
        low = value
        high = value
        for offset in range(0, length, BLOCK):
            columns = offset + lanes
            values, bad = _load_block(ids, stride, columns, length, exempt, drafts, bound)
            bad_ids += tl.sum(bad.to(tl.int64))
            low = tl.minimum(low, tl.min(tl.where(columns < length, values, value)))
            high = tl.maximum(high, tl.max(tl.where(columns < length, values, value)))
            clamped = tl.minimum(tl.maximum(values, 0), bound - 1)
            replaced = tl.where(columns >= length - drafts, no_draft, 0)
            safe = tl.where(repair == _CLAMP, clamped, replaced)
            if repair != 0:
                if copy is not None:
                    tl.store(copy + columns, safe, mask=bad)
                else:
                    tl.store(ids + columns * stride, safe, mask=bad)
        _seal(slot, flag, free, bad_ids, low, high)


@_unspecialised
def check_ids(
    ids: tl.tensor, row_stride: tl.int64, stride: tl.int64, width: tl.int64, bound: tl.int64,
    ends: tl.tensor, ends_step: tl.int64, exempt: tl.tensor, exempt_step: tl.int64,
    logit_ends: tl.tensor, logit_ends_step: tl.int64, lengths: tl.tensor, lengths_step: tl.int64,
    last_live: tl.tensor, last_live_step: tl.int64, all_drafts: tl.int32, no_draft: tl.int32,
    may_repair: tl.int32, layout_role: tl.int32, control: tl.tensor, layout: tl.tensor,
    slots: tl.tensor, dirty: tl.tensor, board_rows: tl.int64, site: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Flat ids have `ends` and a `row_stride` of 0. Otherwise each row is `width` long."""
    row = tl.program_id(0).to(tl.int64)
    start, end = _span(ends, ends_step, row)
    length = tl.where(ends_step >= 0, tl.minimum(end, width) - start, width)
    if layout_role >= 0:
        tl.store(layout + row, tl.where(ends_step >= 0, end, (row + 1) * width))
        tl.store(control + _LAYOUT_ROWS, tl.num_programs(0), mask=row == 0)
        tl.store(control + _LAYOUT_ROLE, layout_role, mask=row == 0)
    first_logit, logits_end = _span(logit_ends, logit_ends_step, row)
    drafts = tl.where(all_drafts != 0, length, -1)
    drafts = tl.where(logit_ends_step >= 0, logits_end - first_logit - 1, drafts)
    live = tl.where(last_live_step >= 0, _at(last_live, last_live_step, row, 0) + 1 - start, length)
    _check_segment(
        ids + row * row_stride + start * stride, stride, None, start, length,
        _at(exempt, exempt_step, row, 0), live, drafts, no_draft, bound,
        _repair(control) * may_repair, _at(lengths, lengths_step, row, -1), tl.num_programs(0),
        control, slots, dirty, board_rows, site, row, BLOCK,
    )  # fmt: skip


@_unspecialised
def check_lookup(
    ids: tl.tensor, stride: tl.int64, count: tl.int64, copy: tl.tensor, bound: tl.int64,
    owned: tl.int32, looked_up: tl.tensor, control: tl.tensor, layout: tl.tensor, slots: tl.tensor,
    dirty: tl.tensor, board_rows: tl.int64, site: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    rows = tl.load(control + _LAYOUT_ROWS).to(tl.int64) * owned
    role = tl.load(control + _LAYOUT_ROLE).to(tl.int64) * owned
    is_drafter = role >= _DRAFTER
    place = site + is_drafter.to(tl.int64)
    tl.store(looked_up + place, 1, mask=(row == 0) & (tl.load(control + _MODE) >= _WATCHED))

    total = tl.load(layout + rows - 1, mask=rows > 0, other=0)
    fits = (role != _DRAFTER_DECODE) & (count >= total) & (count >= rows)
    rows = tl.where(fits | (is_drafter & (count >= rows)), rows, 0)
    total = tl.where(fits, total, rows)

    # Programs past the requests' rows share what is left over.
    spare_rows = tl.maximum(tl.num_programs(0) - rows, 1)
    width = tl.maximum((count - total + spare_rows - 1) // spare_rows, BLOCK)
    start = tl.where(row < rows, row, total + (row - rows) * width)
    end = tl.where(row < rows, row + 1, tl.minimum(start + width, count))
    if fits & (row < rows):
        start, end = _span(layout, tl.full((), 1, tl.int64), row)
    _check_segment(
        ids + start * stride, stride, copy + start, start, tl.maximum(end - start, 0), 0, count,
        -1, 0, bound, _repair(control), -1, rows, control, slots, dirty, board_rows, place, row,
        BLOCK,
    )  # fmt: skip


def _scan_logits(
    logits: tl.tensor, row_stride: tl.tensor, stride: tl.tensor, width: tl.tensor,
    health: tl.tensor, first_row: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    states = tl.zeros((BLOCK,), tl.int32)
    for offset in range(part * BLOCK, width, _PARTS * BLOCK):
        columns = offset + tl.arange(0, BLOCK)
        pointers = logits + row * row_stride + columns.to(tl.int64) * stride
        values = tl.load(pointers, mask=columns < width, other=float("-inf")).to(tl.float32)
        # Adds up to `board.Health`.
        state = (values > float("-inf")).to(tl.int32) + (values == float("inf")).to(tl.int32)
        states = tl.maximum(states, tl.where(values != values, 3, state))
    tl.store(health + (first_row + row) * _PARTS + part, tl.max(states))


scan_logits = _unspecialised(_scan_logits)
# Specialised, so that its loads are vectorised. Only for logits that `is_aligned` accepts, which
# all make the same variant.
scan_aligned_logits = triton.jit(_scan_logits, do_not_specialize=["health", "first_row"])


def is_aligned(address: int, row_stride: int, stride: int, width: int) -> bool:
    return stride == 1 and not (address | row_stride | width) % 16


@_unspecialised
def repair_logits(
    logits: tl.tensor, row_stride: tl.int64, stride: tl.int64, width: tl.int64, health: tl.tensor,
    first_row: tl.int64, control: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    state = tl.max(tl.load(health + (first_row + row) * _PARTS + tl.arange(0, _PARTS)))
    if (state != _HEALTHY) & (_repair(control) != _NONE):
        for offset in range(0, width, BLOCK):
            columns = offset + tl.arange(0, BLOCK).to(tl.int64)
            tl.store(logits + row * row_stride + columns * stride, 0, mask=columns < width)


@_unspecialised
def check_hidden_states(
    states: tl.tensor, row_stride: tl.int64, stride: tl.int64, count: tl.int64, width: tl.int64,
    ends: tl.tensor, ends_step: tl.int64, control: tl.tensor, slots: tl.tensor, dirty: tl.tensor,
    board_rows: tl.int64, site: tl.int64, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Several programs share a long prompt. They may race for its slot, as all write the same."""
    row = tl.program_id(0).to(tl.int64)
    start, end = _span(ends, ends_step, row)
    end = tl.minimum(end, count)
    broken = tl.zeros((TOKENS, BLOCK), tl.int32)
    for first in range(start + tl.program_id(1) * TOKENS, end, tl.num_programs(1) * TOKENS):
        tokens = first + tl.arange(0, TOKENS).to(tl.int64)[:, None]
        for offset in range(0, width, BLOCK):
            columns = offset + tl.arange(0, BLOCK).to(tl.int64)[None, :]
            pointers = states + tokens * row_stride + columns * stride
            values = tl.load(pointers, (tokens < end) & (columns < width), 0).to(tl.float32)
            broken |= ((values != values) | (tl.abs(values) == float("inf"))).to(tl.int32)
    if tl.max(broken) > 0:
        slot, flag, free = _claim_slot(control, slots, dirty, board_rows, site, row)
        zero = tl.full((), 0, tl.int64)
        if free:  # as `Finding.of_row`
            tl.store(slot + 1, zero)
            tl.store(slot + 2, zero)
            tl.store(slot + 3, 1)
            tl.store(slot + 4, _MODEL_NAN)
            tl.store(slot + 5, zero)
            tl.store(slot + 6, zero)
            tl.store(slot + 7, -1)
            tl.store(slot + 8, -1)
            tl.store(slot + 9, tl.num_programs(0))
        _seal(slot, flag, free, zero + 1, zero, zero)


@_unspecialised
def check_sampled(
    ids: tl.tensor, row_stride: tl.int64, stride: tl.int64, width: tl.int64, bound: tl.int64,
    counts: tl.tensor, counts_step: tl.int64, rejected: tl.tensor, rejected_step: tl.int64,
    discarded: tl.tensor, discarded_step: tl.int64, logit_ends: tl.tensor,
    logit_ends_step: tl.int64, lengths: tl.tensor, lengths_step: tl.int64, places: tl.tensor,
    places_step: tl.int64, source: tl.tensor,
    verified_health: tl.tensor, verified_rows: tl.int64, last_health: tl.tensor,
    last_rows: tl.int64, model_health: tl.tensor, model_rows: tl.int64, control: tl.tensor,
    slots: tl.tensor, dirty: tl.tensor, board_rows: tl.int64, site: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK).to(tl.int64)
    ids += row * row_stride
    values = tl.load(ids + columns * stride, mask=columns < width, other=-1).to(tl.int64)
    counted = counts_step >= 0
    length = tl.min(tl.where((values == -1) & (columns > 0), columns, width))
    length = tl.where(counted, tl.minimum(_at(counts, counts_step, row, 0), width), length)
    live = columns < tl.where(_at(discarded, discarded_step, row, 0) == 0, length, 0)

    parts = tl.arange(0, _PARTS)
    last_parts = row * _PARTS + parts
    last = tl.load(last_health + last_parts, mask=last_parts < last_rows * _PARTS, other=_UNSEEN)
    first_logit, logits_end = _span(logit_ends, logit_ends_step, row)
    places += row * places_step + columns
    placed = live & (columns < tl.where(places_step >= 0, width, 0))
    place = tl.load(places, mask=placed, other=0).to(tl.int64)
    logit = tl.where(placed, place, first_logit + columns)
    logits_end = tl.where(places_step >= 0, verified_rows, logits_end)
    verified_parts = logit[:, None] * _PARTS + parts[None, :]
    scanned = verified_parts < tl.minimum(logits_end, verified_rows) * _PARTS
    verified = tl.max(tl.load(verified_health + verified_parts, scanned, _UNSEEN), axis=1)
    health = tl.where(logit < logits_end, verified, tl.max(last))
    model_row = first_logit + tl.where(last_rows > 0, row, 0) + columns
    model_parts = model_row[:, None] * _PARTS + parts[None, :]
    model = tl.max(tl.load(model_health + model_parts, model_parts < model_rows * _PARTS, 0), 1)
    health = tl.where(model >= _INFINITE, model + _FROM_THE_MODEL, health)

    broken = (health != _HEALTHY) & (health != _UNSEEN)
    bad = live & ((values < 0) | (values >= bound) | broken)
    first = tl.min(tl.where(bad, columns, width))
    if first < width:
        slot, flag, free = _claim_slot(control, slots, dirty, board_rows, site, row)
        _record(
            slot, free, ids, stride, first, bound, tl.sum(tl.where(columns == first, health, 0)),
            0, tl.where(counted, length, width), -1, _at(lengths, lengths_step, row, -1),
            tl.num_programs(0),
        )  # fmt: skip
        value = tl.sum(tl.where(columns == first, values, 0))
        low = tl.min(tl.where(live, values, value))
        high = tl.max(tl.where(live, values, value))
        _seal(slot, flag, free, tl.sum(bad.to(tl.int64)), low, high)

        repair = _repair(control)
        if repair == _CLAMP:
            clamped = tl.minimum(tl.maximum(values, 0), bound - 1)
            tl.store(ids + columns * stride, clamped, mask=bad)
            tl.store(source + place, clamped, mask=bad & placed)
        if repair == _REPLACE:
            cut = (columns >= first) & (columns < width)
            tl.store(ids + columns * stride, tl.where(columns == 0, 0, -1), mask=cut)
            tl.store(source + place, 0, mask=cut & placed)
            tl.store(places, -1, mask=cut & placed & (columns > 0))
            kept = tl.maximum(first, 1)
            tl.store(counts + row * counts_step, kept, mask=counted)
            more = _at(rejected, rejected_step, row, 0) + length - kept
            tl.store(rejected + row * rejected_step, more, mask=rejected_step >= 0)
