"""What the ledger keeps of one faulty request, from its first verdict until it ends."""

from dataclasses import dataclass

from tokensan.probes.guard.scheduling.port import Scheduler, ask, offer
from tokensan.probes.guard.verdict import Verdict
from tokensan.tracer.policies import Stake
from tokensan.tracer.records import Outcome

_WORST_LAST = [
    Outcome.PAST_END,
    Outcome.RECOMPUTED,
    Outcome.CONTINUED,
    Outcome.OBSERVED,
    Outcome.RECOVERED,
    Outcome.CLAMPED,
    Outcome.REQUEST_FAILED,
    Outcome.RAISED,
]


@dataclass
class Case:
    request_id: str
    verdict: Verdict  # the one that decided the outcome
    outcome: Outcome
    tainted: bool = False
    had_nan: bool = False
    is_examined: bool = False
    is_counted: bool = False  # by the breaker
    must_fail: bool = False  # and `Scheduler.fail` has not succeeded yet
    retried_after: int | None = None  # the last step of its first try
    has_recovered: bool = False  # its second try has given a token

    def note(self, verdict: Verdict, outcome: Outcome) -> None:
        is_worse = _WORST_LAST.index(outcome) > _WORST_LAST.index(self.outcome)
        if is_worse or self.verdict.stake is Stake.CACHE:
            self.verdict, self.outcome = verdict, outcome

    def quarantine(self, scheduler: Scheduler) -> None:
        """Keep a tainted request's blocks from every other request."""
        if self.tainted:
            ask(scheduler, "evict", self.request_id)
            if self.had_nan:
                offer(scheduler, "scrub", self.request_id)
