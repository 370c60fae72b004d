"""Assembles the incidents of a trace that is still being written."""

import math
import time
from collections import OrderedDict

from cachetools import LRUCache

from tokensan.tracer.read.history import History
from tokensan.tracer.read.incidents import Incident, incidents_of, is_being_retried, owner_of
from tokensan.tracer.records import ABOUT_THE_RUN, Cause, Event, Record

QUIET_SECONDS = 1.0


class IncidentTracker:
    """Takes records as they arrive, in bounded memory. Times are `time.monotonic()`'s."""

    def __init__(self, capacity: int = 4096) -> None:
        self.history = History()
        self._capacity = capacity
        self._open: OrderedDict[object, tuple[list[Record], float]] = OrderedDict()
        self._given_out: LRUCache[object, bool] = LRUCache(4 * capacity)  # false for a notice
        self._closed: list[Incident] = []

    def add(self, record: Record, now: float | None = None) -> None:
        if record["event"] in ABOUT_THE_RUN:
            self.history.add(record)
            return
        owner = owner_of(record) or object()
        records, _ = self._open.pop(owner, ([], 0))
        records.append(record)
        self._open[owner] = (records, time.monotonic() if now is None else now)
        # A NaN's origin may come a step after its outcome.
        is_over = record["event"] == Event.OUTCOME and record["cause"] != Cause.NAN_LOGITS
        if is_over or len(records) >= self._capacity:
            self._close(owner)
        elif len(self._open) > self._capacity:
            self._close(next(iter(self._open)))

    def closed(self, now: float | None = None) -> list[Incident]:
        """Return the incidents that have ended, or have been quiet for a second."""
        now = time.monotonic() if now is None else now
        while self._open:
            owner, (records, last_heard) = next(iter(self._open.items()))
            if now - last_heard < QUIET_SECONDS:
                break
            if is_being_retried(records) and now < math.inf:
                self._open[owner] = (self._open.pop(owner)[0], now)
            else:
                self._close(owner)
        closed, self._closed = self._closed, []
        return closed

    def under_way(self, record: Record) -> Incident | None:
        """Return the incident of `record` as it stands, if its request is being computed again.

        Such an incident closes only when its request ends, which may take minutes.
        """
        records, _ = self._open.get(owner_of(record), ([], 0))
        found = incidents_of(records, self.history) if is_being_retried(records) else []
        return next((each for each in found if not each.is_notice), None)

    def flush(self) -> list[Incident]:
        """Return all the remaining incidents, ended or not."""
        return self.closed(math.inf)

    def _close(self, owner: object) -> None:
        records, _ = self._open.pop(owner)
        is_known, resumed = owner in self._given_out, self._given_out.get(owner, False)
        for incident in incidents_of(records, self.history):
            if resumed and not (incident.hops or incident.birth):
                continue  # a request that went on has ended, and its incident was told long ago
            if is_known and not (resumed or incident.hops or incident.ending):
                continue  # the late origin of what was only a notice
            incident.resumed = resumed and not incident.is_notice
            self._closed.append(incident)
            self._given_out[owner] = self._given_out.get(owner, False) or not incident.is_notice
