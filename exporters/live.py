"""Spans and metrics of a run, made from its records as they are written."""

import contextlib
import os
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from tokensan.exporters.destinations import Destination, ExportError, destinations
from tokensan.exporters.outbox import CAPACITY, Outbox
from tokensan.exporters.spans import Span, SpanBuilder
from tokensan.tracer.read.incidents import Incident
from tokensan.tracer.read.tracker import IncidentTracker
from tokensan.tracer.records import Event, Record
from tokensan.tracer.settings import Settings
from tokensan.tracer.write.heartbeat import Beat
from tokensan.tracer.write.writer import warn_once

if TYPE_CHECKING:
    from tokensan.exporters.metrics import Metrics


class LiveSpans:
    """Sends each incident at its outcome, or after a quiet second. Only `close` waits.

    A NaN's origin is sent when it comes, whether before the rest or long after.
    """

    def __init__(self, targets: Sequence[Destination], on_loss: Callable[[int, str], None]) -> None:
        self._outboxes = [Outbox(target, on_loss) for target in targets]
        self._tracker = IncidentTracker()
        self._builder = SpanBuilder()

    @property
    def is_backed_up(self) -> bool:
        return any(len(outbox) > CAPACITY // 4 for outbox in self._outboxes)

    def feed(self, record: Record) -> None:
        self._tracker.add(record)
        self._put(self._builder.of_run(record))
        may_bring_an_origin = record["event"] in (Event.NAN_ORIGIN, Event.RETRY)
        if may_bring_an_origin and (incident := self._tracker.under_way(record)):
            self._put(self._builder.of_origin(incident, self._tracker.history))

    def tick(self) -> None:
        self._send(self._tracker.closed())

    def close(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        self._send(self._tracker.flush())
        for outbox in self._outboxes:
            outbox.drain(max(0, deadline - time.monotonic()))

    def _send(self, incidents: list[Incident]) -> None:
        for incident in incidents:
            self._put(self._builder.of_incident(incident, self._tracker.history))

    def _put(self, spans: Iterable[Span]) -> None:
        if spans := list(spans):
            for outbox in self._outboxes:
                outbox.put(spans)


class LiveExport:
    """What the supervisor exports. Never raises, and loads only what is configured."""

    def __init__(self, config: Settings) -> None:
        self._config = config
        self._metrics: Metrics | None = None
        self._spans: LiveSpans | None = None
        with _surviving("metrics"):
            self._start_metrics()
        with _surviving("spans"):
            self._start_spans()

    def feed(self, record: Record) -> None:
        if self._metrics is not None:
            with _surviving("metrics"):
                self._metrics.count(record)
        if self._spans is not None:
            with _surviving("spans"):
                self._spans.feed(record)

    def hear(self, beat: Beat) -> None:
        if self._metrics is not None:
            with _surviving("metrics"):
                self._metrics.stalls.hear(beat)

    def tick(self) -> None:
        if self._spans is not None:
            with _surviving("spans"):
                self._spans.tick()

    def close(self, timeout: float) -> None:
        if self._spans is not None:
            with _surviving("spans"):
                self._spans.close(timeout)

    def _start_metrics(self) -> None:
        host, port = self._config.metrics_host, self._config.metrics_port
        if port is None:
            return
        from tokensan.exporters.metrics import Metrics

        metrics = Metrics(self._config.policy)
        try:
            metrics.serve(host, port)
            self._metrics = metrics
        except OSError as error:
            cause = error.strerror or error
            warn_once("metrics", f"warning: cannot serve metrics on {host}:{port}: {cause}")

    def _start_spans(self) -> None:
        try:
            if targets := destinations(os.environ):
                self._spans = LiveSpans(targets, self._note_loss)
        except ExportError as error:
            self._note_loss(0, f"no spans are sent: {error}")

    def _note_loss(self, spans: int, reason: str) -> None:
        if self._metrics is not None:
            self._metrics.spans_dropped.inc(spans)
        warn_of_loss(reason, [str(self._config.trace_dir)])


def warn_of_loss(reason: str, paths: Sequence[str]) -> None:
    later = f"to send them later: tokensan export {shlex.join(paths)}"
    warn_once("spans lost", f"warning: {reason.rstrip('.')}; serving is unaffected; {later}")


@contextlib.contextmanager
def _surviving(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        warn_once(("exporting", what), f"warning: {what} may be incomplete: {cause}")
