"""Chooses the requests to audit, and records how each audit ends."""

import atexit
import threading
from collections import Counter
from typing import Any, NamedTuple

from tokensan.probes.diagnosis.audit.comparison import Mismatch
from tokensan.probes.guard.errors import InvalidTokenError
from tokensan.probes.guard.scheduling.ledger import STOP_REASON_PREFIX
from tokensan.tracer.policies import Stake, action_for
from tokensan.tracer.records import Action, Cause, Event, Outcome, Severity
from tokensan.tracer.settings import settings
from tokensan.tracer.text import shortened
from tokensan.tracer.write.switch import current_policy
from tokensan.tracer.write.writer import emit

REASON = (
    f"{STOP_REASON_PREFIX}its KV cache was not what its tokens give (cause {Cause.KV_MISMATCH})"
)
_SECONDS_BETWEEN_COUNTS = 2.0


class Audited(NamedTuple):
    """A request, as its records name it."""

    client_id: str
    request_id: str

    def identity(self) -> dict[str, Any]:
        ids = {"request_id": shortened(self.client_id), "engine_request_id": self.request_id}
        return {**ids, "cause": Cause.KV_MISMATCH}


class Audits:
    def __init__(self) -> None:
        self.share = settings().audit
        self._credit = 0.0
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()
        atexit.register(self._write_counts)

    @property
    def holds_replies(self) -> bool:
        """Whether each request's last output waits for its audit."""
        return self.share >= 1 and self.action is not Action.OBSERVED

    @property
    def action(self) -> Action:
        return action_for(current_policy(), Stake.STATE)

    def chooses(self, *, is_at_risk: bool) -> bool:
        """Return whether to audit a request that has ended. No random number is drawn.

        One that did not compute all its KV in one go is at risk, and gets the next turn. Others
        get only the turns that those have left.
        """
        self._credit += self.share
        is_chosen = self._credit >= (1 if is_at_risk or self.share >= 1 else 2)
        self._credit -= is_chosen
        return is_chosen

    def count(self, result: str) -> None:
        """Count an audit as "passed" or "skipped"."""
        with self._lock:
            if not self._counts:
                timer = threading.Timer(_SECONDS_BETWEEN_COUNTS, self._write_counts)
                timer.daemon = True
                timer.start()
            self._counts[result] += 1

    def record(self, request: Audited, found: Mismatch, **known: Any) -> None:
        """Record a mismatch. `known` has its `block`, `source`, `owner` or a better `kind`."""
        mismatch = found._asdict() | {"source": None, "owner": None} | known
        del mismatch["copy_at"]
        mismatch["owner"] = mismatch["owner"] and shortened(mismatch["owner"])
        fields = {"action": self.action, "policy": current_policy(), **request.identity()}
        emit(Event.KV_MISMATCH, Severity.FAULT, kv_mismatch=mismatch, **fields)

    def note_retry(self, request: Audited) -> None:
        emit(Event.RETRY, **request.identity())

    def end(self, request: Audited, outcome: Outcome) -> None:
        emit(
            Event.OUTCOME, Severity.FAULT, action=self.action, outcome=outcome, **request.identity()
        )

    def end_unhealed(self, request: Audited, *, is_held: bool) -> bool:
        """Record a mismatch's outcome, and return whether to fail the reply. `assert` raises."""
        if self.action is Action.RAISED:
            self.end(request, Outcome.RAISED)
            emit(Event.ENGINE_STOPPED, reason="assert", error=InvalidTokenError.__name__)
            text = f"the KV cache of request {request.client_id!r} is not what its tokens give"
            raise InvalidTokenError(text, request_id=request.client_id, site=Event.KV_MISMATCH)
        fails = is_held and self.action is Action.FAILED
        self.end(request, Outcome.REQUEST_FAILED if fails else Outcome.OBSERVED)
        return fails

    def _write_counts(self) -> None:
        with self._lock:
            counts, self._counts = self._counts, Counter()
        if counts:
            emit(Event.AUDITS, passed=counts["passed"], skipped=counts["skipped"])
