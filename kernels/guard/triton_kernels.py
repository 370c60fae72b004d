"""The device path: one Triton launch a check, and no read of the device by the host."""

import functools

import torch
from torch import Tensor

from tokensan.kernels.guard import programs
from tokensan.kernels.guard.board import Board, Repair
from tokensan.kernels.guard.interface import BLOCK, Pass, Rows, Sampled, lookup_programs

LOGITS_BLOCK = 2048
# Sampled rows up to this wide share one compiled kernel, however the draft length varies.
SAMPLED_BLOCK = 32
HIDDEN_TILE = 16, 256  # tokens, values
_TOKENS_A_PART = 256
# The logits that are scanned: the rows that verify drafts, each request's last row, and all rows
# as the model gave them.
_VERIFIED, _LAST, _MODEL = range(3)


class TritonKernels:
    """Captured graphs hold pointers to this object's tensors, so it must outlive them."""

    late = capturable = True

    def __init__(self, board: Board, device: torch.device) -> None:
        self.board = board
        with torch.inference_mode(False):
            self._control_word = torch.zeros(1, dtype=torch.int64, device=device)
            self._control = self._control_word.view(torch.int16)
            self._layout = torch.zeros(board.rows, dtype=torch.int64, device=device)
            self._health = [self._new_health(board.rows * each) for each in (8, 1, 8)]
            self._no_ints = torch.zeros(1, dtype=torch.int32, device=device), -1
            self._no_flags = torch.zeros(1, dtype=torch.bool, device=device), -1
        self._outgrown: list[Tensor] = []
        self._scanned = [0, 0, 0]
        self._place = functools.cache(board.place)
        self.mode = (Repair.NONE, False, 0)  # repair, watched, buffer

    def begin(self, repair: Repair, buffer: int, watched: bool = False) -> None:
        self.mode = (repair, watched, buffer)
        self._scanned = [0, 0, 0]
        # A fill is ordered on the stream like any launch; a copy from the host could be overtaken.
        self._control_word.fill_(programs.control_word(repair, watched, buffer))

    def begin_drafter(self, requests: int) -> None:
        self._fits(requests)
        self._control_word.fill_(programs.control_word(*self.mode, requests, Pass.DRAFTER_DECODE))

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
        ends, exempt, logit_ends, all_drafts, no_draft, lengths, last_live = rows
        shape, strides, ints = ids.shape, ids.stride(), self._ints
        if ends is not None:
            count, geometry = ends.shape[0], (0, strides[0], shape[0])
        elif len(shape) == 2:
            count, geometry = shape[0], (strides[0], strides[1], shape[1])
        else:
            count, geometry = shape[0], (strides[0], 1, 1)
        if self._fits(count) and geometry[2]:
            programs.check_ids[(count,)](
                ids, *geometry, bound, *ints(ends), *ints(exempt), *ints(logit_ends),
                *ints(lengths), *ints(last_live), int(all_drafts), no_draft, int(repair),
                -1 if layout_role is None else int(layout_role),
                self._control, self._layout, *self._place(site), BLOCK,
            )  # fmt: skip
        return False

    def check_lookup(
        self, site: int, ids: Tensor, bound: int, *, owned: bool
    ) -> tuple[Tensor, bool]:
        count = len(ids)
        safe = ids.new_empty(count)
        if count:
            programs.check_lookup[(lookup_programs(count, self.board.rows, owned),)](
                ids, ids.stride(0), count, safe, bound, int(owned), self.board.looked_up,
                self._control, self._layout, *self._place(site), BLOCK,
            )  # fmt: skip
        return safe, False

    def scan_logits(
        self, logits: Tensor, *, last: bool, first_row: int = 0, repair: bool = False
    ) -> None:
        kind = _LAST if last else _VERIFIED
        self._scan(logits, kind, first_row)
        if repair and len(logits):
            programs.repair_logits[(len(logits),)](
                logits, *logits.stride(), logits.shape[1], self._health[kind], first_row,
                self._control, LOGITS_BLOCK,
            )  # fmt: skip

    def scan_model_logits(self, logits: Tensor, *, first_row: int = 0) -> None:
        self._scan(logits, _MODEL, first_row)

    def check_hidden_states(self, site: int, states: Tensor, ends: Tensor) -> bool:
        if self._fits(len(ends)) and states.numel():
            parts = min(-(-len(states) // _TOKENS_A_PART), programs.PARTS)
            programs.check_hidden_states[(len(ends), parts)](
                states, *states.stride(), *states.shape, *self._ints(ends), self._control,
                *self._place(site), *HIDDEN_TILE,
            )  # fmt: skip
        return False

    def check_sampled(self, site: int, ids: Tensor, bound: int, sampled: Sampled) -> bool:
        counts, rejected, discarded, logit_ends, lengths, places, source = sampled
        (count, width), ints = ids.shape, self._ints
        health, (verified, last, model) = self._health, self._scanned
        if self._fits(count) and width:
            programs.check_sampled[(count,)](
                ids, *ids.stride(), width, bound, *ints(counts), *ints(rejected),
                *(self._no_flags if discarded is None else (discarded, discarded.stride(0))),
                *ints(logit_ends), *ints(lengths), *ints(places), ids if source is None else source,
                health[_VERIFIED], verified, health[_LAST], last,
                health[_MODEL], model if verified or last else 0,
                self._control, *self._place(site), sampled_block(width),
            )  # fmt: skip
        self._scanned = [0, 0, 0]
        return False

    def read_layout(self) -> tuple[Tensor, Pass]:
        """Return the rows' ends, and the pass that they belong to. This syncs."""
        *_, rows, role = self._control.tolist()
        return self._layout[:rows].clone(), Pass(role)

    def write_layout(self, ends: Tensor, role: int) -> None:
        """Set the layout for replayed lookups as `check_ids` would, with no Triton launch."""
        rows = len(ends) if len(ends) < self.board.rows else 0
        self._layout[:rows] = ends[:rows]
        self._control_word.fill_(programs.control_word(*self.mode, rows, role))

    def read_health(self) -> list[list[int]]:
        """Return the `Health` of the rows that await `check_sampled`, by scan. This syncs."""
        scans = zip(self._health, self._scanned, strict=True)
        return [health[:rows].amax(dim=1).tolist() for health, rows in scans]

    def _scan(self, logits: Tensor, kind: int, first_row: int) -> None:
        (rows, width), strides = logits.shape, logits.stride()
        health = self._health[kind]
        if first_row + rows > health.shape[0]:
            self._outgrown.append(health)
            health = self._health[kind] = torch.cat([health, self._new_health(first_row + rows)])
        if rows:
            aligned = programs.is_aligned(logits.data_ptr(), strides[0], strides[1], width)
            scan = programs.scan_aligned_logits if aligned else programs.scan_logits
            scan[(rows, programs.PARTS)](logits, *strides, width, health, first_row, LOGITS_BLOCK)
        self._scanned[kind] = first_row + rows

    def _ints(self, values: Tensor | None) -> tuple[Tensor, int]:
        """Return counts or offsets as the kernels take them: an int32 pointer and a step."""
        if values is None:
            return self._no_ints
        if values.dtype is torch.int64:
            values = values.unsqueeze(-1).view(torch.int32)  # the low half of each comes first
        return values, values.stride()[0]

    def _new_health(self, rows: int) -> Tensor:
        return torch.empty((rows, programs.PARTS), dtype=torch.int32, device=self._layout.device)

    def _fits(self, rows: int) -> bool:
        # One row stays free for padding. A launch past the board would write outside it.
        if rows >= self.board.rows:
            raise ValueError(f"a batch of {rows} rows exceeds the guard's {self.board.rows - 1}")
        return rows > 0


def sampled_block(width: int) -> int:
    return SAMPLED_BLOCK if width <= SAMPLED_BLOCK else 1 << (width - 1).bit_length()
