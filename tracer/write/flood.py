"""Decides, in bounded memory, which records are written and which are only counted."""

import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from tokensan.tracer.records import ABOUT_THE_RUN, Event, Record, is_hop

INCIDENT_BURST, INCIDENTS_PER_SECOND = 1000, 10  # for each cause and first site
RECORDS_PER_SITE = 16  # within one incident
ECHO_BURST, ECHOES_PER_SECOND = 20, 1
REMEMBERED_INCIDENTS = 4096
_REMEMBERED_KINDS = 256  # causes and sites are open-ended: the hook API adds to both
_COUNTED_BY = ("event", "severity", "cause", "action", "policy", "outcome")


class Allowance:
    """A token bucket."""

    def __init__(self, burst: int, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._left, self._since = float(burst), time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._since) * self._per_second)
        self._since = now
        if self._left < 1:
            return False
        self._left -= 1
        return True


class Admission(NamedTuple):
    write: bool
    keep: bool = False  # through rotation
    echo: bool = False  # on stderr


@dataclass
class _Incident:
    written: bool
    kept: bool = False
    echoed: bool | None = None  # undecided until it has a line to show
    records: Counter[str] = field(default_factory=Counter)


class FloodGate:
    """Admits whole incidents, so that a chain in the trace never lacks a hop."""

    def __init__(self) -> None:
        self._incidents: LRUCache[Hashable, _Incident] = LRUCache(REMEMBERED_INCIDENTS)
        self._allowances: dict[Hashable, Allowance] = {}
        self._echoes = Allowance(ECHO_BURST, ECHOES_PER_SECOND)
        self._causes: set[str | None] = set()
        self._repeats: Counter[tuple[object, ...]] = Counter()

    def judge(self, record: Record) -> Admission:
        event = record["event"]
        if event in ABOUT_THE_RUN and event != Event.PROBE_ERROR:
            stopped = event == Event.ENGINE_STOPPED
            return Admission(True, event != Event.REPEATS, stopped and self._echoes.take())
        incident = self._incident(record)
        if record["cause"] not in self._causes and len(self._causes) < _REMEMBERED_KINDS:
            self._causes.add(record["cause"])
            incident.written = incident.kept = True
        incident.records[event] += 1
        if not incident.written or incident.records[event] > RECORDS_PER_SITE:
            self._repeats[tuple(record.get(name) for name in _COUNTED_BY)] += 1
            return Admission(False)
        return Admission(True, incident.kept, self._echo(incident, record))

    def take_repeats(self) -> list[Record]:
        """Return the fields of a `repeats_counted` record for each kind counted since last time."""
        repeats, self._repeats = self._repeats, Counter()
        names = ("site", "site_severity", *_COUNTED_BY[2:])
        return [dict(zip(names, kind, strict=True), count=n) for kind, n in repeats.items()]

    def _incident(self, record: Record) -> _Incident:
        key = incident_key(record)
        if key in self._incidents:
            return self._incidents[key]
        kind = (record["cause"], record["event"])
        if kind not in self._allowances and len(self._allowances) >= _REMEMBERED_KINDS:
            kind = (None, None)
        if kind not in self._allowances:
            self._allowances[kind] = Allowance(INCIDENT_BURST, INCIDENTS_PER_SECOND)
        incident = _Incident(written=self._allowances[kind].take())
        if key is not None:
            self._incidents[key] = incident
        return incident

    def _echo(self, incident: _Incident, record: Record) -> bool:
        """Return whether to print the record too: an incident's first hop, and its outcome.

        An engine's broken logits row is skipped. The hop after it has the same cause, and an id.
        """
        if record["event"] == Event.LOGITS and "site" not in record:
            return False
        is_outcome = record["event"] == Event.OUTCOME
        if incident.echoed is not None:
            return incident.echoed and is_outcome
        if is_outcome or is_hop(record):
            incident.echoed = self._echoes.take() or incident.kept
        return bool(incident.echoed)


def incident_key(record: Record) -> Hashable:
    """Return what one process's records of one incident have in common, or None."""
    for name in ("probe", "engine_request_id", "request_id", "call_id"):
        if record.get(name) is not None:
            return name, str(record[name]), record.get("id_reuse")
    return None
