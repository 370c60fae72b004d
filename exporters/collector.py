"""Records spans with the OpenTelemetry SDK's tracer, and sends them through its exporters.

The tracer provider is our own: the global one is vLLM's, whose sampler could discard an incident.
"""

import functools
import logging
import os
import re
import sys
import threading
from collections.abc import Sequence
from importlib import metadata
from typing import TextIO

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import (
    ConsoleSpanExporter,
    SimpleSpanProcessor,
    SpanExporter,
    SpanExportResult,
)
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import (
    NonRecordingSpan,
    SpanContext,
    StatusCode,
    TraceFlags,
    Tracer,
    set_span_in_context,
)

from tokensan.exporters.answers import Answers
from tokensan.exporters.destinations import (
    Destination,
    ExportError,
    otlp_timeout,
    otlp_value,
    without_secrets,
)
from tokensan.exporters.resources import resource_of
from tokensan.exporters.spans import Span

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_DEFAULT_TIMEOUT, _GRACE = 10.0, 1.0  # seconds; the SDK's own error says more, if it comes
_MAX_ABANDONED = 8
_RETRYING = re.compile(r", retrying in [\d.]+s")


class _Complaints(logging.Handler):
    """Keeps the SDK's first complaint about a batch for our one message. It logs every retry."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.by_thread: dict[int | None, str] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.by_thread.setdefault(record.thread, _RETRYING.sub("", record.getMessage()))


_complaints = _Complaints()


class Recorder(IdGenerator):
    """Has the SDK's tracer record our spans, with the ids that were derived from their records."""

    def __init__(self) -> None:
        self._finished = InMemorySpanExporter()  # type: ignore[no-untyped-call,unused-ignore]
        self._tracer = functools.lru_cache(maxsize=256)(self._new_tracer)

    def record(self, spans: Sequence[Span]) -> Sequence[ReadableSpan]:
        self._finished.clear()
        for span in spans:
            self._span, context = span, Context()
            if span.parent_id is not None:
                parent = SpanContext(span.trace_id, span.parent_id, False, _SAMPLED)
                context = set_span_in_context(NonRecordingSpan(parent), context)
            started = self._tracer(span.run_id).start_span(
                span.name, context, attributes=span.tags, start_time=span.start * 1000
            )
            if span.error is not None:
                started.set_status(StatusCode.ERROR, span.error)
            started.end((span.start + span.duration) * 1000)
        return self._finished.get_finished_spans()

    def generate_trace_id(self) -> int:
        return self._span.trace_id

    def generate_span_id(self) -> int:
        return self._span.span_id

    def _new_tracer(self, run_id: str | None) -> Tracer:
        resource = resource_of(run_id)
        provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False, id_generator=self)
        provider.add_span_processor(SimpleSpanProcessor(self._finished))
        return provider.get_tracer("tokensan", metadata.version("tokensan"))


class Collector:
    """One destination. Its methods raise `ExportError`, and block for the exporter's timeout.

    The SDK applies that timeout to each read, so an answer that trickles in would never end. A
    batch is therefore sent from a thread of its own, which is left behind when the time is up.
    """

    def __init__(self, destination: Destination, console: TextIO = sys.stderr) -> None:
        self._destination, self._console = destination, console
        self._recorder = Recorder()
        self._abandoned: list[threading.Thread] = []
        logging.getLogger("opentelemetry.exporter").addHandler(_complaints)
        self._connect()

    def send(self, spans: Sequence[Span]) -> None:
        self._abandoned = [thread for thread in self._abandoned if thread.is_alive()]
        if len(self._abandoned) >= _MAX_ABANDONED:
            raise self._error(f"it is still answering {_MAX_ABANDONED} earlier batches")
        exporter, answers, recorded = self._exporter, self._answers, self._recorder.record(spans)
        answers.refusal = answers.rejected = None
        reasons: list[str | None] = []
        thread = threading.Thread(
            target=lambda: reasons.append(_export(exporter, recorded)), name="batch", daemon=True
        )
        thread.start()
        thread.join(self._timeout and self._timeout + _GRACE)
        if not reasons:
            self._abandoned.append(thread)
            self._connect()
            late = f"its answer did not end within the timeout of {self._timeout:g} s"
            raise self._error(_complaints.by_thread.get(thread.ident, late))
        if answers.refusal is not None:
            failure = self._error(answers.refusal)
            failure.lost = answers.rejected
            raise failure
        if reasons[0] is not None:
            raise self._error(reasons[0])

    def _connect(self) -> None:
        kind, self._answers = self._destination.kind, Answers()
        try:
            self._exporter = _exporter(kind, self._console, self._answers)
            self._timeout = _timeout_of(kind)
        except Exception as error:  # a missing certificate, say, or a timeout that is no number
            raise self._error(f"{type(error).__name__}: {error}") from None

    def _error(self, reason: str) -> ExportError:
        return ExportError(f"cannot send spans to {self._destination}: {without_secrets(reason)}")


def _export(exporter: SpanExporter, spans: Sequence[ReadableSpan]) -> str | None:
    """Send one batch, and return why that failed, if it did."""
    try:
        is_sent = exporter.export(spans) is SpanExportResult.SUCCESS
        return None if is_sent else _complaints.by_thread.get(threading.get_ident(), "refused")
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        _complaints.by_thread.pop(threading.get_ident(), None)


def _timeout_of(kind: str) -> float | None:
    if kind == "console":
        return None  # a pager may take its time
    if kind == "zipkin":
        return float(os.environ.get("OTEL_EXPORTER_ZIPKIN_TIMEOUT") or _DEFAULT_TIMEOUT)
    return otlp_timeout(os.environ) or _DEFAULT_TIMEOUT


def _exporter(kind: str, console: TextIO, answers: Answers) -> SpanExporter:
    if kind == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        exporter = over_grpc.OTLPSpanExporter(timeout=otlp_timeout(os.environ))
        answers.watch_grpc(exporter)
        return exporter
    if kind == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        session = answers.session(otlp_value(os.environ, "CERTIFICATE"))
        return over_http.OTLPSpanExporter(session=session, timeout=otlp_timeout(os.environ))
    if kind == "zipkin":
        from opentelemetry.exporter.zipkin.json import ZipkinExporter

        return ZipkinExporter(session=answers.session())
    return ConsoleSpanExporter(out=console, formatter=lambda span: span.to_json(None) + "\n")
