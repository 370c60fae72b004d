"""An OTLP collector on 127.0.0.1 that decodes what it gets with opentelemetry-proto."""

import contextlib
import http.server
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.proto.trace.v1.trace_pb2 import Status

PROTOCOLS = ("grpc", "http/protobuf")


class Received(NamedTuple):
    start: int
    span_id: str
    trace_id: str
    parent_id: str
    name: str
    end: int
    is_error: bool
    tags: dict
    resource: dict


class Collector(contextlib.ExitStack):
    """`manner` is "healthy", "down", "slow", "refusing", "picky", "moved" or "trickling".

    `tls` is a certificate and its key.
    """

    def __init__(self, protocol, manner="healthy", tls=None):
        super().__init__()
        self.protocol, self.manner = protocol, manner
        self.headers = {}
        self._spans = []
        self._closing = threading.Event()
        if manner == "down":  # the port is ours, and nothing listens on it
            held = self.enter_context(socket.socket())
            held.bind(("127.0.0.1", 0))
            port = held.getsockname()[1]
        else:
            port = self._serve_grpc(tls) if protocol == "grpc" else self._serve_http(tls)
        self.callback(self._closing.set)
        self.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"{'https' if tls else 'http'}://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }

    @property
    def spans(self):
        return sorted(self._spans, key=lambda span: span[:2])

    def named(self, prefix):
        return [span for span in self.spans if span.name.startswith(prefix)]

    def _take(self, request, headers):
        self.headers.update((name.lower(), value) for name, value in headers)
        if self.manner == "slow":
            self._closing.wait()
        if self.manner == "healthy":
            self._spans += list(_decoded(request))
        return self.manner in ("healthy", "picky")

    def _answer(self):
        rejected = (
            {"rejected_spans": 1, "error_message": "too old"} if self.manner == "picky" else {}
        )
        return messages.ExportTraceServiceResponse(partial_success=rejected or None)

    def _serve_grpc(self, tls):
        take, collector = self._take, self

        class Servicer(service.TraceServiceServicer):
            def Export(self, request, context):
                if not take(request, context.invocation_metadata()):
                    context.abort(grpc.StatusCode.UNAUTHENTICATED, "who are you")
                return collector._answer()

        server = grpc.server(ThreadPoolExecutor(2))
        service.add_TraceServiceServicer_to_server(Servicer(), server)
        if tls:
            certificate, key = (path.read_bytes() for path in tls)
            credentials = grpc.ssl_server_credentials([(key, certificate)])
            port = server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self.callback(lambda: server.stop(0).wait())
        return port

    def _serve_http(self, tls):
        take, collector = self._take, self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                request = messages.ExportTraceServiceRequest.FromString(body)
                taken = self.path == "/v1/traces" and take(request, self.headers.items())
                status = 302 if collector.manner == "moved" else 200 if taken else 401
                if collector.manner == "trickling":
                    self.trickle()
                else:
                    self.reply(status, collector._answer().SerializeToString())

            def trickle(self):
                with contextlib.suppress(OSError):
                    self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Endless: ")
                    while not collector._closing.wait(0.02):
                        self.wfile.write(b"x")

            def do_GET(self):
                self.reply(200, b"")

            def reply(self, status, body):
                with contextlib.suppress(OSError):
                    self.send_response(status)
                    self.send_header("Location", "/login")
                    self.send_header("Content-Length", str(len(body)))
                    self.end_headers()
                    self.wfile.write(body)

            def log_message(self, *arguments):
                pass

        server = self.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self.callback(server.shutdown)
        return server.server_port


def _decoded(request):
    for group in request.resource_spans:
        for span in (span for scope in group.scope_spans for span in scope.spans):
            yield Received(
                start=span.start_time_unix_nano,
                span_id=span.span_id.hex(),
                trace_id=span.trace_id.hex(),
                parent_id=span.parent_span_id.hex(),
                name=span.name,
                end=span.end_time_unix_nano,
                is_error=span.status.code == Status.STATUS_CODE_ERROR,
                tags=_plain(span.attributes),
                resource=_plain(group.resource.attributes),
            )


def _plain(attributes):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in attributes}
