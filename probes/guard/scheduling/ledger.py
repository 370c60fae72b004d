"""The scheduler's side of the guard: workers repair and report, and the ledger ends requests.

A verdict on a request's only token is acted on before the step's tokens are handed out. The rest
wait until after, since the request may end before the bad id and so never have needed it.
"""

import sys
from collections.abc import Callable, Iterable, Sequence

from cachetools import LRUCache

from tokensan.probes.attaching.own_errors import contained
from tokensan.probes.guard.crashes import CrashLog
from tokensan.probes.guard.errors import InvalidTokenError, error_for
from tokensan.probes.guard.scheduling.agreement import as_disagreement, joined
from tokensan.probes.guard.scheduling.case import Case
from tokensan.probes.guard.scheduling.nans import Nans
from tokensan.probes.guard.scheduling.other_ranks import OtherRanks
from tokensan.probes.guard.scheduling.port import Scheduler, ask, is_running
from tokensan.probes.guard.verdict import Stamp, Verdict
from tokensan.tracer.policies import HARMLESS, Stake
from tokensan.tracer.records import ONLY_A_NOTICE, Action, Event, Outcome, Severity
from tokensan.tracer.text import shortened
from tokensan.tracer.write.switch import current_policy
from tokensan.tracer.write.writer import emit

STOP_REASON_PREFIX = "tokensan: "
_REMEMBERED_REQUESTS = 4096
_RAISED = object()
_OUTCOMES = {
    Action.OBSERVED: Outcome.OBSERVED,
    Action.CLAMPED: Outcome.CLAMPED,
    Action.DROPPED: Outcome.CONTINUED,
    Action.SUBSTITUTED: Outcome.CONTINUED,
    Action.FAILED: Outcome.REQUEST_FAILED,
    Action.RAISED: Outcome.RAISED,
}


class Ledger:
    def __init__(
        self,
        *,
        other_ranks: bool = False,
        on_close: Callable[[str], None] | None = None,
        is_copy: bool = False,
    ) -> None:
        """`other_ranks` opens a side channel for the ranks whose output the engine discards.

        With `is_copy` it acts as usual, but leaves outcomes and retries for another rank to record.
        """
        self.cases: dict[str, Case] = {}  # running requests that have had a verdict
        self.steps = 0  # stamped so far
        self._closed: LRUCache[tuple[str | None, int], bool] = LRUCache(_REMEMBERED_REQUESTS)
        self._waiting: list[Verdict] = []
        self._recomputed: LRUCache[str, int] = LRUCache(_REMEMBERED_REQUESTS)  # up to which step
        self._nans = Nans(records=not is_copy)
        self._crashes = CrashLog()
        self._other_ranks = OtherRanks() if other_ranks else None
        self._on_close = on_close
        self._is_copy = is_copy

    @property
    def is_idle(self) -> bool:
        """Whether a step with no verdicts can do without `before_delivery` and `after_delivery`."""
        return not (self.cases or self._nans.breaker.suspects)

    def stamp(self) -> Stamp:
        """Return the stamp of the next step, to send to every worker with it."""
        self.steps += 1
        address = self._other_ranks.address if self._other_ranks else None
        return Stamp(self.steps, current_policy().value, address)

    def gather(self, verdicts: list[Verdict], stamp: Stamp, scheduler: Scheduler) -> list[Verdict]:
        """Return the verdicts that came with a step's output, and those of the other ranks."""
        if self._other_ranks is None:
            return verdicts
        gathered = list(verdicts)
        receive = contained("the other ranks' verdicts", self._other_ranks.news, ())
        for verdict in receive(verdicts, stamp.number):
            if verdict.stake in HARMLESS or verdict.request_id is None:
                gathered.append(verdict)
            elif verdict.step == stamp.number or is_running(scheduler, verdict.request_id):
                gathered.append(as_disagreement(verdict))
            elif verdict.action is not Action.OBSERVED and not self._is_closed(verdict):
                self._note(verdict.request_id, verdict, Outcome.CLAMPED)  # too late to fail it
        return gathered

    @staticmethod
    def join(stages: Iterable[Sequence[list[Verdict]]]) -> list[Verdict]:
        """Return a step's verdicts, given those of each rank of each pipeline stage."""
        return [verdict for ranks in stages for verdict in joined(ranks)]

    def note_recomputed(self, request_id: str, last_step: int) -> None:
        """Note that the scheduler discards a request's steps up to `last_step`, and runs it again.

        It is for a request that did nothing wrong, such as one that shares another's blocks.
        """
        self._recomputed[request_id] = last_step

    def tainted(self) -> list[str]:
        """Return the running requests whose new blocks must stay out of the prefix cache."""
        return [request_id for request_id, case in self.cases.items() if case.tainted]

    def before_delivery(self, verdicts: Iterable[Verdict], scheduler: Scheduler) -> None:
        """Fail the requests that have no valid token. It may raise a deliberate stop."""
        self._retry_failures(scheduler)
        for verdict in verdicts:
            request_id = verdict.request_id
            if verdict.action is Action.OBSERVED:
                self._crashes.last_unrepaired = verdict.step
            if request_id is None:
                if verdict.action is Action.RAISED:
                    raise _stop(verdict)
            elif not is_running(scheduler, request_id):
                self._note_past_end(request_id, verdict)
            elif self._is_of_a_discarded_step(request_id, verdict):
                continue
            elif self._is_set_aside(request_id, verdict):
                if verdict.stake is not Stake.CACHE and not self._is_closed(verdict):
                    self._note(request_id, verdict, Outcome.RECOMPUTED)
            elif verdict.stake is Stake.LATER_TOKEN or verdict.stake in HARMLESS:
                self._waiting.append(verdict)
                if verdict.needs_quarantine:
                    ask(scheduler, "evict", request_id)
            else:
                self._act(verdict, request_id, scheduler)
        for request_id, case in self.cases.items():
            if is_running(scheduler, request_id):
                case.quarantine(scheduler)

    def after_delivery(self, scheduler: Scheduler) -> None:
        """Act on the other verdicts, and record the outcomes of requests that have ended."""
        waiting, self._waiting = self._waiting, []
        for verdict in waiting:
            request_id = verdict.request_id or ""
            if self._is_of_a_discarded_step(request_id, verdict):
                continue
            reached_client = (
                verdict.stake is Stake.LATER_TOKEN
                and ask(scheduler, "delivered", request_id, default=sys.maxsize) > verdict.column
            )
            if reached_client or is_running(scheduler, request_id):
                self._act(verdict, request_id, scheduler)
            else:
                self._note_past_end(request_id, verdict)
        self._nans.weigh(self.cases, scheduler)
        for request_id, case in list(self.cases.items()):
            if case.retried_after is not None and not case.has_recovered:
                case.has_recovered = ask(scheduler, "delivered", request_id, default=0) > 0
            is_over = (case.outcome is Outcome.RAISED and case.has_recovered) or (
                case.outcome is Outcome.RECOMPUTED and not case.tainted
            )
            if is_over or not is_running(scheduler, request_id):
                self._end(request_id, case)

    def note_failed(self, request_id: str) -> None:
        """Note that the engine failed a request by a check of its own, whatever the policy."""
        if (case := self.cases.get(request_id)) is not None:
            case.outcome = Outcome.REQUEST_FAILED

    def crashed(self, error: BaseException, step: int, request_ids: Iterable[str] = ()) -> None:
        """Record the scheduler's death, if an id or an index was the reason."""
        self._crashes.record(error, step, request_ids)

    def _act(self, verdict: Verdict, request_id: str, scheduler: Scheduler) -> None:
        outcome = _OUTCOMES[verdict.action]
        if verdict.stake is Stake.DRAFT and outcome is Outcome.CLAMPED:
            outcome = Outcome.CONTINUED
        if verdict.stake is Stake.CACHE:
            outcome = Outcome.PAST_END
        elif verdict.saw_nan:
            case = self._note(request_id, verdict, Outcome.PAST_END)
            if self._nans.meet(verdict, case, scheduler):
                return
        case = self._note(request_id, verdict, outcome)
        case.had_nan |= verdict.saw_nan
        if verdict.stake is Stake.CACHE:
            case.tainted |= verdict.needs_quarantine
            case.quarantine(scheduler)
            return
        if verdict.action is Action.RAISED or case.outcome is Outcome.RAISED:
            self._close(request_id)
            raise _stop(case.verdict)
        if verdict.action is Action.OBSERVED:
            return
        case.tainted |= verdict.taints_cache
        case.quarantine(scheduler)
        if verdict.action is Action.FAILED:
            case.must_fail = True
            self._fail(request_id, case, scheduler)
        if verdict.saw_nan:
            self._nans.count(verdict, case)

    def _is_of_a_discarded_step(self, request_id: str, verdict: Verdict) -> bool:
        case = self.cases.get(request_id)
        return case is not None and (verdict.step or 0) <= (case.retried_after or -1)

    def _is_set_aside(self, request_id: str, verdict: Verdict) -> bool:
        is_discarded = (verdict.step or 0) <= self._recomputed.get(request_id, -1)
        return is_discarded and verdict.stake not in (Stake.DRAFT, Stake.PENALTY)

    def _end(self, request_id: str, case: Case) -> None:
        if case.outcome is Outcome.RECOVERED and not case.has_recovered:
            case.outcome = Outcome.CONTINUED  # its client left before the second try
        self._close(request_id)
        if case.outcome is Outcome.RAISED:
            raise _stop(case.verdict)

    def _fail(self, request_id: str, case: Case, scheduler: Scheduler) -> None:
        reason = STOP_REASON_PREFIX + case.verdict.describe()
        if ask(scheduler, "fail", request_id, reason, default=_RAISED) is not _RAISED:
            case.must_fail = False
            self._close(request_id)

    def _retry_failures(self, scheduler: Scheduler) -> None:
        for request_id, case in list(self.cases.items()):
            if case.must_fail and is_running(scheduler, request_id):
                self._fail(request_id, case, scheduler)

    def _note_past_end(self, request_id: str, verdict: Verdict) -> None:
        if not self._is_closed(verdict):
            self._note(request_id, verdict, Outcome.PAST_END)

    def _note(self, request_id: str, verdict: Verdict, outcome: Outcome) -> Case:
        case = self.cases.setdefault(request_id, Case(request_id, verdict, outcome))
        case.note(verdict, outcome)
        return case

    def _is_closed(self, verdict: Verdict) -> bool:
        return (shortened(verdict.request_id or ""), verdict.id_reuse) in self._closed

    def _close(self, request_id: str) -> None:
        case = self.cases.pop(request_id)
        verdict = case.verdict
        if verdict.stake is Stake.CACHE:
            if not (self._is_copy or verdict.is_internal):
                identity = verdict.identity()
                emit(Event.HIDDEN_STATES, Severity.NOTICE, action=verdict.action, **identity)
            return
        self._closed[shortened(request_id), verdict.id_reuse] = True
        if self._on_close is not None:
            self._on_close(request_id)
        if self._is_copy or verdict.is_internal:
            return
        emit(
            Event.OUTCOME,
            Severity.NOTICE if case.outcome in ONLY_A_NOTICE else Severity.FAULT,
            position=None if (verdict.position or 0) < 0 else verdict.position,
            value=verdict.value,
            bound=None if verdict.stake is Stake.STATE else verdict.bound,
            action=verdict.action,
            outcome=Outcome.UNKNOWN if case.must_fail else case.outcome,
            **verdict.identity(),
        )


def _stop(verdict: Verdict) -> InvalidTokenError:
    emit(Event.ENGINE_STOPPED, reason="assert", error=InvalidTokenError.__name__)
    return error_for(verdict)
