"""The scheduler's side of the guard. Workers repair and report; here a request's fate is decided.

A verdict on a request's only token is acted on before the step's tokens are handed out. The rest
wait until after, since the request may end before the bad id and so never have needed it.
"""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from tokensan.probes.errors import InvalidTokenError, contained, stop_engine
from tokensan.probes.guard.crashes import CrashLog
from tokensan.probes.guard.sites import Verdict
from tokensan.tracer.policies import HARMLESS, Stake
from tokensan.tracer.records import Action, Cause, Event, Outcome, Severity
from tokensan.tracer.settings import settings
from tokensan.tracer.write.writer import emit

STOP_REASON_PREFIX = "tokensan: "
BREAKER_SECONDS = 60.0
_REMEMBERED_REQUESTS = 4096

_WORST_LAST = [
    Outcome.PAST_END,
    Outcome.CONTINUED,
    Outcome.OBSERVED,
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


class Scheduler(Protocol):
    """What an adapter does for the ledger during one step's output."""

    def is_running(self, request_id: str) -> bool: ...

    def delivered(self, request_id: str) -> int:
        """How many tokens of this step the request took."""

    def evict(self, request_id: str) -> None:
        """Take its blocks out of the prefix cache, also those that this step goes on to add."""

    def fail(self, request_id: str, reason: str) -> None:
        """End it with finish reason `error`; none of this step's tokens reach it."""


@dataclass
class _Case:
    verdict: Verdict  # the one that decided the outcome
    outcome: Outcome
    tainted: bool = False
    had_nan: bool = False


class Ledger:
    def __init__(self) -> None:
        self.cases: dict[str, _Case] = {}  # running requests that have had a verdict
        self._closed: dict[str, None] = {}
        self._waiting: list[Verdict] = []
        self._nan_times: deque[float] = deque(maxlen=max(settings().breaker, 1))
        self._crashes = CrashLog()

    def tainted(self) -> list[str]:
        return [request_id for request_id, case in self.cases.items() if case.tainted]

    def before_delivery(self, verdicts: Iterable[Verdict], scheduler: Scheduler) -> None:
        """May raise `InvalidTokenError` or `EngineStopped`, as `after_delivery` may."""
        for verdict in verdicts:
            if verdict.action is Action.OBSERVED:
                self._crashes.last_unrepaired = verdict.step
            if verdict.request_id is None:
                if verdict.action is Action.RAISED:
                    raise _stop(verdict)
            elif not scheduler.is_running(verdict.request_id):
                self._note(verdict, Outcome.PAST_END)
            elif verdict.stake is Stake.LATER_TOKEN or verdict.stake in HARMLESS:
                self._waiting.append(verdict)
                if verdict.taints_cache and verdict.action is not Action.OBSERVED:
                    _evict(scheduler, verdict.request_id)
            else:
                self._act(verdict, verdict.request_id, scheduler)
        for request_id in self.tainted():
            if scheduler.is_running(request_id):
                _evict(scheduler, request_id)

    def after_delivery(self, scheduler: Scheduler) -> None:
        waiting, self._waiting = self._waiting, []
        for verdict in waiting:
            request_id = verdict.request_id or ""
            reached_client = (
                verdict.stake is Stake.LATER_TOKEN
                and scheduler.delivered(request_id) > verdict.column
            )
            if scheduler.is_running(request_id) or reached_client:
                self._act(verdict, request_id, scheduler)
            else:
                self._note(verdict, Outcome.PAST_END)
        for request_id in [each for each in self.cases if not scheduler.is_running(each)]:
            self._close(request_id)

    def note_too_late(self, verdict: Verdict) -> None:
        """A verdict that should have failed its request came after the request had finished."""
        if verdict.request_id not in self._closed:
            self._note(verdict, Outcome.CLAMPED)

    def note_failed(self, request_id: str) -> None:
        """The engine failed the request by a check of its own, whatever the policy would allow."""
        if (case := self.cases.get(request_id)) is not None:
            case.outcome = Outcome.REQUEST_FAILED

    def crashed(self, error: BaseException, step: int, request_ids: Iterable[str] = ()) -> None:
        """Record the scheduler's death, if an id or an index was the reason."""
        self._crashes.record(error, step, request_ids)

    def _act(self, verdict: Verdict, request_id: str, scheduler: Scheduler) -> None:
        outcome = _OUTCOMES[verdict.action]
        if verdict.stake is Stake.DRAFT and outcome is Outcome.CLAMPED:
            outcome = Outcome.CONTINUED
        case = self._note(verdict, outcome)
        if case is None:
            return
        if verdict.action is Action.RAISED:
            self._close(request_id)
            raise _stop(verdict)
        if verdict.action is Action.OBSERVED:
            return
        case.tainted |= verdict.taints_cache
        if verdict.action is Action.FAILED:
            if case.tainted:
                _evict(scheduler, request_id)
            self._close(request_id)
            reason = STOP_REASON_PREFIX + verdict.describe()
            contained("the failing of a request", scheduler.fail)(request_id, reason)
        if verdict.cause is Cause.NAN_LOGITS and not case.had_nan:
            case.had_nan = True
            self._count_towards_breaker()

    def _note(self, verdict: Verdict, outcome: Outcome) -> _Case | None:
        request_id = verdict.request_id
        if request_id is None or (outcome is Outcome.PAST_END and request_id in self._closed):
            return None
        case = self.cases.setdefault(request_id, _Case(verdict, outcome))
        if _WORST_LAST.index(outcome) > _WORST_LAST.index(case.outcome):
            case.verdict, case.outcome = verdict, outcome
        return case

    def _close(self, request_id: str) -> None:
        case = self.cases.pop(request_id)
        self._closed[request_id] = None
        if len(self._closed) > _REMEMBERED_REQUESTS:
            del self._closed[next(iter(self._closed))]
        verdict = case.verdict
        emit(
            Event.OUTCOME,
            Severity.NOTICE if case.outcome is Outcome.PAST_END else Severity.FAULT,
            request_id=verdict.client_id,
            engine_request_id=request_id,
            step=verdict.step,
            position=None if (verdict.position or 0) < 0 else verdict.position,
            value=verdict.value,
            bound=verdict.bound,
            cause=verdict.cause,
            action=verdict.action,
            outcome=case.outcome,
        )

    def _count_towards_breaker(self) -> None:
        """Containment must not hide a broken GPU behind a green health check."""
        limit = settings().breaker
        now = time.monotonic()
        self._nan_times.append(now)
        if len(self._nan_times) == limit and now - self._nan_times[0] <= BREAKER_SECONDS:
            raise stop_engine(
                "breaker", f"{limit} requests had NaN logits within a minute (TOKENSAN_BREAKER)"
            )


def _evict(scheduler: Scheduler, request_id: str) -> None:
    """An error here must not keep this request, or the step's others, from being failed."""
    contained("the eviction of a request's blocks", scheduler.evict)(request_id)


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
