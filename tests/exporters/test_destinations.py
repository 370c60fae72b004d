"""Only the choice is tested here: nothing is sent."""

import pytest

from tokensan.exporters.destinations import Destination, ExportError, destinations, otlp_timeout

ENDPOINT, PROTOCOL = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_PROTOCOL"
EXPORTER = "OTEL_TRACES_EXPORTER"
GRPC = {ENDPOINT: "http://collector:4317"}


@pytest.mark.parametrize(
    ("environ", "kinds"),
    [
        ({}, []),
        ({"OTEL_SERVICE_NAME": "chat", PROTOCOL: "grpc", ENDPOINT: " "}, []),
        (GRPC, ["grpc"]),
        ({ENDPOINT: "http://collector:4318/"}, ["http/protobuf"]),
        ({ENDPOINT: "http://collector:4318", PROTOCOL: "grpc"}, ["grpc"]),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "https://x/v1/traces"}, ["http/protobuf"]),
        (
            GRPC | {PROTOCOL: "grpc", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"},
            ["http/protobuf"],
        ),
        ({EXPORTER: " OTLP, zipkin,console,otlp"}, ["grpc", "zipkin", "console"]),
        (GRPC | {EXPORTER: "console"}, ["console"]),
        (GRPC | {EXPORTER: "none"}, []),
        (GRPC | {"OTEL_SDK_DISABLED": "TRUE"}, []),
        (GRPC | {"OTEL_SDK_DISABLED": "false"}, ["grpc"]),
    ],
)
def test_the_standard_variables_choose(environ, kinds):
    assert [target.kind for target in destinations(environ)] == kinds


@pytest.mark.parametrize(
    ("environ", "valid"),
    [({EXPORTER: "jaeger"}, "otlp, zipkin"), (GRPC | {PROTOCOL: "http/json"}, "grpc, http/proto")],
)
def test_a_bad_value_is_refused_with_the_valid_ones(environ, valid):
    with pytest.raises(ExportError, match=f"expected one of {valid}"):
        destinations(environ)


@pytest.mark.parametrize(
    "url", ["https://me:secret@host/v1", "me:secret@host", "//host?key=secret"]
)
def test_messages_leave_out_the_secrets_of_an_endpoint(url):
    shown = str(Destination("grpc", url))
    assert "host" in shown and "secret" not in shown


@pytest.mark.parametrize(
    ("text", "seconds"), [("10000", 10), ("250", 0.25), ("10", 10), ("", None)]
)
def test_the_timeout_is_in_milliseconds_unless_it_can_only_be_seconds(text, seconds):
    assert otlp_timeout({"OTEL_EXPORTER_OTLP_TIMEOUT": text}) == seconds
