"""Reads a collector's answer, where the SDK's exporters would take any 2xx or 3xx for success."""

import contextlib
import functools
from typing import Any

import requests
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

_LOSE_THE_BODY = (301, 302, 303)  # a client follows these with a GET


class Answers:
    """What a collector has said of one batch."""

    def __init__(self) -> None:
        self.refusal: str | None = None
        self.rejected: int | None = None  # if it took the rest

    def session(self, certificate: str = "") -> requests.Session:
        session = requests.Session()
        session.hooks["response"].append(self._read_http)
        if certificate:  # or REQUESTS_CA_BUNDLE would override it
            session.request = functools.partial(session.request, verify=certificate)  # type: ignore[method-assign]
        return session

    def watch_grpc(self, exporter: Any) -> None:
        """Read the answers of the exporter's stub, also of one that it makes on reconnecting."""

        def watched(stub: Any) -> Any:
            export = stub.Export
            stub.Export = lambda *args, **kwargs: self._read(export(*args, **kwargs))
            return stub

        new_stub = exporter._stub
        exporter._client = watched(exporter._client)
        with contextlib.suppress(AttributeError):  # older exporters never reconnect
            exporter._stub = lambda channel: watched(new_stub(channel))

    def _read_http(self, response: requests.Response, **options: Any) -> None:
        if response.status_code in _LOSE_THE_BODY:
            self.refusal = f"it answered {response.status_code}, a redirect that drops the spans"
            response.headers.pop("location", None)  # so that it is not followed
        elif response.ok and "html" in response.headers.get("content-type", ""):
            self.refusal = "it answered with a web page, so it is no collector"
        elif response.ok:
            with contextlib.suppress(Exception):
                self._read(ExportTraceServiceResponse.FromString(response.content))

    def _read(self, response: Any) -> Any:
        partial = response.partial_success
        if partial.rejected_spans:  # a message alone is only a warning
            self.rejected = partial.rejected_spans
            self.refusal = f"it rejected {self.rejected}: {partial.error_message or 'no reason'}"
        return response
