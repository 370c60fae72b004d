"""Joins records into incidents: all that happened to one request, or to one call."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from tokensan.tracer.read.history import History, Stop
from tokensan.tracer.read.request_ids import is_known_as, vllm_request_id
from tokensan.tracer.read.schema import seconds
from tokensan.tracer.records import (
    ABOUT_A_REQUEST,
    ABOUT_THE_RUN,
    ONLY_A_NOTICE,
    Action,
    Cause,
    Event,
    Outcome,
    Record,
    Severity,
)

_CALL_SECONDS = 5.0  # a stop any later has nothing to do with a call
_BY_A_STOP = (Outcome.RAISED, Outcome.ENGINE_STOPPED)
# The other records hold for a whole run.
_PASSING = (Event.REPEATS, Event.PROBE_ERROR, Event.POLICY_SWITCH, Event.HEALTH, Event.AUDITS)
_UNREPAIRED = (Action.OBSERVED, Action.RAISED)
# With no outcome record, the gravest action decides.
_OUTCOME_OF_ACTION = {
    Action.RAISED: Outcome.RAISED,
    Action.FAILED: Outcome.REQUEST_FAILED,
    Action.CLAMPED: Outcome.CLAMPED,
    Action.OBSERVED: Outcome.OBSERVED,
    Action.DROPPED: Outcome.CONTINUED,
    Action.SUBSTITUTED: Outcome.CONTINUED,
}


class Incident:
    """Its strings come from the trace as they are: pass them through `text.printable`."""

    def __init__(
        self,
        hops: list[Record],
        request: Record | None,
        ending: Record | None,
        birth: Record | None = None,
    ) -> None:
        if len({hop["host"] for hop in hops}) > 1 and all(hop["step"] is not None for hop in hops):
            hops = sorted(hops, key=lambda hop: hop["step"])  # hosts' clocks may differ
        self.hops = hops  # oldest first, one for each rank that reported
        self.request = request  # the `faulty_request` record
        self.ending = ending  # the `request_outcome` record
        self.birth = birth  # the `nan_origin` record
        self._records = records = [*hops, *filter(None, (request, birth, ending))]
        bad = next(filter(is_out_of_range, hops), None)
        self.first = bad or records[0]  # the origin's record, or failing that any
        of_notices = bool(hops) and hops[0]["severity"] == Severity.NOTICE
        # None for a valid id from a broken logits row.
        self.value: int | None = self.first["value"] if bad or of_notices else None
        self.origin: str | None = self.first["event"] if hops else None
        # A harmless repair may come before the fault that decided the outcome.
        deciding = [ending] if ending and self.first["action"] == Action.SUBSTITUTED else []
        causes = (each["cause"] for each in (*deciding, *records) if each["cause"] != Cause.UNKNOWN)
        self.cause: str = next(filter(None, causes), Cause.UNKNOWN.value)
        names = (each["request_id"] for each in records if each["request_id"] is not None)
        self.request_id: str | None = next(names, self.first["engine_request_id"])  # or a call
        self.outcome: str = (ending and ending.get("outcome")) or _outcome_of(hops)
        self.is_notice = of_notices or self.outcome in ONLY_A_NOTICE
        self.time = seconds(self.first["time"])
        self.stop: Stop | None = None  # if the engine stopped while this was open
        self.was_retried = False
        self.setup: Record = {}  # what is known of its server's facts and tokensan's settings
        self.resumed = False  # an IncidentTracker gave out an earlier part of this incident

    @property
    def vllm_request_id(self) -> str | None:
        """The request's id in vLLM's own spans, if its engine is vLLM."""
        return vllm_request_id(self.request_id, self.first["engine_request_id"])

    def detail(self, name: str) -> Any:
        """Return a field from the first of its records that has it, or None."""
        return next((each[name] for each in self._records if each.get(name) is not None), None)

    def concerns(self, name: str) -> bool:
        """Return whether `name` is this request's id, or that of a request in this crash."""
        recorded = (
            (self.first.get("request_ids") or ())
            if self.origin == Event.CRASH
            else (self.request_id, self.first["engine_request_id"], self.vllm_request_id)
        )
        return any(is_known_as(each, name) for each in recorded if isinstance(each, str))

    def look_for_a_stop(self, history: History) -> None:
        """End the incident by the next stop of its engine, if nothing else ended it."""
        recorded = self.ending and self.ending.get("outcome")
        if self.is_notice or (recorded and recorded not in _BY_A_STOP):
            return
        opened, last = self._records[0], self._records[-1]
        stop = history.stop_after(self.first["run_id"], seconds(opened["time"]) or 0)
        if stop is None:
            return
        is_soon = stop.time - (seconds(last["time"]) or 0) < _CALL_SECONDS
        if self.request_id is not None or (is_soon and last["action"] in _UNREPAIRED):
            self.stop, self.outcome = stop, recorded or Outcome.ENGINE_STOPPED.value


def is_out_of_range(hop: Record) -> bool:
    value, bound = hop.get("value"), hop.get("bound")
    return value is not None and (bound is None or not 0 <= value < bound)


def owner_of(record: Record) -> Hashable | None:
    """Return what the records of one request, or one call, have in common."""
    request = record["engine_request_id"]
    if (request := record["request_id"] if request is None else request) is not None:
        return record["run_id"], request, record.get("id_reuse") or 0
    return None if record.get("call_id") is None else (record["run_id"], str(record["call_id"]))


def incidents_of(records: list[Record], history: History) -> list[Incident]:
    """Return one owner's incidents: one for its faults, and another for its notices."""
    hops = [each for each in records if each["event"] not in ABOUT_A_REQUEST]
    faults = [hop for hop in hops if hop["severity"] != Severity.NOTICE]
    notices = [hop for hop in hops if hop["severity"] == Severity.NOTICE]
    request = next((each for each in records if each["event"] == Event.REQUEST), None)
    endings = [each for each in records if each["event"] == Event.OUTCOME]
    real_endings = [each for each in endings if each.get("outcome") not in ONLY_A_NOTICE]
    real_endings.sort(key=lambda each: each.get("outcome") == Outcome.RECOVERED)  # not for long
    ending = next(iter(real_endings + endings[::-1]), None)
    births = [each for each in records if each["event"] == Event.NAN_ORIGIN]
    birth = min(births, key=precedence, default=None)
    is_told = faults or (not notices and (request or ending or birth))
    found = [Incident(faults, request, ending, birth)] if is_told else []
    if found:
        found[0].was_retried = any(each["event"] == Event.RETRY for each in records)
    if found and is_being_retried(records):
        found[0].outcome = Outcome.UNKNOWN.value
    if notices:
        found.append(Incident(notices, request, None if faults else ending))
        if _outcome_of(faults) == Outcome.REQUEST_FAILED:
            found[-1].outcome = Outcome.PAST_END.value  # steps that were in flight when it failed
    run = history.runs.get(records[0]["run_id"])
    for incident in found:
        incident.look_for_a_stop(history)
        incident.setup = run.setup_of(records) if run else {}
    return found


def precedence(birth: Record) -> tuple[bool, int]:
    """Return a key that is lowest for the `nan_origin` record that counts.

    One that names no module gives way. A later pipeline stage only sees the NaN arrive.
    """
    return bool((birth.get("nan_origin") or {}).get("missing")), birth.get("first_layer") or 0


def is_being_retried(records: list[Record]) -> bool:
    events = {each["event"] for each in records}
    return Event.RETRY in events and Event.OUTCOME not in events


def _outcome_of(hops: list[Record]) -> str:
    actions = {hop["action"] for hop in hops}
    outcomes = (outcome for action, outcome in _OUTCOME_OF_ACTION.items() if action in actions)
    return next(outcomes, Outcome.UNKNOWN).value


class Trace:
    """A stored trace. Iterating gives its incidents and notices, oldest first."""

    def __init__(
        self, records: Iterable[Record], since: float = -math.inf, until: float = math.inf
    ) -> None:
        """Take records in any order. Only what happened from `since` to `until` is given out."""
        self._since, self._until = since, until
        self.history = History()
        self.history.window = (since, until)
        self.run_records: list[Record] = []
        self._by_owner: dict[Hashable, list[Record]] = {}
        timed, time, alone = [], 0.0, itertools.count()
        for record in records:
            time = seconds(record["time"]) or time  # with no time, a record keeps its place
            timed.append((time, record))
        for time, record in sorted(timed, key=lambda pair: pair[0]):
            self.history.last_heard[record["run_id"]] = time
            if record["event"] in ABOUT_THE_RUN:
                self.run_records.append(record)
                if since <= time <= until or record["event"] not in _PASSING:
                    self.history.add(record)
            else:
                self.history.with_findings.add(record["run_id"])
                self._by_owner.setdefault(owner_of(record) or next(alone), []).append(record)

    def __iter__(self) -> Iterator[Incident]:
        for records in self._by_owner.values():
            for incident in incidents_of(records, self.history):
                if incident.time is None or self._since <= incident.time <= self._until:
                    yield incident
