"""The device path: one Triton launch a check, and no read of the device by the host."""

import torch
from torch import Tensor

from tokensan.kernels import guard_programs as programs
from tokensan.kernels.guard_board import Board, Repair
from tokensan.kernels.guard_interface import BLOCK, Rows, Sampled, lookup_programs

LOGITS_BLOCK = 2048
# Sampled rows up to this wide share one compiled kernel, however the draft length varies.
SAMPLED_BLOCK = 32


class TritonKernels:
    late = True

    def __init__(self, board: Board, device: torch.device) -> None:
        self.board = board
        with torch.inference_mode(False):
            self._control_word = torch.zeros(1, dtype=torch.int64, device=device)
            self._control = self._control_word.view(torch.int16)
            self._layout = torch.zeros(board.rows, dtype=torch.int64, device=device)
            # Indexed by `last`: the rows that verify drafts, and each request's last row.
            self._health = [self._new_health(rows) for rows in (board.rows * 8, board.rows)]
        self._scanned = [0, 0]
        self._findings = (board.slots, board.dirty, board.rows)

    def begin(self, repair: Repair, buffer: int) -> None:
        # A fill is ordered on the stream like any launch; a copy from the host could be overtaken.
        self._control_word.fill_(repair | buffer << 16)
        self._scanned = [0, 0]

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
        if rows.ends is not None:
            count, shape = len(rows.ends), (0, ids.stride(0), len(ids))
        elif ids.dim() == 2:
            count, shape = len(ids), (ids.stride(0), ids.stride(1), ids.shape[1])
        else:
            count, shape = len(ids), (ids.stride(0), 1, 1)
        if self._fits(count) and ids.numel():
            programs.check_ids[(count,)](
                ids, *shape, bound, rows.ends, rows.exempt, rows.logit_ends, rows.sequence_lengths,
                int(rows.all_drafts), rows.no_draft, int(repair),
                -1 if layout_role is None else layout_role,
                self._control, self._layout, *self._findings, site, BLOCK,
            )  # fmt: skip
        return False

    def check_lookup(
        self, site: int, ids: Tensor, bound: int, *, owned: bool
    ) -> tuple[Tensor, bool]:
        count = len(ids)
        safe = ids.new_empty(count)
        if count:
            programs.check_lookup[(lookup_programs(count, self.board.rows, owned),)](
                ids, ids.stride(0), count, safe, bound, int(owned),
                self._control, self._layout, *self._findings, site, BLOCK,
            )  # fmt: skip
        return safe, False

    def scan_logits(self, logits: Tensor, *, last: bool, first_row: int = 0) -> None:
        rows, width = logits.shape
        health = self._health[last]
        if first_row + rows > len(health):
            health = self._health[last] = torch.cat([health, self._new_health(first_row + rows)])
        if rows:
            programs.scan_logits[(rows, programs.PARTS)](
                logits, *logits.stride(), width, health, first_row, LOGITS_BLOCK
            )
        self._scanned[last] = first_row + rows

    def check_sampled(self, site: int, ids: Tensor, bound: int, sampled: Sampled) -> bool:
        count, width = ids.shape
        (verified_rows, last_rows), self._scanned = self._scanned, [0, 0]
        if self._fits(count) and ids.numel():
            programs.check_sampled[(count,)](
                ids, *ids.stride(), width, bound, *sampled,
                self._health[False], verified_rows, self._health[True], last_rows,
                self._control, *self._findings, site,
                max(SAMPLED_BLOCK, 1 << (width - 1).bit_length()),
            )  # fmt: skip
        return False

    def _new_health(self, rows: int) -> Tensor:
        return torch.empty((rows, programs.PARTS), dtype=torch.int32, device=self._layout.device)

    def _fits(self, rows: int) -> bool:
        # One row stays free for padding. A launch past the board would write outside it.
        if rows >= self.board.rows:
            raise ValueError(f"a batch of {rows} rows exceeds the guard's {self.board.rows - 1}")
        return rows > 0
