"""Joins records into incidents: all that happened to one request, or to one call."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator

from tokensan.tracer.read.entry import Batch, Entry, entry_of
from tokensan.tracer.read.history import History, Stop
from tokensan.tracer.read.outline import Case, Outline, is_hop, is_outside, likenesses
from tokensan.tracer.read.schema import seconds
from tokensan.tracer.read.spool import Spool
from tokensan.tracer.records import ABOUT_THE_RUN, Event, Record, Severity

QUIET_SECONDS = 1.0
_REMEMBERED_ROWS = 1 << 16  # of the cases whose outlines are kept for the next one like them


class Incident:
    """Its strings come from the trace as they are: pass them through `text.printable`.

    Records are loaded when they are first asked for, so counting incidents loads none.
    """

    def __init__(
        self, outline: Outline, held: dict[int, Entry], rows: range, load: Callable[[int], Entry]
    ) -> None:
        """`held` has the entries at hand, by place. `load` gets any other, by its row."""
        self.cause = outline.cause
        self.origin = outline.origin  # None if no hop is in the trace
        self.outcome = outline.outcome
        self.is_notice = outline.is_notice
        self.stop: Stop | None = None  # if the engine stopped while this was open
        self.resumed = False  # an IncidentTracker gave out an earlier part of this incident
        self.outline = outline
        self.rows = rows
        self._held, self._load = held, load
        self._hops: list[Record] | None = None

    @property
    def request_id(self) -> str | None:
        """None for a call."""
        if self.outline.named_by is None:
            return self._entry(self.outline.first).engine_request_id
        return self._entry(self.outline.named_by).request_id

    @property
    def value(self) -> int | None:
        """The first id out of range; None for a valid id from a broken row."""
        return self._entry(self.outline.first).value if self.outline.has_value else None

    @property
    def hops(self) -> list[Record]:
        """Oldest first, one for each rank that reported."""
        if self._hops is None:
            self._hops = [self._entry(place).record for place in self.outline.hops]
        return self._hops

    @property
    def more_hops(self) -> int:
        """Beyond `hops`."""
        return self.outline.more_hops

    @property
    def first(self) -> Record:
        """The origin's record, or failing that any: it has run_id, policy and the like."""
        return self._entry(self.outline.first).record

    @property
    def request(self) -> Record | None:
        """The `faulty_request` record."""
        return None if self.outline.request is None else self._entry(self.outline.request).record

    def concerns(self, name: str) -> bool:
        """Whether `name` is this request's id, the client's or the engine's, or was in a crash."""
        if self.origin == Event.CRASH:
            return name in (self.first.get("request_ids") or ())
        return name in (self.request_id, self._entry(self.outline.first).engine_request_id)

    def all_hops(self) -> Iterable[Entry]:
        """Every hop of an incident from a Trace, even of one too long to hold in memory."""
        if not self.outline.more_hops:
            return map(self._entry, self.outline.hops)
        of_notices = self.first.get("severity") == Severity.NOTICE
        return (entry for entry in map(self._load, self.rows) if is_hop(entry, of_notices))

    def look_for_a_stop(self, history: History, time_at: Callable[[int], float]) -> None:
        """`time_at` gives the time of the record at a place."""
        exposure = self.outline.exposure
        if exposure is not None and (stop := exposure.stop(history, time_at)):
            self.stop, self.outcome = stop, exposure.outcome

    def _entry(self, place: int) -> Entry:
        entry = self._held.get(place)
        if entry is None:
            entry = self._held[place] = self._load(self.rows[place])
        return entry


def is_out_of_range(hop: Record) -> bool:
    return is_outside(hop.get("value"), hop.get("bound"))


def _key(entry: Entry) -> tuple[object, ...] | None:
    request = entry.request_id if entry.engine_request_id is None else entry.engine_request_id
    if request is not None:
        return entry.run_id, False, request
    return None if entry.call_id is None else (entry.run_id, True, str(entry.call_id))


class Trace:
    """A stored trace. Iterating gives its incidents and notices, oldest first, one at a time."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        """Takes records in any order, and any number of them."""
        self.history = History()
        spool, alone = Spool(), itertools.count()
        for batch in batches:
            entries = [entry for entry in batch if entry.event not in ABOUT_THE_RUN]
            if len(entries) < len(batch):
                for entry in batch:
                    if entry.event in ABOUT_THE_RUN:
                        self.history.add(entry.record)
            # Only a key's hash is kept: a client chooses how long an id is.
            keys = [hash(_key(entry) or next(alone)) for entry in entries]
            spool.add(entries, keys, likenesses(entries))
        self._rows = spool.finish()

    def __iter__(self) -> Iterator[Incident]:
        return self.at(itertools.starmap(range, itertools.pairwise(self._rows.bounds)))

    def at(self, cases: Iterable[range]) -> Iterator[Incident]:
        """The incidents that have these `rows`."""
        # A flood is a few cases many times over, so each is worked out once.
        known: dict[bytes, list[Outline]] = {}
        room, history = _REMEMBERED_ROWS, self.history
        load, marks, times = self._rows.load, self._rows.marks, self._rows.times
        for rows in cases:
            likeness = marks[rows.start : rows.stop].tobytes()
            outlines, held = known.get(likeness), {}
            if outlines is None:
                case = Case(map(load, rows))
                outlines, held = case.outlines(), case.held
                if case.general:
                    room -= len(rows)
                    known[likeness] = outlines
                    if room < 0:
                        known, room = {}, _REMEMBERED_ROWS
            for outline in outlines:
                incident = Incident(outline, held, rows, load)
                if history.has_stops:
                    incident.look_for_a_stop(history, times[rows.start :].__getitem__)
                yield incident


class IncidentTracker:
    """Assembles incidents as their records arrive. Times are `time.monotonic()`'s."""

    def __init__(self, capacity: int = 4096) -> None:
        self.history = History()
        self._capacity = capacity
        self._open: OrderedDict[object, tuple[Case, float]] = OrderedDict()
        self._given_out: OrderedDict[object, None] = OrderedDict()
        self._closed: list[Incident] = []

    def add(self, record: Record, now: float | None = None) -> None:
        if record["event"] in ABOUT_THE_RUN:
            self.history.add(record)
            return
        entry = entry_of(record)
        key = _key(entry) or object()
        case = self._open.pop(key)[0] if key in self._open else Case()
        case.add(entry)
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
        for outline in case.outlines():
            incident = Incident(outline, case.held, range(case.count), case.held.__getitem__)
            incident.look_for_a_stop(self.history, lambda at: seconds(case.held[at].time) or 0)
            incident.resumed = resumed and not incident.is_notice
            self._closed.append(incident)
        if case.hops or not case.notices:
            self._given_out[key] = None
            if len(self._given_out) > 4 * self._capacity:
                self._given_out.popitem(last=False)
