"""Chooses the requests to audit, decides what becomes of their replies, and records that."""

import atexit
import enum
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tokensan.probes.diagnosis.audit.comparison import Mismatch, Result
from tokensan.probes.guard.errors import InvalidTokenError
from tokensan.probes.guard.scheduling.ledger import STOP_REASON_PREFIX
from tokensan.tracer.policies import Policy, Stake, action_for
from tokensan.tracer.records import Action, Cause, Event, Outcome, Severity
from tokensan.tracer.settings import settings
from tokensan.tracer.text import shortened
from tokensan.tracer.write.switch import current_policy
from tokensan.tracer.write.writer import emit

WHAT = "the KV audit"
REASON = f"{STOP_REASON_PREFIX}its KV cache did not pass the audit (cause {Cause.KV_MISMATCH})"
_SECONDS_BETWEEN_COUNTS = 2.0
_WAITING_TOKENS = 1 << 16  # whose copies are kept at once, unless replies wait for them


class Audited(NamedTuple):
    """An engine's request, with the names that its records give it."""

    client_id: str
    request_id: str
    request: Any = None

    def identity(self) -> dict[str, Any]:
        ids = {"request_id": shortened(self.client_id), "engine_request_id": self.request_id}
        return {**ids, "cause": Cause.KV_MISMATCH}


class Fate(enum.Enum):
    """What becomes of an audited request's reply."""

    SENT = enum.auto()
    FAILED = enum.auto()
    COMPUTED_AGAIN = enum.auto()


class Audits:
    def __init__(
        self, policy: Callable[[], Policy] = current_policy, *, records: bool = True
    ) -> None:
        """Where each rank has its own, they must agree on `policy`, and only one `records`."""
        self.share = settings().audit
        self.suspects: weakref.WeakSet[Any] = weakref.WeakSet()  # requests that hold wrong KV
        self._second_tries: set[str] = set()  # by the engine's id
        self._policy, self._records = policy, records
        self._credit = 0.0
        self._counts: Counter[str] = Counter()
        self._largest_error = 0.0
        self._lock = threading.Lock()
        atexit.register(self._write_counts)

    @property
    def holds_replies(self) -> bool:
        """Whether each request's last output waits for its audit."""
        return self.share >= 1 and self.action is not Action.OBSERVED

    @property
    def action(self) -> Action:
        return action_for(self._policy(), Stake.STATE)

    def is_suspect(self, request: Any, request_id: str) -> bool:
        """Return whether a request is audited whatever the share."""
        return request in self.suspects or request_id in self._second_tries

    def must_wait(self, request: Any, request_id: str) -> bool:
        """Return whether a request's last output waits for its audit."""
        return self.holds_replies or self.is_suspect(request, request_id)

    def chooses(self, *, is_at_risk: bool, waiting: Iterable[int] = ()) -> bool:
        """Return whether to audit a request that has ended. No random number is drawn.

        One that did not compute all its KV in one go is at risk, and gets the next turn. Others
        get only the turns that those have left. `waiting` has the lengths of the open audits.
        """
        self._credit += self.share
        if self._credit < (1 if is_at_risk or self.share >= 1 else 2):
            return False
        self._credit -= 1
        if is_crowded := not self.holds_replies and sum(waiting) > _WAITING_TOKENS:
            self._count(None)
        return not is_crowded

    def fate(
        self, request: Audited, result: Result, *, is_held: bool, can_start_over: bool
    ) -> Fate:
        """Decide on a reply. It can start over if its client has seen none of it."""
        if not is_held or self.action is not Action.FAILED:
            return Fate.SENT
        if result is None and request.request in self.suspects:
            return Fate.FAILED  # not started over: whatever ended its audit may need an idle engine
        if not isinstance(result, Mismatch):
            return Fate.SENT
        is_first_try = request.request_id not in self._second_tries
        may_heal = can_start_over and settings().recover and is_first_try
        return Fate.COMPUTED_AGAIN if may_heal else Fate.FAILED

    def record(self, request: Audited, result: Result, fate: Fate, **known: Any) -> None:
        """Record how an audit has ended. Under `assert`, a mismatch raises.

        `known` has a mismatch's `block`, `source`, `owner` or a better `kind`.
        """
        mismatch: dict[str, Any] = dict.fromkeys([*Mismatch._fields, "source", "owner"])
        if isinstance(result, Mismatch):
            mismatch |= result._asdict() | known
            mismatch["owner"] = mismatch["owner"] and shortened(mismatch["owner"])
        else:
            self._count(result and result.error)
            if fate is Fate.SENT:
                self.end_second_try(request, Outcome.RECOVERED if result else Outcome.CONTINUED)
                return
            mismatch["unchecked"] = True
        del mismatch["copy_at"]
        self._emit(Event.KV_MISMATCH, request, kv_mismatch=mismatch, policy=self._policy())
        if fate is Fate.COMPUTED_AGAIN:
            self._second_tries.add(request.request_id)
            if self._records:
                emit(Event.RETRY, **request.identity())
            return
        self._second_tries.discard(request.request_id)
        if self.action is Action.RAISED:
            self._emit(Event.OUTCOME, request, outcome=Outcome.RAISED)
            emit(Event.ENGINE_STOPPED, reason="assert", error=InvalidTokenError.__name__)
            text = f"the KV cache of request {request.client_id!r} is not what its tokens give"
            raise InvalidTokenError(text, request_id=request.client_id, site=Event.KV_MISMATCH)
        outcome = Outcome.REQUEST_FAILED if fate is Fate.FAILED else Outcome.OBSERVED
        self._emit(Event.OUTCOME, request, outcome=outcome)

    def end_second_try(self, request: Audited, outcome: Outcome) -> None:
        """Record the outcome of a request that has ended, if it was computed again."""
        if request.request_id in self._second_tries:
            self._second_tries.remove(request.request_id)
            self._emit(Event.OUTCOME, request, outcome=outcome)

    def _emit(self, event: Event, request: Audited, **fields: Any) -> None:
        if self._records:
            emit(event, Severity.FAULT, action=self.action, **request.identity(), **fields)

    def _count(self, error: float | None) -> None:
        """Count an audit as passed with this error, or as skipped."""
        if not self._records:
            return
        with self._lock:
            if not self._counts:
                timer = threading.Timer(_SECONDS_BETWEEN_COUNTS, self._write_counts)
                timer.daemon = True
                timer.start()
            self._counts["skipped" if error is None else "passed"] += 1
            self._largest_error = max(self._largest_error, error or 0)

    def _write_counts(self) -> None:
        with self._lock:
            counts, self._counts = self._counts, Counter()
            error, self._largest_error = round(self._largest_error, 3), 0.0
        if counts:
            passed, skipped = counts["passed"], counts["skipped"]
            emit(Event.AUDITS, passed=passed, skipped=skipped, largest_error=error)
