"""A summary of a whole trace: counts by cause, site and mistake, with an example of each."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tokensan.tracer.parameters import extreme_parameters
from tokensan.tracer.read.history import History, Run
from tokensan.tracer.read.incidents import Incident, Trace
from tokensan.tracer.records import Cause
from tokensan.tracer.report.facts import Facts
from tokensan.tracer.report.narrative import describe_stop
from tokensan.tracer.report.sharing import listed, shareable, shareable_model
from tokensan.tracer.report.timeline import Timeline
from tokensan.tracer.text import counted, printable

_MAX_GROUPS = 100  # causes and sites are open-ended: the hook API adds to both
_MAX_LINES = 20  # of one kind, about the runs
_OTHER = ("(other)", "(other)", "")


@dataclass
class Group:
    cause: str
    site: str
    mistake: str  # what tells apart incidents that need different fixes
    example: Incident | None = None  # the newest
    count: int = 0
    repeats: int = 0  # records that a flood left counted and unwritten
    outcomes: Counter[str] = field(default_factory=Counter)


class Groups:
    def __init__(self, limit: int) -> None:
        self.count = 0
        self._limit = limit
        self._oldest: list[Incident] = []
        self._groups: dict[tuple[str, str, str], Group] = {}

    def add(self, incident: Incident) -> Group:
        self.count += 1
        if self.count <= self._limit:
            self._oldest.append(incident)
        group = self.group(incident.cause, incident.origin or "(not recorded)", _mistake(incident))
        group.example = incident
        group.count += 1
        known = incident.outcome in group.outcomes or len(group.outcomes) < _MAX_LINES
        group.outcomes[incident.outcome if known else "(other)"] += 1
        return group

    def group(self, cause: str, site: str, mistake: str = "") -> Group:
        key = (cause, site, mistake)
        if key not in self._groups:
            key = key if len(self._groups) < _MAX_GROUPS else _OTHER
            self._groups.setdefault(key, Group(*key))
        return self._groups[key]

    def largest_first(self) -> list[Group]:
        return sorted(self._groups.values(), key=lambda group: (-group.count, -group.repeats))

    def examples(self) -> list[Incident]:
        """Return all the incidents if they are few, or else the newest of the latest groups."""
        if self.count <= self._limit:
            return self._oldest
        newest = [group.example for group in self._groups.values() if group.example]
        return sorted(newest, key=lambda incident: -(incident.time or 0))[: self._limit]

    def table(self) -> list[str]:
        groups = self.largest_first()
        rows = [("count", "cause", "site", "outcome")]
        for group in groups:
            outcomes = [f"{n:,} {printable(name)}" for name, n in group.outcomes.most_common()]
            outcomes += [f"{counted(group.repeats, 'repeat')} counted"] * (group.repeats > 0)
            count = f"{group.count:,}" if group.count else "-"
            rows.append(
                (
                    count,
                    printable(group.cause),
                    printable(group.site),
                    ", ".join(outcomes) + (f"  ({group.mistake})" if group.mistake else ""),
                )
            )
        counts, causes, sites = (max(len(row[column]) for row in rows) for column in range(3))
        return [f"{a:>{counts}}  {b:{causes}}  {c:{sites}}  {d}" for a, b, c, d in rows]


class Overview:
    """With `request`, only what concerns that request is taken in.

    `gaps` are sentences on what the trace cannot show. `to_share` leaves out what names a client
    or a host.
    """

    def __init__(
        self,
        incidents: Iterable[Incident],
        history: History | None = None,
        *,
        limit: int = 10,
        request: str | None = None,
        gaps: Iterable[str] = (),
        to_share: bool = False,
    ) -> None:
        self._gaps, self._to_share = list(gaps), to_share
        self.history = history or (incidents.history if isinstance(incidents, Trace) else History())
        self.request = request
        self.faults, self.notices = Groups(limit), Groups(limit)
        self.timeline = Timeline()
        for incident in incidents:
            if request is None or incident.concerns(request):
                (self.notices if incident.is_notice else self.faults).add(incident)
                if not incident.is_notice:
                    self.timeline.add(incident)
        self.repeats = 0  # they name no request
        if request is None:
            self.repeats = self.history.repeated_faults.total()
            for (cause, site), count in self.history.repeated_faults.items():
                self.faults.group(cause, site).repeats += count

    @property
    def has_faults(self) -> bool:
        return bool(self.faults.count or self.repeats)

    def totals(self) -> str:
        line = counted(self.faults.count, "incident") if self.faults.count else "no incident"
        if self.request is not None:
            line += (
                " for one request" if self._to_share else f" for request {printable(self.request)}"
            )
        elif self.repeats:
            requests = self.history.repeated_requests
            whose = f" of {counted(requests, 'more request')}" if requests else ""
            line += f" written, and {counted(self.repeats, 'fault record')}{whose} only counted"
        notices = self.notices.count + self.history.repeated_notices * (self.request is None)
        return line + (f"; {counted(notices, 'notice')}" if notices else "")

    def about_the_runs(self) -> list[str]:
        """Return lines on what was guarded, and on what happened to the guard."""
        history = self.history
        since, until = history.window
        stops = Counter(
            describe_stop(stop)
            for run in history.runs.values()
            for stop in run.stops
            if since <= stop.time <= until
        )
        errors = [
            f"warning: {printable(probe or 'a probe')} raised {printable(error or 'an error')} "
            f"{counted(count, 'time')}, so ids may have passed unchecked"
            for (probe, error), count in history.probe_errors.most_common(_MAX_LINES + 1)
        ]
        switches = [
            f"the policy was switched from {printable(old)} to {printable(new)}"
            for old, new in history.switches
        ]
        health = [
            "the server failed short prompts of tokensan's own too, and /health answered 503 "
            f"({counted(history.health_failures, 'time')})"
        ] * bool(history.health_failures)
        passed, skipped = history.audits["passed"], history.audits["skipped"]
        noise = f" (largest error {error:.3f})" if (error := history.largest_audit_error) else ""
        audits = [f"KV audits: {passed:,} passed{noise}, {skipped:,} skipped"]
        audits *= bool(passed or skipped)
        gaps = [f"warning: {gap}" for gap in self._gaps]
        kinds = (self._coverage(), audits, switches, errors, health, stops, gaps)
        return [line for kind in kinds for line in _few(list(dict.fromkeys(kind)))]

    def _coverage(self) -> Iterator[str]:
        records = self.history.probes.values()
        adapted = {record.get("run_id") for record in records if record.get("adapter") != "torch"}
        is_a_fleet = len({host for run in self.history.runs.values() for host in run.hosts}) > 1
        for key, record in self.history.probes.items():
            hosts = self.history.probe_hosts[key]
            on = f" on {listed(hosts, 'host', to_share=self._to_share)}" if is_a_fleet else ""
            if self._to_share:
                run = self.history.runs.get(record.get("run_id"), Run())
                record = shareable(record) | {"model": shareable_model(record.get("model"), run)}
            what = printable(record.get("adapter") or "a program")
            what += f" ({printable(record['model'])})" if record.get("model") else ""
            if attached := record.get("attached"):
                probes, policy = (
                    counted(len(attached), "probe"),
                    printable(record.get("policy") or "unknown"),
                )
                if record.get("mode") == "observe":
                    yield f"warning: only observed {what}{on} with {probes}: nothing was repaired"
                elif record.get("adapter") != "torch" or record.get("run_id") not in adapted:
                    yield f"guarded {what} with {probes}, policy {policy}"
            for name, reason in (record.get("missing") or {}).items():
                yield f"warning: probe {printable(name)} was missing{on}: {printable(reason)}"
            for sentence in record.get("unguarded") or ():
                yield f"warning: {printable(sentence, 400)}"


def _few(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _MAX_LINES else [*lines[:_MAX_LINES], "(and more of these)"]


def _mistake(incident: Incident) -> str:
    facts = Facts(incident)
    if incident.cause == Cause.ALL_MASKED_LOGITS:
        names = [name.partition("=")[0] for name in facts.masks]
    elif incident.cause == Cause.PARAMETER_OVERFLOW:
        names = extreme_parameters(facts.parameters)
    elif incident.cause == Cause.BROKEN_WEIGHT:
        names = [(incident.detail("weight") or {}).get("parameter") or ""]
    elif incident.cause == Cause.KV_MISMATCH:
        mismatch = incident.detail("kv_mismatch") or {}
        names = [mismatch.get(name) or "" for name in ("kind", "source")]
    else:
        names = [facts.text("supplied_as"), facts.module or ""]
        names.append((incident.detail("nan_origin") or {}).get("module") or "")
    return printable(", ".join(filter(None, map(str, [*names, facts.text("logits_processor")]))))
