"""Decides, in bounded memory, which records are written and which are only counted."""

import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachetools import LRUCache

from tokensan.tracer.records import (
    ABOUT_THE_RUN,
    ONLY_A_NOTICE,
    Cause,
    Event,
    Record,
    is_hop,
)

INCIDENT_BURST, INCIDENTS_PER_SECOND = 1000, 10  # for each cause and first site
# Any caller can bring these about at will. Their allowance follows the trace's cap and takes an
# hour to refill, so that a flood of them is counted long before it fills the trace.
CALLERS_MISTAKES = (
    *(Cause.ALL_MASKED_LOGITS, Cause.PARAMETER_OVERFLOW, Cause.CALLER_SUPPLIED),
    *(Cause.POSITION_OVERFLOW, Cause.MULTIMODAL_MARKER, Cause.BEYOND_TOKENIZER),
)
_CAP_BYTES_PER_MISTAKE, _FEWEST_MISTAKES = 64_000, 4
RECORDS_PER_SITE = 16  # within one incident
ECHO_BURST, ECHOES_PER_SECOND = 20, 1
_REMEMBERED_INCIDENTS = 4096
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

    def __init__(self, max_bytes: int = INCIDENT_BURST * _CAP_BYTES_PER_MISTAKE) -> None:
        self._mistakes = max(_FEWEST_MISTAKES, max_bytes // _CAP_BYTES_PER_MISTAKE)
        self._incidents: LRUCache[Hashable, _Incident] = incident_memory()
        self._allowances: dict[Hashable, Allowance] = {}
        self._echoes = Allowance(ECHO_BURST, ECHOES_PER_SECOND)
        self._origin_echoes = Allowance(ECHO_BURST, ECHOES_PER_SECOND)
        self._causes: set[str | None] = set()
        self._repeats: Counter[tuple[object, ...]] = Counter()
        self._unwritten_calls: Counter[tuple[object, ...]] = Counter()

    def judge(self, record: Record) -> Admission:
        event = record["event"]
        if event in ABOUT_THE_RUN and event != Event.PROBE_ERROR:
            stopped = event == Event.ENGINE_STOPPED
            is_a_count = event in (Event.REPEATS, Event.AUDITS)
            return Admission(True, not is_a_count, stopped and self._echoes.take())
        incident = self._incident(record)
        if record["cause"] not in self._causes and len(self._causes) < _REMEMBERED_KINDS:
            self._causes.add(record["cause"])
            incident.written = incident.kept = True
        incident.records[event] += 1
        if not incident.written or incident.records[event] > RECORDS_PER_SITE:
            kind = tuple(record.get(name) for name in _COUNTED_BY)
            self._repeats[kind] += 1
            if record.get("call_id") and is_hop(record) and incident.records.total() == 1:
                self._unwritten_calls[kind] += 1
            return Admission(False)
        return Admission(True, incident.kept, self._echo(incident, record))

    def take_repeats(self) -> list[Record]:
        """Return the fields of a `repeats_counted` record for each kind counted since last time."""
        repeats, self._repeats = self._repeats, Counter()
        calls, self._unwritten_calls = self._unwritten_calls, Counter()
        names = ("site", "site_severity", *_COUNTED_BY[2:])
        return [
            dict(zip(names, kind, strict=True), count=count, calls=calls[kind])
            for kind, count in repeats.items()
        ]

    def _incident(self, record: Record) -> _Incident:
        key = incident_key(record)
        if key in self._incidents:
            return self._incidents[key]
        kind = (record["cause"], record["event"])
        if kind not in self._allowances and len(self._allowances) >= _REMEMBERED_KINDS:
            kind = (None, None)
        if kind not in self._allowances:
            self._allowances[kind] = self._new_allowance(kind[0])
        incident = _Incident(written=self._allowances[kind].take())
        if key is not None:
            self._incidents[key] = incident
        return incident

    def _new_allowance(self, cause: str | None) -> Allowance:
        if cause not in CALLERS_MISTAKES:
            return Allowance(INCIDENT_BURST, INCIDENTS_PER_SECOND)
        return Allowance(self._mistakes, self._mistakes / 3600)

    def _echo(self, incident: _Incident, record: Record) -> bool:
        """Return whether to print the record too: an incident's first hop, origin and outcome.

        An engine's broken logits row is skipped. The hop after it has the same cause, and an id.
        """
        if record["event"] == Event.LOGITS and "site" not in record:
            return False
        if record["event"] == Event.NAN_ORIGIN:  # a flood of other faults must not hide it
            return self._origin_echoes.take() or bool(incident.echoed)
        is_outcome = record["event"] == Event.OUTCOME
        if incident.echoed is not None:
            return incident.echoed and is_outcome
        if is_outcome or is_hop(record):
            incident.echoed = self._echoes.take() or incident.kept
        return bool(incident.echoed)


def incidents_counted(repeats: Record) -> int:
    """Return how many requests and calls a `repeats_counted` record stands for."""
    if repeats.get("site") == Event.OUTCOME:
        return int(repeats.get("count") or 0) * (repeats.get("outcome") not in ONLY_A_NOTICE)
    return int(repeats.get("calls") or 0)


def incident_memory() -> "LRUCache[Hashable, Any]":
    """Return a mapping for `incident_key`s, which forgets the incident that is quiet longest."""
    return LRUCache(_REMEMBERED_INCIDENTS)


def incident_key(record: Record) -> Hashable:
    """Return what a run's records of one incident have in common, or None."""
    for name in ("probe", "engine_request_id", "request_id", "call_id"):
        if record.get(name) is not None:
            return name, str(record[name]), record.get("id_reuse")
    return None
