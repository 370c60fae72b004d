"""Prometheus metrics, counted from records. No label holds anything that a client chose."""

from collections import defaultdict

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    disable_created_metrics,
    start_http_server,
)

from tokensan.exporters.stalls import Stalls
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import (
    ABOUT_A_REQUEST,
    ABOUT_THE_RUN,
    AUDIT_RESULTS,
    ONLY_A_NOTICE,
    Action,
    Cause,
    Event,
    Outcome,
    Record,
    Severity,
)
from tokensan.tracer.text import printable

MAX_SITES = 128  # the hook API can name new ones without end
_CAUSES = frozenset(Cause)
_OUTCOMES = frozenset(Outcome)


class Metrics:
    def __init__(self, policy: Policy) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._faults = self._counter("faults", "Hops of bad ids.", "site", "cause", "action")
        self._requests = self._counter(
            "faulty_requests", "Ended requests that a fault reached.", "cause", "outcome"
        )
        self._audits = self._counter(
            "kv_audits", "Audits that found no mismatch, or could not be made.", "result"
        )
        self._probe_errors = self._counter("probe_errors", "Errors inside probes.")
        self._records_dropped = self._counter(
            "records_dropped", "Records that are counted here but are in no trace.", "reason"
        )
        self.spans_dropped = self._counter("spans_dropped", "Spans that no collector took.")
        self._attached = self._gauge("probes_attached", "Probes in place.", "adapter", "mode")
        self._missing = self._gauge("probes_missing", "Probes that did not attach.", "adapter")
        self._policy = self._gauge("policy", "1 for the policy in force.", "policy")
        self.stalls = Stalls()
        self.registry.register(self.stalls)
        self._sites: set[str] = set()
        self._probes: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)

        # increase() cannot see the first count of a series that did not exist at zero.
        for cause in Cause:
            for outcome in _OUTCOMES.difference(ONLY_A_NOTICE):
                self._requests.labels(cause, outcome)
        self._faults.labels(Event.WEIGHT, Cause.BROKEN_WEIGHT, Action.OBSERVED)
        for result in AUDIT_RESULTS:
            self._audits.labels(result)
        for reason in ("flood", "unwritable"):
            self._records_dropped.labels(reason)
        self._set_policy(policy)

    def serve(self, host: str, port: int) -> None:
        """Serve the metrics on a thread, or raise OSError."""
        start_http_server(port, host, self.registry)

    def count(self, record: Record) -> None:
        event = record["event"]
        if record.get("unwritten"):
            self._records_dropped.labels("unwritable").inc()
        if event == Event.PROBES:
            self._note_probes(record)
        elif event == Event.POLICY_SWITCH:
            self._set_policy(record["policy"])
        elif event == Event.AUDITS:
            for result in AUDIT_RESULTS:
                self._audits.labels(result).inc(record.get(result) or 0)
        elif event == Event.REPEATS:
            self._records_dropped.labels("flood").inc(record["count"])
            self._count(record["site"], record["site_severity"], record, record["count"])
        else:
            self._count(event, record["severity"], record, 1)

    def _count(self, event: str, severity: str, record: Record, times: int) -> None:
        cause = record["cause"] if record.get("cause") in _CAUSES else Cause.UNKNOWN
        if event == Event.PROBE_ERROR:
            self._probe_errors.inc(times)
        elif event == Event.OUTCOME:
            # Only here is it known whether a finding lay past its request's end.
            outcome = record["outcome"] if record.get("outcome") in _OUTCOMES else Outcome.UNKNOWN
            if outcome not in ONLY_A_NOTICE:
                self._requests.labels(cause, outcome).inc(times)
        elif severity == Severity.FAULT and event not in ABOUT_A_REQUEST | ABOUT_THE_RUN:
            action = printable(record.get("action") or "unknown")
            self._faults.labels(self._site(event), cause, action).inc(times)

    def _site(self, event: str) -> str:
        if len(self._sites) < MAX_SITES:
            self._sites.add(event)
        return printable(event) if event in self._sites else "other"

    def _note_probes(self, record: Record) -> None:
        """Count probes by name, since each rank repeats them and the scheduler adds its own."""
        adapter, mode = printable(record.get("adapter")), printable(record.get("mode") or "guard")
        for gauge, labels, names in (
            (self._attached, (adapter, mode), record.get("attached")),
            (self._missing, (adapter,), record.get("missing")),
        ):
            self._probes[labels].update(names or ())
            gauge.labels(*labels).set(len(self._probes[labels]))

    def _set_policy(self, current: str) -> None:
        for policy in Policy:
            self._policy.labels(policy).set(policy == current)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, labels, namespace="tokensan", registry=self.registry)

    def _gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(name, text, labels, namespace="tokensan", registry=self.registry)
