"""Works out what the records of one request, or one call, amount to."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tokensan.tracer.read.entry import Batch, Entry
from tokensan.tracer.read.history import History, Stop
from tokensan.tracer.records import Action, Cause, Event, Outcome, Severity

_HOPS_PER_SITE = 256  # held for one incident: sixteen ranks' worth of what the writer admits
_MAX_SITES = 64
_CALL_SECONDS = 5.0  # a stop any later has nothing to do with a call

# Plain strings, since looking up an enum's member costs more than the comparison it serves.
_REQUEST, _OUTCOME, _NOTICE = Event.REQUEST.value, Event.OUTCOME.value, Severity.NOTICE.value
_UNKNOWN, _PAST_END = Cause.UNKNOWN.value, Outcome.PAST_END.value
_STOPPED = Outcome.ENGINE_STOPPED.value
_BY_A_STOP = (Outcome.RAISED.value, _STOPPED)
_UNREPAIRED = (Action.OBSERVED.value, Action.RAISED.value)
# With no outcome record, the gravest action decides.
_OUTCOME_OF_ACTION = {
    Action.RAISED.value: Outcome.RAISED.value,
    Action.FAILED.value: Outcome.REQUEST_FAILED.value,
    Action.CLAMPED.value: Outcome.CLAMPED.value,
    Action.OBSERVED.value: Outcome.OBSERVED.value,
    Action.DROPPED.value: Outcome.CONTINUED.value,
    Action.SUBSTITUTED.value: Outcome.CONTINUED.value,
}


class Exposure(NamedTuple):
    """An incident that a stop of its engine would end. Whether one did is a matter of times."""

    run_id: str | None
    opened: int  # a place
    call_made: int | None  # a place; None for a request
    outcome: str  # if one did

    def stop(self, history: History, time_at: Callable[[int], float]) -> Stop | None:
        stop = history.stop_after(self.run_id, time_at(self.opened))
        if stop is None or self.call_made is None:
            return stop
        return stop if stop.time - time_at(self.call_made) < _CALL_SECONDS else None


@dataclass(slots=True)
class Outline:
    """An incident without its records, which it names by their places in the case."""

    cause: str
    origin: str | None
    outcome: str
    is_notice: bool
    hops: list[int]
    more_hops: int
    first: int
    has_value: bool  # whether the value of `first` is the incident's
    named_by: int | None  # the first with a `request_id`
    request: int | None
    has_ending: bool
    exposure: Exposure | None


def likenesses(entries: Batch) -> list[int]:
    """Cases whose records are alike, one by one, have the same outlines if they are `general`.

    So all that `Case` reads of a record must be here, or make the case not general.
    """
    return [
        hash(
            (
                entry.event,
                entry.severity,
                entry.cause,
                entry.action,
                entry.outcome,
                entry.host,
                entry.run_id,
                entry.request_id is None,
                entry.engine_request_id is None,
                is_outside(entry.value, entry.bound),
            )
        )
        for entry in entries
    ]


def is_outside(value: int | None, bound: int | None) -> bool:
    return value is not None and (bound is None or not 0 <= value < bound)


def is_hop(entry: Entry, of_notices: bool) -> bool:
    return entry.event not in (_REQUEST, _OUTCOME) and (entry.severity == _NOTICE) == of_notices


class Case:
    """The records that share a key, in bounded memory."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.held: dict[int, Entry] = {}  # by place
        self.hops: list[int] = []
        self.notices: list[int] = []
        self.request: int | None = None
        self.ending: int | None = None
        self.general = True  # until the steps have a say in an outline
        self.count = 0
        self._sites: dict[tuple[str, bool], int] = {}
        self._left_out = [0, 0]  # faults and notices
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        event, place = entry.event, self.count
        self.count += 1
        if event == _REQUEST:
            if self.request is not None:
                return
            self.request = place
        elif event == _OUTCOME:
            if self.ending is not None:
                if self.held[self.ending].outcome != _PAST_END:
                    return
                del self.held[self.ending]
            self.ending = place
        else:
            is_notice = entry.severity == _NOTICE
            held = self._sites.get((event, is_notice), 0)
            if held >= _HOPS_PER_SITE or (not held and len(self._sites) >= _MAX_SITES):
                self._left_out[is_notice] += 1
                return
            self._sites[event, is_notice] = held + 1
            (self.notices if is_notice else self.hops).append(place)
        self.held[place] = entry

    def outlines(self) -> list[Outline]:
        """A request's faults are one incident, and its notices another."""
        found = []
        if self.hops or not self.notices:
            found.append(self._outline(self.hops, False))
        if self.notices:
            found.append(self._outline(self.notices, True))
        return found

    def _outline(self, hops: list[int], of_notices: bool) -> Outline:
        held = self.held
        if len(hops) > 1:
            self._correct_for_clocks(hops)
        ending = None if of_notices and self.hops else self.ending
        places = hops + [place for place in (self.request, ending) if place is not None]
        cause, named_by, bad = _UNKNOWN, None, None
        for place in places:
            if cause == _UNKNOWN:
                cause = held[place].cause or _UNKNOWN
            if named_by is None and held[place].request_id is not None:
                named_by = place
        for place in hops:
            if is_outside(held[place].value, held[place].bound):
                bad = place
                break
        first = places[0] if bad is None else bad
        outcome = None if ending is None else held[ending].outcome
        exposure = None
        if not of_notices and (not outcome or outcome in _BY_A_STOP):
            is_call = named_by is None and held[first].engine_request_id is None
            if not is_call or held[places[-1]].action in _UNREPAIRED:
                call_made = places[-1] if is_call else None
                exposure = Exposure(held[first].run_id, places[0], call_made, outcome or _STOPPED)
        if of_notices and self._outcome_of(self.hops) == Outcome.REQUEST_FAILED:
            outcome = _PAST_END  # steps that were in flight when the request failed
        return Outline(
            cause=cause,
            origin=held[first].event if hops else None,
            outcome=outcome or self._outcome_of(hops),
            is_notice=of_notices or outcome == _PAST_END,
            hops=hops,
            more_hops=self._left_out[of_notices],
            first=first,
            has_value=of_notices or bad is not None,
            named_by=named_by,
            request=self.request,
            has_ending=ending is not None,
            exposure=exposure,
        )

    def _correct_for_clocks(self, hops: list[int]) -> None:
        """Hosts agree on the step, if not on the time."""
        if len({self.held[place].host for place in hops}) > 1:
            self.general = False
            steps = {place: step for place in hops if (step := self.held[place].step) is not None}
            if len(steps) == len(hops):
                hops.sort(key=steps.__getitem__)

    def _outcome_of(self, hops: list[int]) -> str:
        actions = {self.held[place].action for place in hops}
        for action, outcome in _OUTCOME_OF_ACTION.items():
            if action in actions:
                return outcome
        return Outcome.UNKNOWN.value
