"""The guard's Triton kernels. `guard_interface` states their rules; `guard_triton` launches them.

One program serves one batch row and owns that row's slot, so there are no atomics, which not every
host bus offers. What changes between steps (repair, buffer, layout) is read from `control` in
device memory, because a CUDA graph freezes scalar arguments. No runtime argument is specialised
on, so a new batch size or alignment never compiles again.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from tokensan.kernels import guard_board as board

# The four int16 fields of `control`.
_REPAIR = tl.constexpr(0)
_BUFFER = tl.constexpr(1)
_LAYOUT_ROWS = tl.constexpr(2)
_LAYOUT_ROLE = tl.constexpr(3)

_CLAMP = tl.constexpr(int(board.Repair.CLAMP))
_REPLACE = tl.constexpr(int(board.Repair.REPLACE))
_UNSEEN = tl.constexpr(int(board.Health.UNSEEN))
_HEALTHY = tl.constexpr(int(board.Health.HEALTHY))
_SITES = tl.constexpr(board.SITES)
_SLOT = tl.constexpr(board.SLOT)
_HEADER = tl.constexpr(board.HEADER)
_WINDOW = tl.constexpr(board.WINDOW)

# A logits row is scanned in this many parts, so that a batch of one still fills a GPU's bus.
PARTS = 32
_PARTS = tl.constexpr(PARTS)


def _inline(function: Callable[..., Any]) -> Any:
    return triton.jit(function)


def _unspecialised(function: Callable[..., Any]) -> Any:
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names)


@_inline
def _span(ends: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    start = tl.load(ends + row - 1, mask=row > 0, other=0).to(tl.int64)
    return start, tl.load(ends + row).to(tl.int64)


@_inline
def _at(values: tl.tensor, row: tl.tensor, default: tl.constexpr) -> tl.tensor:
    value = tl.full((), default, tl.int64)
    if values is not None:
        value = tl.load(values + row).to(tl.int64)
    return value


@_inline
def _claim_slot(
    control: tl.tensor, slots: tl.tensor, dirty: tl.tensor, board_rows: tl.tensor, site: tl.tensor,
    row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the slot, and whether it is free: a step's first finding there is the one kept."""
    place = tl.load(control + _BUFFER).to(tl.int64) * _SITES + site
    slot = slots + (place * board_rows + row) * _SLOT
    free = tl.load(slot, volatile=True) == 0
    tl.debug_barrier()  # every warp has looked before one of them writes
    tl.store(dirty + place, 1)
    return slot, free


@_inline
def _record(
    slot: tl.tensor, free: tl.tensor, ids: tl.tensor, stride: tl.tensor, column: tl.tensor,
    bound: tl.tensor, health: tl.tensor, start: tl.tensor, length: tl.tensor, drafts: tl.tensor,
    sequence_length: tl.tensor, owned_rows: tl.tensor,
) -> None:  # fmt: skip
    """Fill in what must be read before the repair. Offsets follow `guard_board.Finding`."""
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
    slot: tl.tensor, free: tl.tensor, bad_ids: tl.tensor, low: tl.tensor, high: tl.tensor
) -> None:
    if free:
        tl.store(slot + 10, low)
        tl.store(slot + 11, high)
        tl.store(slot, bad_ids)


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
    exempt: tl.tensor, drafts: tl.tensor, no_draft: tl.tensor, bound: tl.tensor, repair: tl.tensor,
    sequence_length: tl.tensor, owned_rows: tl.tensor, control: tl.tensor, slots: tl.tensor,
    dirty: tl.tensor, board_rows: tl.tensor, site: tl.tensor, row: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A clean segment is read once. Repairs go to `copy` if there is one, else in place."""
    lanes = tl.arange(0, BLOCK).to(tl.int64)
    first = length
    for offset in range(0, length, BLOCK):
        columns = offset + lanes
        values, bad = _load_block(ids, stride, columns, length, exempt, drafts, bound)
        first = tl.minimum(first, tl.min(tl.where(bad, columns, length)))
        if copy is not None:
            tl.store(copy + columns, values, mask=columns < length)

    if first < length:
        slot, free = _claim_slot(control, slots, dirty, board_rows, site, row)
        value = tl.load(ids + first * stride).to(tl.int64)
        _record(
            slot, free, ids, stride, first, bound, _UNSEEN,
            start, length, drafts, sequence_length, owned_rows,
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
        _seal(slot, free, bad_ids, low, high)


@_unspecialised
def check_ids(
    ids: tl.tensor, row_stride: tl.int64, stride: tl.int64, width: tl.int64, bound: tl.int64,
    ends: tl.tensor, exempt: tl.tensor, logit_ends: tl.tensor, sequence_lengths: tl.tensor,
    all_drafts: tl.int32, no_draft: tl.int32, may_repair: tl.int32, layout_role: tl.int32,
    control: tl.tensor, layout: tl.tensor, slots: tl.tensor, dirty: tl.tensor, board_rows: tl.int64,
    site: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if ends is not None:
        start, end = _span(ends, row)
        length = tl.minimum(end, width) - start
        segment = ids + start * stride
        tl.store(layout + row, end, mask=layout_role >= 0)
        publishes = (layout_role >= 0) & (row == 0)
        tl.store(control + _LAYOUT_ROWS, tl.num_programs(0), mask=publishes)
        tl.store(control + _LAYOUT_ROLE, layout_role, mask=publishes)
    else:
        start = tl.full((), 0, tl.int64)
        length = start + width
        segment = ids + row * row_stride
    drafts = tl.where(all_drafts != 0, length, -1)
    if logit_ends is not None:
        first_logit, logits_end = _span(logit_ends, row)
        drafts = logits_end - first_logit - 1
    _check_segment(
        segment, stride, None, start, length, _at(exempt, row, 0), drafts, no_draft, bound,
        tl.load(control + _REPAIR) * may_repair, _at(sequence_lengths, row, -1),
        tl.num_programs(0), control, slots, dirty, board_rows, site, row, BLOCK,
    )  # fmt: skip


@_unspecialised
def check_lookup(
    ids: tl.tensor, stride: tl.int64, count: tl.int64, copy: tl.tensor, bound: tl.int64,
    owned: tl.int32, control: tl.tensor, layout: tl.tensor, slots: tl.tensor, dirty: tl.tensor,
    board_rows: tl.int64, site: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    rows = tl.load(control + _LAYOUT_ROWS).to(tl.int64) * owned
    role = tl.load(control + _LAYOUT_ROLE).to(tl.int64) * owned
    total = tl.load(layout + rows - 1, mask=rows > 0, other=0)
    fits = (count >= total) & (count >= rows)
    rows = tl.where(fits | ((role == 1) & (count >= rows)), rows, 0)
    total = tl.where(fits, total, rows)

    # Programs past the requests' rows share what is left over.
    spare_rows = tl.maximum(tl.num_programs(0) - rows, 1)
    width = tl.maximum((count - total + spare_rows - 1) // spare_rows, BLOCK)
    start = tl.where(row < rows, row, total + (row - rows) * width)
    end = tl.where(row < rows, row + 1, tl.minimum(start + width, count))
    if fits & (row < rows):
        start, end = _span(layout, row)
    _check_segment(
        ids + start * stride, stride, copy + start, start, tl.maximum(end - start, 0), 0, -1, 0,
        bound, tl.load(control + _REPAIR), -1, rows,
        control, slots, dirty, board_rows, site + role, row, BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["health", "first_row"])  # type: ignore[untyped-decorator]
def scan_logits(
    logits: tl.tensor, row_stride: tl.tensor, stride: tl.tensor, width: tl.tensor,
    health: tl.tensor, first_row: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One read of the logits. Strides and width are a model's constants, so they are specialised
    on, which lets the loads be vectorised."""
    row = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    states = tl.zeros((BLOCK,), tl.int32)
    for offset in range(part * BLOCK, width, _PARTS * BLOCK):
        columns = offset + tl.arange(0, BLOCK)
        pointers = logits + row * row_stride + columns.to(tl.int64) * stride
        values = tl.load(pointers, mask=columns < width, other=float("-inf")).to(tl.float32)
        # Adds up to `guard_board.Health`.
        state = (values > float("-inf")).to(tl.int32) + (values == float("inf")).to(tl.int32)
        states = tl.maximum(states, tl.where(values != values, 3, state))
    tl.store(health + (first_row + row) * _PARTS + part, tl.max(states))


@_unspecialised
def check_sampled(
    ids: tl.tensor, row_stride: tl.int64, stride: tl.int64, width: tl.int64, bound: tl.int64,
    counts: tl.tensor, rejected: tl.tensor, discarded: tl.tensor, logit_ends: tl.tensor,
    sequence_lengths: tl.tensor, verified_health: tl.tensor, verified_rows: tl.int64,
    last_health: tl.tensor, last_rows: tl.int64, control: tl.tensor, slots: tl.tensor,
    dirty: tl.tensor, board_rows: tl.int64, site: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK).to(tl.int64)
    ids += row * row_stride
    values = tl.load(ids + columns * stride, mask=columns < width, other=-1).to(tl.int64)
    if counts is not None:
        length = tl.minimum(tl.load(counts + row).to(tl.int64), width)
        shown = length
    else:
        length = tl.min(tl.where((values == -1) & (columns > 0), columns, width))
        shown = tl.full((), 0, tl.int64) + width
    live = columns < tl.where(_at(discarded, row, 0) == 0, length, 0)

    parts = tl.arange(0, _PARTS)
    last_parts = row * _PARTS + parts
    last = tl.load(last_health + last_parts, mask=last_parts < last_rows * _PARTS, other=_UNSEEN)
    health = tl.zeros((BLOCK,), tl.int32) + tl.max(last)
    if logit_ends is not None:
        first_logit, logits_end = _span(logit_ends, row)
        logit = first_logit + columns
        verified_parts = logit[:, None] * _PARTS + parts[None, :]
        scanned = verified_parts < tl.minimum(logits_end, verified_rows) * _PARTS
        verified = tl.max(tl.load(verified_health + verified_parts, scanned, _UNSEEN), axis=1)
        health = tl.where(logit < logits_end, verified, health)

    broken = (health != _HEALTHY) & (health != _UNSEEN)
    bad = live & ((values < 0) | (values >= bound) | broken)
    first = tl.min(tl.where(bad, columns, width))
    if first < width:
        slot, free = _claim_slot(control, slots, dirty, board_rows, site, row)
        _record(
            slot, free, ids, stride, first, bound, tl.sum(tl.where(columns == first, health, 0)),
            0, shown, -1, _at(sequence_lengths, row, -1), tl.num_programs(0),
        )  # fmt: skip
        value = tl.sum(tl.where(columns == first, values, 0))
        low = tl.min(tl.where(live, values, value))
        _seal(slot, free, tl.sum(bad.to(tl.int64)), low, tl.max(tl.where(live, values, value)))

        repair = tl.load(control + _REPAIR)
        if repair == _CLAMP:
            tl.store(ids + columns * stride, tl.minimum(tl.maximum(values, 0), bound - 1), mask=bad)
        if repair == _REPLACE:
            cut = (columns >= first) & (columns < width)
            tl.store(ids + columns * stride, tl.where(columns == 0, 0, -1), mask=cut)
            kept = tl.maximum(first, 1)
            if counts is not None:
                tl.store(counts + row, kept)
            if rejected is not None:
                tl.store(rejected + row, tl.load(rejected + row) + length - kept)
