"""Where the guard kernels leave their findings: fixed slots in host memory.

There is one buffer for each step in flight, and in it one slot for each site and batch row, so no
flood of faults can crowd out another request's. Pages of sites are added as they are needed, and
never move. For a GPU the memory is pinned: kernels write to it directly, the host reads it with no
copy, and it outlives a dead CUDA context.

A writer fills a slot, then seals it by its first field, then sets the site's `dirty` flag. A reader
clears the flag, then looks for sealed slots. So a read that comes too early finds the flag set
again afterwards, and no finding is lost.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch

SITES = 32  # on each page of the board
MAX_SITES = 32 * SITES
WINDOW = 8
PLACEHOLDER = -1
STALE = -1


class Repair(IntEnum):
    NONE = 0
    CLAMP = 1
    REPLACE = 2  # sampled rows are cut; elsewhere id 0 takes the place


class Health(IntEnum):
    """A logits row's state, ordered so that a row's is the maximum of its parts'."""

    UNSEEN = -1
    ALL_MASKED = 0
    HEALTHY = 1
    INFINITE = 2
    NAN = 3
    # The same two, seen in what the model gave out: no sampling parameter can have made them.
    MODEL_INFINITE = 4
    MODEL_NAN = 5


FROM_THE_MODEL = Health.MODEL_INFINITE - Health.INFINITE


class Finding(NamedTuple):
    """The first bad id of one row at one site. A slot holds these fields in order, after `row`."""

    row: int
    bad_ids: int  # 0 marks a free slot
    column: int
    value: int
    bound: int
    health: int
    start: int  # the row's offset in a flat tensor
    length: int
    drafts: int  # how many of the row's last ids are drafts; -1 if the kernel was not told
    sequence_length: int  # -1 if the kernel was not told
    owned_rows: int  # rows from this one on belong to no request; STALE if the id is a leftover
    low: int
    high: int
    window: tuple[int, ...]  # the aligned run of WINDOW ids around `column`, before repair

    @classmethod
    def of_id(cls, value: int, bound: int) -> "Finding":
        """Return the finding of one bad id that the host has seen, in no batch row."""
        return cls(-1, 1, 0, value, bound, Health.UNSEEN, 0, 1, -1, -1, 0, value, value, (value,))

    @classmethod
    def of_row(cls, health: Health) -> "Finding":
        """Return the finding of a broken logits row from which nothing is sampled yet."""
        return cls.of_id(0, 1)._replace(health=health, length=0, window=())


HEADER = len(Finding._fields) - 2
SLOT = HEADER + WINDOW


class Board:
    def __init__(self, buffers: int, rows: int, pinned: bool) -> None:
        self.buffers = buffers
        self.rows = rows
        self._pinned = pinned
        self._flags = self._zeros((MAX_SITES // SITES, buffers, SITES), np.int8)
        # The sites at which a lookup has run in a watched step, if only in a replayed graph.
        self.looked_up = self._zeros((SITES,), np.int8)
        self._pages: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._slots: list[np.ndarray] = []
        self.place(0)

    def place(self, site: int) -> tuple[torch.Tensor, torch.Tensor, int, int]:
        """Return a site as the kernels take it: its page's slots and flags, rows, and its index."""
        page, index = divmod(site, SITES)
        while page >= len(self._pages):
            slots = self._zeros((self.buffers, SITES, self.rows, SLOT), np.int64)
            self._pages.append((slots, self._flags[len(self._pages)]))
            self._slots.append(slots.numpy())
            self._dirty = self._flags.numpy()[: len(self._pages)]
            self._clean = bytes(self._dirty.size)
        return (*self._pages[page], self.rows, index)

    def is_clean(self) -> bool:
        """Return whether no finding waits. It is all that a clean step reads."""
        return self._dirty.tobytes() == self._clean

    def dirty_sites(self, buffer: int) -> list[int]:
        return [int(site) for site in np.flatnonzero(self._dirty[:, buffer])]

    def put(self, buffer: int, site: int, finding: Finding) -> None:
        """Write a finding as a kernel does: a slot keeps its first."""
        self.place(site)
        page, index = divmod(site, SITES)
        slot = self._slots[page][buffer, index, finding.row]
        if slot[0] == 0:
            slot[1 : HEADER + len(finding.window)] = (*finding[2:-1], *finding.window)
            slot[0] = finding.bad_ids
            self._dirty[page, buffer, index] = 1

    def take(self, buffer: int, site: int) -> list[Finding]:
        """Read and free a site's sealed slots."""
        page, index = divmod(site, SITES)
        self._dirty[page, buffer, index] = 0
        slots = self._slots[page][buffer, index]
        findings = []
        for row in np.flatnonzero(slots[:, 0]).tolist():
            fields = slots[row].tolist()
            slots[row, 0] = 0
            finding = Finding._make((row, *fields[:HEADER], ()))
            filled = min(WINDOW, finding.length - window_start(finding.column))
            findings.append(finding._replace(window=tuple(fields[HEADER : HEADER + filled])))
        return findings

    def take_lookups(self) -> list[int]:
        """Return the sites that `looked_up` marks, and clear it."""
        marks = self.looked_up.numpy()
        sites: list[int] = np.flatnonzero(marks).tolist()
        marks[:] = 0
        return sites

    def _zeros(self, shape: tuple[int, ...], dtype: type[np.integer]) -> torch.Tensor:
        """Return a normal host tensor, whatever mode and default device the caller is under."""
        with torch.inference_mode(False):
            zeros = torch.from_numpy(np.zeros(shape, dtype))  # pages come when touched
            return zeros.pin_memory() if self._pinned else zeros


def window_start(column: int) -> int:
    return column - column % WINDOW
