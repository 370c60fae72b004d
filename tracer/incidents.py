"""Joins records into incidents: all that happened to one request, or to one call."""

import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tokensan.tracer.history import History, Stop
from tokensan.tracer.records import ABOUT_THE_RUN, Action, Cause, Event, Outcome, Record, Severity
from tokensan.tracer.schema import seconds
from tokensan.tracer.spool import Spool

QUIET_SECONDS = 1.0
_HOPS_PER_SITE = 256  # held for one incident: sixteen ranks' worth of what the writer admits
_MAX_SITES = 64
_CALL_SECONDS = 5.0  # a stop any later has nothing to do with a call

# Plain strings, since looking up an enum's member costs more than the comparison it serves.
_REQUEST, _OUTCOME, _NOTICE = Event.REQUEST.value, Event.OUTCOME.value, Severity.NOTICE.value
_UNKNOWN, _PAST_END = Cause.UNKNOWN.value, Outcome.PAST_END.value
_BY_A_STOP = (Outcome.RAISED.value, Outcome.ENGINE_STOPPED.value)
# With no outcome record, the gravest action decides.
_OUTCOME_OF_ACTION = {
    Action.RAISED.value: Outcome.RAISED.value,
    Action.FAILED.value: Outcome.REQUEST_FAILED.value,
    Action.CLAMPED.value: Outcome.CLAMPED.value,
    Action.OBSERVED.value: Outcome.OBSERVED.value,
    Action.DROPPED.value: Outcome.CONTINUED.value,
    Action.SUBSTITUTED.value: Outcome.CONTINUED.value,
}


@dataclass(slots=True)
class Incident:
    """Its strings come from the trace as they are: pass them through `text.printable`."""

    request_id: str | None  # None for a call
    value: int | None  # the first id out of range; None for a valid id from a broken row
    cause: str
    origin: str | None  # None if no hop is in the trace
    outcome: str
    hops: list[Record]  # oldest first, one for each rank that reported
    first: Record  # the origin's record, or failing that any: it has run_id, policy and the like
    request: Record | None = None  # `faulty_request`
    ending: Record | None = None  # `request_outcome`
    stop: Stop | None = None  # if the engine stopped while this was open
    is_notice: bool = False
    more_hops: int = 0  # beyond `hops`; `Trace.all_hops` has them
    resumed: bool = False  # an IncidentTracker gave out an earlier part of this incident
    number: int = 0  # in its Trace

    def concerns(self, name: str) -> bool:
        """Whether `name` is this request's id, the client's or the engine's."""
        return name in (self.request_id, self.first.get("engine_request_id"))


def is_out_of_range(hop: Record) -> bool:
    value, bound = hop.get("value"), hop.get("bound")
    return value is not None and (bound is None or not 0 <= value < bound)


def _key(record: Record) -> tuple[object, ...] | None:
    for name in ("engine_request_id", "request_id", "call_id"):
        if record.get(name) is not None:
            return record.get("run_id"), name == "call_id", str(record[name])
    return None


class _Case:
    """The records that share a key, in bounded memory."""

    __slots__ = ("ending", "hops", "left_out", "notices", "request", "sites")

    def __init__(self) -> None:
        self.hops: list[Record] = []
        self.notices: list[Record] = []
        self.request: Record | None = None
        self.ending: Record | None = None
        self.sites: dict[tuple[str, bool], int] = {}
        self.left_out = [0, 0]  # faults and notices

    def add(self, record: Record) -> None:
        event = record["event"]
        if event == _REQUEST:
            self.request = self.request or record
        elif event == _OUTCOME:
            if self.ending is None or self.ending.get("outcome") == _PAST_END:
                self.ending = record
        else:
            is_notice = record.get("severity") == _NOTICE
            held = self.sites.get((event, is_notice), 0)
            if held >= _HOPS_PER_SITE or (not held and len(self.sites) >= _MAX_SITES):
                self.left_out[is_notice] += 1
            else:
                self.sites[event, is_notice] = held + 1
                (self.notices if is_notice else self.hops).append(record)

    def incidents(self, history: History) -> list[Incident]:
        """A request's faults are one incident, and its notices another."""
        found = []
        if self.hops or not self.notices:
            found.append(self._incident(self.hops, False, history))
        if self.notices:
            found.append(self._incident(self.notices, True, history))
        return found

    def _incident(self, hops: list[Record], of_notices: bool, history: History) -> Incident:
        if len(hops) > 1:
            _correct_for_clocks(hops)
        ending = None if of_notices and self.hops else self.ending
        records = [*hops, *filter(None, (self.request, ending))]
        bad = next(filter(is_out_of_range, hops), None)
        first = bad or records[0]
        cause, request_id = _UNKNOWN, None
        for record in records:
            if cause == _UNKNOWN:
                cause = record.get("cause") or _UNKNOWN
            if request_id is None:
                request_id = record.get("request_id")
        if request_id is None:
            request_id = first.get("engine_request_id")
        outcome = ending and ending.get("outcome")
        stop = None
        if history.has_stops and not of_notices and (not outcome or outcome in _BY_A_STOP):
            stop = _fatal_stop(records, request_id is None, history)
        if of_notices and _outcome_of(self.hops) == Outcome.REQUEST_FAILED:
            outcome = _PAST_END  # steps that were in flight when the request failed
        if not outcome:
            outcome = Outcome.ENGINE_STOPPED.value if stop else _outcome_of(hops)
        value = first.get("value") if bad or of_notices else None
        origin = first["event"] if hops else None
        incident = Incident(request_id, value, cause, origin, str(outcome), hops, first)
        incident.request, incident.ending, incident.stop = self.request, ending, stop
        incident.is_notice = of_notices or outcome == _PAST_END
        incident.more_hops = self.left_out[of_notices]
        return incident


def _correct_for_clocks(hops: list[Record]) -> None:
    """Hosts agree on the step, if not on the time."""
    if len({hop.get("host") for hop in hops}) > 1 and all(h.get("step") is not None for h in hops):
        hops.sort(key=lambda hop: hop["step"])


def _fatal_stop(records: list[Record], is_call: bool, history: History) -> Stop | None:
    stop = history.stop_after(records[0])
    if stop is None or not is_call:
        return stop
    last = records[-1]
    unrepaired = last.get("action") in (Action.OBSERVED, Action.RAISED)
    return stop if unrepaired and stop.time - (seconds(last) or 0) < _CALL_SECONDS else None


def _outcome_of(hops: list[Record]) -> str:
    actions = {hop.get("action") for hop in hops}
    for action, outcome in _OUTCOME_OF_ACTION.items():
        if action in actions:
            return outcome
    return Outcome.UNKNOWN.value


class Trace:
    """A stored trace. Iterating gives its incidents and notices, oldest first, one at a time."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.history = History()
        self._spool = Spool()
        for record in records:
            if record["event"] in ABOUT_THE_RUN:
                self.history.add(record)
            else:
                key = _key(record)  # only its hash is kept: a client chooses how long an id is
                self._spool.add(key and hash(key), record)
        self._order = self._spool.finish()

    def __iter__(self) -> Iterator[Incident]:
        for number in self._order:
            yield from self.numbered(number)

    def numbered(self, number: int) -> list[Incident]:
        """The incident with this `number`, and the notice of the same request."""
        case = _Case()
        for record in self._spool.records(number):
            case.add(record)
        incidents = case.incidents(self.history)
        for incident in incidents:
            incident.number = number
        return incidents

    def all_hops(self, incident: Incident) -> Iterator[Record]:
        """Every hop, even of an incident too long to hold in memory."""
        of_notices = incident.first.get("severity") == _NOTICE
        for record in self._spool.records(incident.number):
            is_hop = record["event"] not in (_REQUEST, _OUTCOME)
            if is_hop and (record.get("severity") == _NOTICE) == of_notices:
                yield record


def assemble(records: Iterable[Record]) -> Trace:
    """Takes records in any order, and any number of them."""
    return Trace(records)


class IncidentTracker:
    """Assembles incidents as their records arrive. Times are `time.monotonic()`'s."""

    def __init__(self, capacity: int = 4096) -> None:
        self.history = History()
        self._capacity = capacity
        self._open: OrderedDict[object, tuple[_Case, float]] = OrderedDict()
        self._given_out: OrderedDict[object, None] = OrderedDict()
        self._closed: list[Incident] = []

    def add(self, record: Record, now: float | None = None) -> None:
        if record["event"] in ABOUT_THE_RUN:
            self.history.add(record)
            return
        key = _key(record) or object()
        case = self._open.pop(key)[0] if key in self._open else _Case()
        case.add(record)
        self._open[key] = (case, time.monotonic() if now is None else now)
        if case.ending is not None:
            self._close(key)
        elif len(self._open) > self._capacity:
            self._close(next(iter(self._open)))

    def closed(self, now: float | None = None) -> list[Incident]:
        """Hands over what has ended, or has been quiet for a second."""
        now = time.monotonic() if now is None else now
        while self._open:
            key, (_, last_heard) = next(iter(self._open.items()))
            if now - last_heard < QUIET_SECONDS:
                break
            self._close(key)
        closed, self._closed = self._closed, []
        return closed

    def flush(self) -> list[Incident]:
        """Hands over everything, ended or not."""
        return self.closed(float("inf"))

    def _close(self, key: object) -> None:
        case, _ = self._open.pop(key)
        resumed = key in self._given_out
        if resumed and not (case.hops or case.notices):
            return  # a request that went on has ended, and its incident was told long ago
        for incident in case.incidents(self.history):
            incident.resumed = resumed and not incident.is_notice
            self._closed.append(incident)
        if case.hops or not case.notices:
            self._given_out[key] = None
            if len(self._given_out) > 4 * self._capacity:
                self._given_out.popitem(last=False)
