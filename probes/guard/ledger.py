"""The scheduler's side of the guard: workers repair and report, and the ledger ends requests.

A verdict on a request's only token is acted on before the step's tokens are handed out. The rest
wait until after, since the request may end before the bad id and so never have needed it.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from tokensan.probes.breaker import Breaker, Progress
from tokensan.probes.errors import InvalidTokenError, contained
from tokensan.probes.guard.crashes import CrashLog
from tokensan.probes.guard.ranks.agreement import as_disagreement, joined
from tokensan.probes.guard.ranks.other_ranks import OtherRanks
from tokensan.probes.guard.sites import Stamp, Verdict
from tokensan.probes.scheduler import Scheduler
from tokensan.tracer.policies import HARMLESS, Stake
from tokensan.tracer.records import ONLY_A_NOTICE, Action, Event, Outcome, Severity
from tokensan.tracer.settings import settings
from tokensan.tracer.text import shortened
from tokensan.tracer.write.flood import Allowance
from tokensan.tracer.write.switch import current_policy
from tokensan.tracer.write.writer import emit

STOP_REASON_PREFIX = "tokensan: "
_REMEMBERED_REQUESTS = 4096
EXAMINATION_BURST, EXAMINATIONS_PER_SECOND = 12, 0.5  # each one holds up the other requests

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
_OUTCOMES = {
    Action.OBSERVED: Outcome.OBSERVED,
    Action.CLAMPED: Outcome.CLAMPED,
    Action.DROPPED: Outcome.CONTINUED,
    Action.SUBSTITUTED: Outcome.CONTINUED,
    Action.FAILED: Outcome.REQUEST_FAILED,
    Action.RAISED: Outcome.RAISED,
}


@dataclass
class _Case:
    verdict: Verdict  # the one that decided the outcome
    outcome: Outcome
    tainted: bool = False
    had_nan: bool = False
    is_examined: bool = False
    is_counted: bool = False  # by the breaker
    must_fail: bool = False  # and `Scheduler.fail` has not succeeded yet
    retried_after: int | None = None  # the last step of its first try, while the second is open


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
        self.cases: dict[str, _Case] = {}  # running requests that have had a verdict
        self.steps = 0  # stamped so far
        self._closed: LRUCache[tuple[str | None, int], bool] = LRUCache(_REMEMBERED_REQUESTS)
        self._waiting: list[Verdict] = []
        self._retried: LRUCache[tuple[str, int], bool] = LRUCache(_REMEMBERED_REQUESTS)
        self._recomputed: LRUCache[str, int] = LRUCache(_REMEMBERED_REQUESTS)  # up to which step
        self._examinations = Allowance(EXAMINATION_BURST, EXAMINATIONS_PER_SECOND)
        self._breaker = Breaker(settings().breaker)
        self._crashes = CrashLog()
        self._other_ranks = OtherRanks() if other_ranks else None
        self._on_close = on_close
        self._is_copy = is_copy

    @property
    def is_idle(self) -> bool:
        """Whether a step with no verdicts can do without `before_delivery` and `after_delivery`."""
        return not (self.cases or self._breaker.suspects)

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
            elif verdict.step == stamp.number or _is_running(scheduler, verdict.request_id):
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
            elif not _is_running(scheduler, request_id):
                self._note_past_end(request_id, verdict)
            elif self._is_of_a_discarded_step(request_id, verdict):
                continue
            elif self._is_set_aside(request_id, verdict):
                if verdict.stake is not Stake.CACHE and not self._is_closed(verdict):
                    self._note(request_id, verdict, Outcome.RECOMPUTED)
            elif verdict.stake is Stake.LATER_TOKEN or verdict.stake in HARMLESS:
                self._waiting.append(verdict)
                if verdict.needs_quarantine:
                    _ask(scheduler, "evict", request_id)
            else:
                self._act(verdict, request_id, scheduler)
        for request_id, case in self.cases.items():
            if _is_running(scheduler, request_id):
                _quarantine(request_id, case, scheduler)

    def after_delivery(self, scheduler: Scheduler) -> None:
        """Act on the other verdicts, and record the outcomes of requests that have ended."""
        waiting, self._waiting = self._waiting, []
        for verdict in waiting:
            request_id = verdict.request_id or ""
            if self._is_of_a_discarded_step(request_id, verdict):
                continue
            reached_client = (
                verdict.stake is Stake.LATER_TOKEN
                and _ask(scheduler, "delivered", request_id, default=sys.maxsize) > verdict.column
            )
            if reached_client or _is_running(scheduler, request_id):
                self._act(verdict, request_id, scheduler)
            else:
                self._note_past_end(request_id, verdict)
        if self._breaker.suspects:
            served = _offer(scheduler, "progress") or ()
            self._breaker.weigh(Progress(*each) for each in served if each[0] not in self.cases)
        for request_id, case in list(self.cases.items()):
            is_retried = case.retried_after is not None
            has_recovered = is_retried and _ask(scheduler, "delivered", request_id, default=0) > 0
            is_over = has_recovered or (case.outcome is Outcome.RECOMPUTED and not case.tainted)
            if is_over or not _is_running(scheduler, request_id):
                self._end(request_id, case, has_recovered)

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
        elif verdict.saw_nan and self._meet_nan(verdict, request_id, scheduler):
            return
        case = self._note(request_id, verdict, outcome)
        case.had_nan |= verdict.saw_nan
        if verdict.stake is Stake.CACHE:
            case.tainted |= verdict.needs_quarantine
            _quarantine(request_id, case, scheduler)
            return
        if verdict.action is Action.RAISED or case.outcome is Outcome.RAISED:
            self._close(request_id)
            raise _stop(case.verdict)
        if verdict.action is Action.OBSERVED:
            return
        case.tainted |= verdict.taints_cache
        _quarantine(request_id, case, scheduler)
        if verdict.action is Action.FAILED:
            case.must_fail, case.retried_after = True, None
            self._fail(request_id, case, scheduler)
        if verdict.saw_nan and not (case.is_counted or verdict.is_internal):
            case.is_counted = True
            self._breaker.count(verdict)

    def _meet_nan(self, verdict: Verdict, request_id: str, scheduler: Scheduler) -> bool:
        """Start the search for the origin. Return whether the request is being computed again."""
        case = self._note(request_id, verdict, Outcome.PAST_END)
        key, awaits_origin = (shortened(request_id), verdict.id_reuse), False
        is_due = settings().nan_origin and not (case.is_examined or verdict.is_internal)
        if is_due and self._may_examine(scheduler):
            awaits_origin = _offer(scheduler, "examine", request_id, verdict)
        case.had_nan = case.is_examined = True
        if verdict.action is Action.RAISED:
            wants_retry = awaits_origin  # only so that the engine lives for another step
        else:
            wants_retry = verdict.action is Action.FAILED and (
                settings().recover or _offer(scheduler, "shares_poison", request_id)
            )
        if not wants_retry or case.must_fail or key in self._retried:
            return False
        case.tainted = True
        _quarantine(request_id, case, scheduler)
        case.retried_after = _offer(scheduler, "retry", request_id)
        if case.retried_after is None:
            return False
        self._retried[key], case.tainted = True, False
        if verdict.action is Action.RAISED:
            self._note(request_id, verdict, Outcome.RAISED)
        else:
            self._note(request_id, verdict, Outcome.RECOVERED)
            if not (self._is_copy or verdict.is_internal):
                emit(Event.RETRY, **verdict.identity())
        return True

    def _may_examine(self, scheduler: Scheduler) -> bool:
        may = _offer(scheduler, "num_requests") == 1 or self._examinations.take()
        # The ration goes by the clock, and an examination needs every rank.
        return may if (agreed := _offer(scheduler, "all_ranks_agree", may)) is None else agreed

    def _is_of_a_discarded_step(self, request_id: str, verdict: Verdict) -> bool:
        case = self.cases.get(request_id)
        return case is not None and (verdict.step or 0) <= (case.retried_after or -1)

    def _is_set_aside(self, request_id: str, verdict: Verdict) -> bool:
        is_discarded = (verdict.step or 0) <= self._recomputed.get(request_id, -1)
        return is_discarded and verdict.stake not in (Stake.DRAFT, Stake.PENALTY)

    def _end(self, request_id: str, case: _Case, has_recovered: bool) -> None:
        if case.outcome is Outcome.RECOVERED and not has_recovered:
            case.outcome = Outcome.CONTINUED  # its client left before the second try
        self._close(request_id)
        if case.outcome is Outcome.RAISED:
            raise _stop(case.verdict)

    def _fail(self, request_id: str, case: _Case, scheduler: Scheduler) -> None:
        reason = STOP_REASON_PREFIX + case.verdict.describe()
        if _ask(scheduler, "fail", request_id, reason, default=_RAISED) is not _RAISED:
            case.must_fail = False
            self._close(request_id)

    def _retry_failures(self, scheduler: Scheduler) -> None:
        for request_id, case in list(self.cases.items()):
            if case.must_fail and _is_running(scheduler, request_id):
                self._fail(request_id, case, scheduler)

    def _note_past_end(self, request_id: str, verdict: Verdict) -> None:
        if not self._is_closed(verdict):
            self._note(request_id, verdict, Outcome.PAST_END)

    def _note(self, request_id: str, verdict: Verdict, outcome: Outcome) -> _Case:
        case = self.cases.setdefault(request_id, _Case(verdict, outcome))
        is_worse = _WORST_LAST.index(outcome) > _WORST_LAST.index(case.outcome)
        if is_worse or case.verdict.stake is Stake.CACHE:
            case.verdict, case.outcome = verdict, outcome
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
        if self._on_close is not None and case.outcome is not Outcome.RECOVERED:
            self._on_close(request_id)
        if self._is_copy or verdict.is_internal:
            return
        emit(
            Event.OUTCOME,
            Severity.NOTICE if case.outcome in ONLY_A_NOTICE else Severity.FAULT,
            position=None if (verdict.position or 0) < 0 else verdict.position,
            value=verdict.value,
            bound=verdict.bound,
            action=verdict.action,
            outcome=Outcome.UNKNOWN if case.must_fail else case.outcome,
            **verdict.identity(),
        )


def _quarantine(request_id: str, case: _Case, scheduler: Scheduler) -> None:
    """Keep a tainted request's blocks from every other request."""
    if case.tainted:
        _ask(scheduler, "evict", request_id)
        if case.had_nan:
            _offer(scheduler, "scrub", request_id)


_RAISED = object()


def _ask(scheduler: Scheduler, method: str, *arguments: Any, default: Any = None) -> Any:
    """Call the scheduler. Its error must not keep this request, or others, from being failed."""
    call = contained(
        f"the scheduler's {method}", lambda: getattr(scheduler, method)(*arguments), default
    )
    return call()


def _offer(scheduler: Scheduler, method: str, *arguments: Any) -> Any:
    """Call a method that the scheduler need not have."""
    return _ask(scheduler, method, *arguments) if hasattr(scheduler, method) else None


def _is_running(scheduler: Scheduler, request_id: str) -> bool:
    return bool(_ask(scheduler, "is_running", request_id, default=True))


def error_for(verdict: Verdict) -> InvalidTokenError:
    return InvalidTokenError(
        verdict.describe(),
        value=verdict.value,
        bound=verdict.bound,
        request_id=verdict.client_id,
        site=verdict.site,
        origin=verdict.origin,
    )


def _stop(verdict: Verdict) -> InvalidTokenError:
    emit(Event.ENGINE_STOPPED, reason="assert", error=InvalidTokenError.__name__)
    return error_for(verdict)
