"""Decides which requests are computed again for their NaN's origin, and records each result."""

from collections.abc import Sequence

from tokensan.probes.diagnosis.nan.conclusion import RankReport, Suspect, conclude, missing
from tokensan.probes.diagnosis.weights import Fields
from tokensan.probes.guard.verdict import Verdict
from tokensan.tracer.records import Event, Severity
from tokensan.tracer.write.writer import emit

BURST = 12
# While other requests run, searches are rationed by the engine's steps. A clock would not do:
# where each rank has a copy of the scheduler, all must decide alike.
_STEPS_FOR_A_SEARCH, _TOKENS_FOR_A_STEP = 100, 2
_RATIONED = "too many requests had a NaN at once, and only some are computed again for its origin"


class OriginSearches:
    def __init__(self, *, records: bool = True) -> None:
        """Where each rank has a copy of the scheduler, only one `records`."""
        self.open: dict[int, Suspect] = {}  # by number
        self._records = records
        self._begun = 0
        self._paid_until = -BURST * _STEPS_FOR_A_SEARCH  # a step's number

    def begin(self, suspect: Suspect, *, has_bystanders: bool) -> int | None:
        """Return the number of a new search, or None if it would slow other requests too much."""
        step = suspect.verdict.step or 0
        if len(self.open) >= BURST or (has_bystanders and self._paid_until >= step):
            self.refuse(suspect.verdict, _RATIONED)
            return None
        if has_bystanders:
            cost = _STEPS_FOR_A_SEARCH + suspect.length // _TOKENS_FOR_A_STEP
            self._paid_until = max(self._paid_until, step - BURST * _STEPS_FOR_A_SEARCH) + cost
        self._begun += 1
        self.open[self._begun] = suspect
        return self._begun

    def finish(self, number: int, reports: Sequence[RankReport], *, had_nan_logits: bool) -> None:
        """Record the origin, given every rank's report on the recomputation."""
        suspect = self.open.pop(number)
        self._record(suspect.verdict, conclude(suspect, reports, had_nan_logits=had_nan_logits))

    def give_up(self, number: int, why: str) -> None:
        self.refuse(self.open.pop(number).verdict, why)

    def refuse(self, verdict: Verdict, why: str) -> None:
        """Record why a verdict's NaN has no origin."""
        self._record(verdict, missing(why))

    def _record(self, verdict: Verdict, origin: Fields) -> None:
        if self._records:
            emit(Event.NAN_ORIGIN, Severity.NOTICE, **verdict.identity(), nan_origin=origin)
