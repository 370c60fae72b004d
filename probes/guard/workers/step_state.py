"""What is kept of a step until its findings have been read."""

import itertools
from collections.abc import Sequence
from typing import Any

from tokensan.kernels.guard.board import Finding, Repair
from tokensan.probes.guard.sites import Batch, Site
from tokensan.probes.guard.verdict import Verdict
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Record

# `assert` repairs too: the error is raised on the host, never by a device-side assert.
_REPAIRS = {Policy.TRACE: Repair.NONE, Policy.CLAMP: Repair.CLAMP}
_NO_BATCH = Batch()

serials = itertools.count()  # orders a process's steps, whatever numbers their engines give them


class StepState:
    def __init__(self, buffer: int, policy: Policy, number: int | None, is_call: bool) -> None:
        self.serial = next(serials)
        self.buffer = buffer  # its part of the findings board
        self.policy = policy
        self.repair = _REPAIRS.get(policy, Repair.REPLACE)
        self.number = number  # None for a dummy run, and outside an engine
        self.is_call = is_call  # no request can be failed
        self.batch = _NO_BATCH
        self.own_rows: dict[object, Sequence[str]] = {}  # of a site that sees a part of the batch
        self.logits_width = 0
        self.own_fields: dict[int, dict[str, Any]] = {}  # for a lookup's record, by site number
        self.candidates: dict[int, tuple[Site, Finding]] = {}  # bad ones, by row
        self.sampled: dict[int, Finding] = {}
        self.verdicts: list[Verdict] = []  # not collected yet
        self.first_record: Record = {}  # of a call, for the report that its error carries
        self.is_collected = False
        self.watched = False  # by the `StageWatch`

    def replacement(self, value: int, bound: int) -> int:
        """Return the id that a repair puts in a bad one's place."""
        return min(max(value, 0), bound - 1) if self.repair is Repair.CLAMP else 0
