"""Sends spans through the OpenTelemetry SDK's exporters.

No tracer provider is involved: the global one is vLLM's, and with none there is no sampler to
discard an incident.
"""

import functools
import logging
import os
import re
import sys
import threading
from collections.abc import Sequence
from importlib import metadata
from typing import TYPE_CHECKING, TextIO

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags

from tokensan.exporters.destinations import Destination, ExportError, otlp_value, without_secrets
from tokensan.exporters.resources import resource_of
from tokensan.exporters.spans import Span

if TYPE_CHECKING:
    import requests

_SCOPE = InstrumentationScope("tokensan", metadata.version("tokensan"))
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_RETRYING = re.compile(r", retrying in [\d.]+s")


class _Complaints(logging.Handler):
    """The SDK logs every retry. Its first words on a batch go into our one message instead."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.by_thread: dict[int | None, str] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.by_thread.setdefault(record.thread, _RETRYING.sub("", record.getMessage()))


_complaints = _Complaints()


class Collector:
    """One destination. Its methods raise `ExportError`, and block for the exporter's timeout."""

    def __init__(self, destination: Destination, console: TextIO = sys.stderr) -> None:
        self._destination = destination
        logging.getLogger("opentelemetry.exporter").addHandler(_complaints)
        try:
            self._exporter = _exporter(destination.kind, console)
        except Exception as error:  # a missing certificate, say, or a timeout that is no number
            raise self._error(f"{type(error).__name__}: {error}") from None

    def send(self, spans: Sequence[Span]) -> None:
        _complaints.by_thread.pop(threading.get_ident(), None)
        try:
            result = self._exporter.export([*map(as_sdk_span, spans)])
        except Exception as error:
            raise self._error(f"{type(error).__name__}: {error}") from None
        if result is not SpanExportResult.SUCCESS:
            raise self._error(_complaints.by_thread.get(threading.get_ident(), "refused"))

    def _error(self, reason: str) -> ExportError:
        return ExportError(f"cannot send spans to {self._destination}: {without_secrets(reason)}")


def _exporter(kind: str, console: TextIO) -> SpanExporter:
    if kind == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if kind == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(session=_session_for_certificate())
    if kind == "zipkin":
        from opentelemetry.exporter.zipkin.json import ZipkinExporter

        return ZipkinExporter()
    return ConsoleSpanExporter(out=console, formatter=lambda span: span.to_json(None) + "\n")


def _session_for_certificate() -> "requests.Session | None":
    """Left alone, requests lets `REQUESTS_CA_BUNDLE` override the collector's own certificate."""
    certificate = otlp_value(os.environ, "CERTIFICATE")
    if not certificate:
        return None
    import requests

    session = requests.Session()
    session.request = functools.partial(session.request, verify=certificate)  # type: ignore[method-assign]
    return session


def as_sdk_span(span: Span) -> ReadableSpan:
    def context(span_id: int) -> SpanContext:
        return SpanContext(span.trace_id, span_id, is_remote=False, trace_flags=_SAMPLED)

    return ReadableSpan(
        name=span.name,
        context=context(span.span_id),
        parent=None if span.parent_id is None else context(span.parent_id),
        resource=resource_of(span.run_id),
        attributes=span.tags,
        status=Status() if span.error is None else Status(StatusCode.ERROR, span.error),
        start_time=span.start * 1000,
        end_time=(span.start + span.duration) * 1000,
        instrumentation_scope=_SCOPE,
    )
