"""What a trace says about its runs, as opposed to their requests."""

import bisect
import math
import operator
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tokensan.tracer import codec
from tokensan.tracer.read.schema import seconds
from tokensan.tracer.records import AUDIT_RESULTS, Cause, Event, Record, Severity
from tokensan.tracer.write.flood import incidents_counted

_REMEMBERED = 1000  # of each kind of detail; counts stay exact
_WHAT_PROBES_SAY = ("adapter", "model", "mode", "policy", "attached", "missing", "unguarded")
_time_of = operator.attrgetter("time")


class Stop(NamedTuple):
    time: float
    reason: str | None
    error: str | None


@dataclass(slots=True)
class Start:
    """One start of a run. A run's id may be used again, or on several hosts."""

    run_id: str | None
    host: str | None
    pid: int | None
    time: float
    end: float | None = None


@dataclass(slots=True)
class Run:
    versions: dict[str, object] = field(default_factory=dict)
    model: str | None = None
    hosts: set[str] = field(default_factory=set)
    adapters: set[str] = field(default_factory=set)  # those that attached
    stops: list[Stop] = field(default_factory=list)  # oldest first
    starts: list[Start] = field(default_factory=list)  # likewise
    servers: list[Record] = field(default_factory=list)  # `server_facts` records
    settings: list[Record] = field(default_factory=list)  # those of each start

    def setup_of(self, records: list[Record]) -> Record:
        """Return the facts and settings of the server that wrote `records`.

        A run may have several servers. Where it is not known which it was, only what they all
        agree on is returned.
        """
        writers = {(each["host"], each["pid"]) for each in records}
        own = [each for each in self.servers if (each["host"], each["pid"]) in writers]
        setups = [
            (each.get("settings") or {}) | (each.get("server") or {})
            for each in own or self.servers
        ]
        first, *others = setups or self.settings or [{}]
        return {
            name: value
            for name, value in first.items()
            if all(other.get(name) == value for other in others)
        }


class History:
    def __init__(self) -> None:
        self.runs: dict[str | None, Run] = {}
        self.started = 0  # runs whose start is in the trace, as it is not in a log
        self.probes: dict[bytes, Record] = {}  # one for all ranks and runs that say the same
        self.probe_hosts: defaultdict[bytes, set[str]] = defaultdict(set)  # by the key in `probes`
        self.last_heard: dict[str | None, float] = {}  # by run; only of a stored trace
        self.with_findings: set[str | None] = set()  # likewise
        self.window = (-math.inf, math.inf)
        self.deleted: list[Record] = []  # what rotation removed, for each folder
        self.switches: dict[tuple[str | None, str | None], None] = {}  # from and to
        self.probe_errors: Counter[tuple[str | None, str | None]] = Counter()  # probe and error
        self.health_failures = 0  # how often a server was found broken for everyone
        self.audits: Counter[str] = Counter()  # those that "passed", and those "skipped"
        self.largest_audit_error = 0.0  # among those that passed
        # What a flood left unwritten:
        self.repeated_faults: Counter[tuple[str, str]] = Counter()  # hops, by cause and site
        self.repeated_notices = 0
        self.repeated_requests = 0

    def add(self, record: Record) -> None:
        event = record["event"]
        if event == Event.REPEATS:
            self._add_repeats(record)
        elif event == Event.PROBE_ERROR:
            self.probe_errors[record.get("probe"), record.get("error")] += 1
        elif event == Event.DELETED:
            self.deleted.append(record)
        elif event == Event.HEALTH:
            self.health_failures += record.get("healthy") is False
        elif event == Event.AUDITS:
            self.audits.update({name: record.get(name) or 0 for name in AUDIT_RESULTS})
            error = record.get("largest_error") or 0.0
            self.largest_audit_error = max(self.largest_audit_error, error)
        elif event == Event.POLICY_SWITCH:
            self.switches[record.get("previous"), record.get("policy")] = None
        elif event == Event.ENGINE_STOPPED:
            stops = self._run(record).stops
            if len(stops) < _REMEMBERED:
                time = seconds(record.get("time")) or 0
                stop = Stop(time, record.get("reason"), record.get("error"))
                bisect.insort(stops, stop, key=_time_of)
        elif event == Event.SERVER:
            if len(servers := self._run(record).servers) < _REMEMBERED:
                servers.append(record)
        elif event == Event.RUN_END:
            self._add_end(record)
        elif event in (Event.RUN_START, Event.PROBES):
            run = self._run(record)
            if event == Event.RUN_START:
                run_id, host, pid = map(record.get, ("run_id", "host", "pid"))
                run.starts.append(Start(run_id, host, pid, seconds(record.get("time")) or 0))
                if (given := record.get("settings") or {}) not in run.settings[:_REMEMBERED]:
                    run.settings.append(given)
            elif record.get("attached"):
                run.adapters.add(str(record.get("adapter")))
            run.versions.update(record.get("versions") or {})
            run.model = record.get("model") or run.model
            self.started += event == Event.RUN_START
            run.hosts.update(filter(None, [record.get("host")]))
            if event == Event.PROBES and len(self.probes) < _REMEMBERED:
                key = codec.encode([*map(record.get, _WHAT_PROBES_SAY)])
                self.probes.setdefault(key, record)
                self.probe_hosts[key].update(filter(None, [record.get("host")]))

    @property
    def has_failed_probes(self) -> bool:
        return bool(self.probe_errors) or any(each.get("missing") for each in self.probes.values())

    def stop_after(self, run_id: str | None, time: float) -> Stop | None:
        """Return the first time that the run lost an engine, from `time` on."""
        run = self.runs.get(run_id)
        if run is None or not run.stops:
            return None
        later = bisect.bisect_left(run.stops, time, key=_time_of)
        return run.stops[later] if later < len(run.stops) else None

    def _run(self, record: Record) -> Run:
        return self.runs.setdefault(record.get("run_id"), Run())

    def _add_end(self, record: Record) -> None:
        for start in reversed(self._run(record).starts[-_REMEMBERED:]):
            if (start.host, start.pid) == (record.get("host"), record.get("pid")):
                start.end = seconds(record.get("time")) or start.time
                return

    def _add_repeats(self, record: Record) -> None:
        site, count = record.get("site") or "unknown", record.get("count") or 0
        if count <= 0 or site == Event.REQUEST:
            return
        if site == Event.PROBE_ERROR:
            self.probe_errors[None, None] += count
        elif site == Event.OUTCOME:
            self.repeated_requests += incidents_counted(record)
        elif record.get("site_severity") == Severity.NOTICE:
            self.repeated_notices += count
        else:
            self.repeated_faults[record.get("cause") or Cause.UNKNOWN.value, site] += count
