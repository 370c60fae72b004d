"""What follows a NaN: a search for its origin, one second try, and in the end the breaker."""

from collections.abc import Mapping

from tokensan.probes.guard.scheduling.breaker import Breaker, Progress
from tokensan.probes.guard.scheduling.case import Case
from tokensan.probes.guard.scheduling.port import Scheduler, offer
from tokensan.probes.guard.verdict import Verdict
from tokensan.tracer.records import Action, Event, Outcome
from tokensan.tracer.settings import settings
from tokensan.tracer.write.writer import emit


class Nans:
    def __init__(self, *, records: bool) -> None:
        self.breaker = Breaker(settings().breaker)
        self._records = records

    def meet(self, verdict: Verdict, case: Case, scheduler: Scheduler) -> bool:
        """Start the search for the origin. Return whether the request is being computed again."""
        request_id, awaits_origin = case.request_id, False
        is_due = settings().nan_origin and not (case.is_examined or verdict.is_internal)
        if is_due and not self.breaker.is_due:
            awaits_origin = offer(scheduler, "examine", request_id, verdict)
        case.had_nan = case.is_examined = True
        if verdict.action is Action.RAISED:
            wants_retry = awaits_origin  # only so that the engine lives until the origin is found
        else:
            wants_retry = verdict.action is Action.FAILED and (
                settings().recover or offer(scheduler, "shares_poison", request_id)
            )
        is_first_try = case.retried_after is None and not case.must_fail
        return bool(wants_retry and is_first_try and self._retry(verdict, case, scheduler))

    def count(self, verdict: Verdict, case: Case) -> None:
        """Count a request towards the breaker, once."""
        if not (case.is_counted or verdict.is_internal):
            case.is_counted = True
            self.breaker.count(verdict)

    def weigh(self, cases: Mapping[str, Case], scheduler: Scheduler) -> None:
        """Show the breaker the healthy requests of a step. It may raise a deliberate stop."""
        if self.breaker.suspects:
            faulty = {
                each for each, case in cases.items() if case.is_counted or not case.has_recovered
            }
            served = offer(scheduler, "progress") or ()
            self.breaker.weigh(Progress(*each) for each in served if each[0] not in faulty)
            if self.breaker.is_due and not offer(scheduler, "is_examining"):
                raise self.breaker.stop()

    def _retry(self, verdict: Verdict, case: Case, scheduler: Scheduler) -> bool:
        case.tainted = True
        case.quarantine(scheduler)
        case.retried_after = offer(scheduler, "retry", case.request_id)
        if case.retried_after is None:
            return False
        case.tainted = False
        if verdict.action is Action.RAISED:
            case.note(verdict, Outcome.RAISED)
        else:
            case.note(verdict, Outcome.RECOVERED)
            if self._records and not verdict.is_internal:
                emit(Event.RETRY, **verdict.identity())
        return True
