"""The guard kernels' PyTorch twin: the direct path, whose findings can be read at once.

Each check first asks, as cheaply as it can, whether anything is out of range at all.
"""

import math

import torch
from torch import Tensor

from tokensan.kernels.guard.board import (
    FROM_THE_MODEL,
    PLACEHOLDER,
    STALE,
    WINDOW,
    Board,
    Finding,
    Health,
    Repair,
    window_start,
)
from tokensan.kernels.guard.interface import BLOCK, Pass, Rows, Sampled, lookup_programs

# Up to about here, Python's min and max over a list beat a reduction and its two reads.
_FEW = 64


def in_range(ids: Tensor, bound: int, floor: int = 0) -> bool:
    count = ids.numel()
    if count == 0:
        return True
    if count <= _FEW:
        values: list[int] = (ids if ids.dim() == 1 else ids.reshape(-1)).tolist()
        return floor <= min(values) and max(values) < bound
    low, high = torch.aminmax(ids)
    return floor <= low.item() and high.item() < bound


def health_of(peak: float) -> Health:
    if math.isfinite(peak):
        return Health.HEALTHY
    if math.isnan(peak):
        return Health.NAN
    return Health.INFINITE if peak > 0 else Health.ALL_MASKED


def _span(ends: Tensor, row: int) -> tuple[int, int]:
    return int(ends[row - 1]) if row else 0, int(ends[row])


def _at(values: Tensor | None, row: int, default: int) -> int:
    return default if values is None else int(values[row])


def row_ends(ids: Tensor, rows: Rows) -> Tensor:
    """Return where each row of `ids` ends, once they are flattened."""
    if rows.ends is not None:
        return rows.ends
    return torch.arange(1, len(ids) + 1) * ids.shape[1:].numel()


class TorchKernels:
    late = capturable = False

    def __init__(self, board: Board) -> None:
        self.board = board
        TorchKernels.begin(self, Repair.NONE, 0)

    def begin(self, repair: Repair, buffer: int, watched: bool = False) -> None:
        self._repair = repair
        self._buffer = buffer
        self._watched = watched
        self._layout: Tensor | None = None
        self._role: int = Pass.TARGET
        self._verified_peaks: list[float] = []
        self._last_peaks: list[float] = []
        self._model_peaks: list[float] = []

    def begin_drafter(self, requests: int) -> None:
        self._layout, self._role = torch.arange(1, requests + 1), Pass.DRAFTER_DECODE

    def check_ids(
        self,
        site: int,
        ids: Tensor,
        bound: int,
        rows: Rows,
        *,
        repair: bool = True,
        layout_role: int | None = None,
    ) -> bool:
        if layout_role is not None:
            self._layout, self._role = row_ends(ids, rows), layout_role
        if in_range(ids, bound, PLACEHOLDER if rows.all_drafts else 0):
            return False
        count = len(ids if rows.ends is None else rows.ends)
        for row in range(count):
            if rows.ends is None:
                start, segment = 0, ids[row] if ids.dim() == 2 else ids[row : row + 1]
            else:
                start, end = _span(rows.ends, row)
                segment = ids[start:end]
            self._check_segment(site, row, start, segment, bound, rows, count, repair)
        return True

    def check_lookup(
        self, site: int, ids: Tensor, bound: int, *, owned: bool
    ) -> tuple[Tensor, bool]:
        is_drafter = owned and self._role != Pass.TARGET
        site += is_drafter
        if self._watched:
            self.board.looked_up[site] = 1
        if in_range(ids, bound):
            return ids, False
        count = len(ids)
        ends = self._layout.tolist() if owned and self._layout is not None else []
        if ends and (count < ends[-1] or self._role == Pass.DRAFTER_DECODE):
            one_each = is_drafter and count >= len(ends)
            ends = list(range(1, len(ends) + 1)) if one_each else []
        owned_rows = len(ends)
        total = ends[-1] if ends else 0
        spare_rows = lookup_programs(count, self.board.rows, owned) - owned_rows
        width = max(BLOCK, -(-(count - total) // max(spare_rows, 1)))
        ends += range(total + width, count + width, width)
        safe = ids.clone()
        for row, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            self._check_segment(site, row, start, safe[start:end], bound, Rows(), owned_rows, True)
        return safe, True

    def scan_logits(
        self, logits: Tensor, *, last: bool, first_row: int = 0, repair: bool = False
    ) -> None:
        # amax carries a NaN through, so a row's peak says all there is to know.
        peaks = self._last_peaks if last else self._verified_peaks
        peaks[first_row:] = logits.amax(dim=-1).tolist()
        if repair and self._repair is not Repair.NONE and not math.isfinite(sum(peaks)):
            logits[
                [row for row, peak in enumerate(peaks[first_row:]) if not math.isfinite(peak)]
            ] = 0

    def scan_model_logits(self, logits: Tensor, *, first_row: int = 0) -> None:
        self._model_peaks[first_row:] = logits.amax(dim=-1).tolist()

    def check_hidden_states(self, site: int, states: Tensor, ends: Tensor) -> bool:
        if not states.numel() or math.isfinite(sum(map(float, torch.aminmax(states)))):
            return False
        is_broken = ~states.isfinite().all(dim=1)
        for row in range(len(ends)):
            if is_broken[slice(*_span(ends, row))].any():
                finding = Finding.of_row(Health.MODEL_NAN)._replace(row=row, owned_rows=len(ends))
                self.board.put(self._buffer, site, finding)
        return True

    def check_sampled(self, site: int, ids: Tensor, bound: int, sampled: Sampled) -> bool:
        verified, last = self._verified_peaks, self._last_peaks
        model = self._model_peaks if verified or last else []
        self._verified_peaks, self._last_peaks, self._model_peaks = [], [], []
        counts = None if sampled.counts is None else sampled.counts.tolist()
        logits_healthy = math.isfinite(sum(verified) + sum(last) + sum(model))
        found = False
        for row, values in enumerate(ids.tolist()):
            if counts is not None:
                live = values[: counts[row]]
            elif PLACEHOLDER in values[1:]:
                live = values[: values.index(PLACEHOLDER, 1)]
            else:
                live = values
            if not live or (logits_healthy and min(live) >= 0 and max(live) < bound):
                continue
            if sampled.discarded is not None and sampled.discarded[row]:
                continue
            start, end = (0, 0) if sampled.logit_ends is None else _span(sampled.logit_ends, row)
            states = [health_of(peak) for peak in verified[start:end]]
            states += [Health.UNSEEN] * (end - start - len(states))
            if sampled.places is not None and verified:
                places = sampled.places[row, : len(live)].tolist()
                states = [health_of(verified[place]) for place in places]
            states += [health_of(last[row]) if row < len(last) else Health.UNSEEN] * len(live)
            for column, peak in enumerate(model[start + (row if last else 0) :][: len(live)]):
                if health_of(peak) >= Health.INFINITE:
                    states[column] = Health(health_of(peak) + FROM_THE_MODEL)
            bad = [
                column
                for column, value in enumerate(live)
                if not 0 <= value < bound or states[column] not in (Health.HEALTHY, Health.UNSEEN)
            ]
            if not bad:
                continue
            found = True
            column = bad[0]
            shown = values if counts is None else live
            finding = Finding(
                row=row,
                bad_ids=len(bad),
                column=column,
                value=live[column],
                bound=bound,
                health=states[column],
                start=0,
                length=len(shown),
                drafts=-1,
                sequence_length=_at(sampled.sequence_lengths, row, -1),
                owned_rows=len(ids),
                low=min(live),
                high=max(live),
                window=tuple(shown[window_start(column) :][:WINDOW]),
            )
            self.board.put(self._buffer, site, finding)
            self._repair_sampled(ids[row], len(live), finding, sampled)
        return found

    def _repair_sampled(self, ids: Tensor, live: int, finding: Finding, sampled: Sampled) -> None:
        if self._repair is Repair.CLAMP:
            ids[:live].clamp_(0, finding.bound - 1)
        elif self._repair is Repair.REPLACE:
            ids[finding.column :] = PLACEHOLDER
            if finding.column == 0:
                ids[0] = 0
            kept = max(finding.column, 1)
            if sampled.counts is not None:
                sampled.counts[finding.row] = kept
            if sampled.rejected is not None:
                sampled.rejected[finding.row] += live - kept
        if sampled.places is not None and sampled.source is not None and self._repair:
            places = sampled.places[finding.row, :live]
            sampled.source[places] = ids[:live].clamp(min=0)
            places[ids[:live] == PLACEHOLDER] = PLACEHOLDER

    def _check_segment(
        self,
        site: int,
        row: int,
        start: int,
        ids: Tensor,
        bound: int,
        rows: Rows,
        owned_rows: int,
        repair: bool,
    ) -> None:
        drafts = len(ids) if rows.all_drafts else -1
        if rows.logit_ends is not None:
            first_logit, logits_end = _span(rows.logit_ends, row)
            drafts = logits_end - first_logit - 1
        columns = torch.arange(len(ids), device=ids.device)
        is_draft = columns >= len(ids) - drafts
        wide = ids.long()  # a bound need not fit the ids' type
        bad = (wide >= bound) | (wide < torch.where(is_draft, PLACEHOLDER, 0))
        bad &= columns >= _at(rows.exempt, row, 0)
        if not bad.any():
            return
        column = int(bad.nonzero()[0])
        is_live = start + column <= _at(rows.last_live, row, start + column)
        finding = Finding(
            row=row,
            bad_ids=int(bad.sum()),
            column=column,
            value=int(ids[column]),
            bound=bound,
            health=Health.UNSEEN,
            start=start,
            length=len(ids),
            drafts=drafts,
            sequence_length=_at(rows.sequence_lengths, row, -1),
            owned_rows=owned_rows if is_live else STALE,
            low=int(ids.min()),
            high=int(ids.max()),
            window=tuple(ids[window_start(column) :][:WINDOW].tolist()),
        )
        self.board.put(self._buffer, site, finding)
        if repair and self._repair is Repair.CLAMP:
            ids.copy_(torch.where(bad, wide.clamp(0, bound - 1), wide))
        elif repair and self._repair is Repair.REPLACE:
            ids.copy_(torch.where(bad, torch.where(is_draft, rows.no_draft, 0), wide))
