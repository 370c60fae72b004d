"""What is kept of a step until its findings have been read."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokensan.kernels.guard.board import Finding, Repair
from tokensan.probes.guard.sites import Batch, Site
from tokensan.probes.guard.verdict import Verdict
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Record

# `assert` repairs too: the error is raised on the host, never by a device-side assert.
_REPAIRS = dict.fromkeys(Policy, Repair.REPLACE)
_REPAIRS |= {Policy.TRACE: Repair.NONE, Policy.CLAMP: Repair.CLAMP}

serials = itertools.count()  # orders a process's steps, whatever numbers their engines give them


class StepState:
    """Every step makes one, so what only a faulty step needs is made on first use."""

    batch = Batch()
    logits_width = 0
    is_collected = False
    watched = False  # by the `StageWatch`
    first_record: Record  # of a call, for the report that its error carries

    def __init__(self, buffer: int, policy: Policy, number: int | None, is_call: bool) -> None:
        self.serial = next(serials)
        self.buffer = buffer  # its part of the findings board
        self.policy = policy
        self.repair = _REPAIRS[policy]
        self.number = number  # None for a dummy run, and outside an engine
        self.is_call = is_call  # no request can be failed
        self.verdicts: list[Verdict] = []  # not collected yet

    @cached_property
    def own_rows(self) -> dict[object, Sequence[str]]:
        """The requests of each site that sees only a part of the batch."""
        return {}

    @cached_property
    def own_fields(self) -> dict[int, dict[str, Any]]:
        """Further fields for a lookup's record, by site number."""
        return {}

    @cached_property
    def candidates(self) -> dict[int, tuple[Site, Finding]]:
        """The bad ids that the sampler may yet pick, by row."""
        return {}

    @cached_property
    def sampled(self) -> dict[int, Finding]:
        return {}

    def replacement(self, value: int, bound: int) -> int:
        """Return the id that a repair puts in a bad one's place."""
        return min(max(value, 0), bound - 1) if self.repair is Repair.CLAMP else 0
