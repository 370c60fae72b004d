"""What the guard asks of its kernels. `triton_kernels` and `torch_kernels` both answer it.

Every check finds, repairs and records in one launch, and returns whether there may be a finding
to read at once: never on the device path, where the host does not look until the step is over.
"""

from enum import IntEnum
from typing import NamedTuple, Protocol

from torch import Tensor

from tokensan.kernels.guard.board import Board, Repair

BLOCK = 1024


class Pass(IntEnum):
    """Whose forward pass is running, which tells a lookup whose ids it sees."""

    TARGET = 0
    DRAFTER = 1
    DRAFTER_DECODE = 2  # one id for each request, whatever the drafter's first pass had


class Rows(NamedTuple):
    """How ids divide among requests. With no `ends`, each index of dimension 0 is a row."""

    ends: Tensor | None = None  # cumulative lengths of the rows of a flat tensor
    exempt: Tensor | None = None  # leading ids of each row that are not checked
    logit_ends: Tensor | None = None  # a row with n logits ends in n - 1 drafts
    all_drafts: bool = False
    no_draft: int = 0  # what replaces a bad draft. Among drafts -1 is always legal
    sequence_lengths: Tensor | None = None  # only copied into findings
    last_live: Tensor | None = None  # the flat index after which a row's ids are stale leftovers


class Sampled(NamedTuple):
    """Which sampled ids are live, and which logits they came from."""

    counts: Tensor | None = None  # without counts, a -1 after the first id ends the row
    rejected: Tensor | None = None  # grows by what is cut from `counts`
    discarded: Tensor | None = None  # rows that no request will read
    logit_ends: Tensor | None = None  # cumulative verified logits; later ids use the last logits
    sequence_lengths: Tensor | None = None
    # For a path through a tree of drafts: each id's row in the verified logits, as contiguous
    # int32, and the flat ids that it was gathered from by that index. Both are repaired too.
    places: Tensor | None = None
    source: Tensor | None = None


class GuardKernels(Protocol):
    board: Board
    late: bool  # findings appear some time after the launch
    capturable: bool  # `check_lookup` may be captured in a CUDA graph

    def begin(self, repair: Repair, buffer: int, watched: bool = False) -> None:
        """Set what the launches that follow do, replayed ones included, and forget the layout.

        If `watched`, each lookup marks its site in `board.looked_up`.
        """

    def begin_drafter(self, requests: int) -> None:
        """Give the lookups that follow to the drafter, with one id for each of `requests` rows.

        With 0, their ids are nobody's until `check_ids` sets a layout.
        """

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
        """Check 1-D or 2-D ids in place. With `layout_role`, a `Pass`, their rows become the
        layout by which `check_lookup` tells whose ids it sees."""

    def check_lookup(
        self, site: int, ids: Tensor, bound: int, *, owned: bool
    ) -> tuple[Tensor, bool]:
        """Return flat ids that are safe to embed, leaving `ids` as they are.

        If `owned`, rows follow the layout and a drafter's findings go to `site + 1`. Ids past the
        layout's end are padding. Fewer ids than it has are one a request for a drafter, whose
        later passes look so, and otherwise nobody's.
        """

    def scan_logits(
        self, logits: Tensor, *, last: bool, first_row: int = 0, repair: bool = False
    ) -> None:
        """Note each row's health for `check_sampled`: of the rows that verify drafts, or of
        each request's last row. With `repair`, a broken row then becomes zeros."""

    def scan_model_logits(self, logits: Tensor, *, first_row: int = 0) -> None:
        """Note which rows hold NaN or +inf before any sampling parameter is applied.

        A request's rows lie together here: those that verify its drafts, then its last.
        """

    def check_hidden_states(self, site: int, states: Tensor, ends: Tensor) -> bool:
        """Find the requests with a value in their [tokens, width] rows that is not finite."""

    def check_sampled(self, site: int, ids: Tensor, bound: int, sampled: Sampled) -> bool:
        """Check [requests, width] sampled ids in place, and use up the scanned logits.

        An id is bad if it is out of range or its logits were broken. REPLACE cuts the row at the
        first one; a row that would be empty gets id 0. In `source` the ids that are cut become 0.
        """


def lookup_programs(count: int, board_rows: int, owned: bool) -> int:
    """Return the size of a lookup's grid. It depends on the shape alone, as a graph needs."""
    return min(count + 1 if owned else -(-count // BLOCK), board_rows)
