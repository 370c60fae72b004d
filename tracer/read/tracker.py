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
        self._given_out: LRUCache[object, bool] = LRUCache(4 * capacity)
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

    def flush(self) -> list[Incident]:
        """Return all the remaining incidents, ended or not."""
        return self.closed(math.inf)

    def _close(self, owner: object) -> None:
        records, _ = self._open.pop(owner)
        resumed = owner in self._given_out
        for incident in incidents_of(records, self.history):
            if resumed and not incident.hops:
                continue  # a request that went on has ended, and its incident was told long ago
            incident.resumed = resumed and not incident.is_notice
            self._closed.append(incident)
            if not incident.is_notice:
                self._given_out[owner] = True
