"""Spans from the supervisor of a real process."""

import contextlib
import json
import shutil
import subprocess

import pytest
import requests

from tests.exporters.collectors import PROTOCOLS, Collector
from tests.exporters.traces import SERVER, SPANS_OF_ONE_REQUEST, ask, hop
from tests.support.wrapped import TIMEOUT, TOKENSAN, finish, python, running, wait_until, wrapped
from tokensan.exporters import outbox
from tokensan.exporters.destinations import Destination
from tokensan.exporters.live import LiveSpans

SERVE = wrapped(SERVER, "--trace-dir", "trace")
EXPORT = [*TOKENSAN, "export", "trace"]


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    if shutil.which("openssl") is None:
        pytest.skip("openssl makes the certificate")
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=collector "
        "-addext subjectAltName=IP:127.0.0.1 -out certificate.pem -keyout key.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "certificate.pem", folder / "key.pem"


@pytest.mark.parametrize(("first", "second"), [PROTOCOLS, PROTOCOLS[::-1]])
def test_both_protocols_deliver_the_same_spans_live_or_later(tmp_path, tls, first, second):
    standard = {
        "OTEL_EXPORTER_OTLP_CERTIFICATE": tls[0],
        "OTEL_EXPORTER_OTLP_HEADERS": "x-team=inference",
        "OTEL_SERVICE_NAME": "chat",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment=test",
        "OTEL_TRACES_SAMPLER": "always_off",
        "REQUESTS_CA_BUNDLE": requests.certs.where(),  # does not vouch for this collector
    }
    with Collector(first, tls=tls) as live, Collector(second, tls=tls) as later:
        with running(SERVE, tmp_path, **live.variables, **standard) as server:
            ask(server, "cmpl-1")
            wait_until(lambda: len(live.spans) == 6)  # while the server is still up
            assert "warning" not in server.communicate(timeout=TIMEOUT)[1]
        assert finish(EXPORT, tmp_path, **later.variables, **standard).returncode == 0

    assert live.spans == later.spans
    assert sorted(span.name for span in live.spans) == sorted(SPANS_OF_ONE_REQUEST)
    assert [span.is_error for span in live.spans] == [False] + [True] * 5
    assert live.headers["x-team"] == "inference"
    (root,) = live.named("incident")
    assert root.tags["gen_ai.request.model"] == "tiny"
    assert root.resource["service.name"] == "chat"
    assert root.resource["deployment.environment"] == "test"


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_bad_collector_costs_one_warning_and_loses_nothing(tmp_path, protocol):
    # An exit that waited for the exporter would outlast the test's own timeout many times over.
    patient = {"OTEL_EXPORTER_OTLP_TIMEOUT": 100 * TIMEOUT}
    with contextlib.ExitStack() as stack:
        servers = {}
        for manner in ("down", "slow", "refusing"):
            collector = stack.enter_context(Collector(protocol, manner))
            command = wrapped(SERVER, "--trace-dir", f"trace/{manner}")
            started = running(command, tmp_path, **collector.variables, **patient)
            servers[manner] = stack.enter_context(started)
        for manner, server in servers.items():
            ask(server, f"{manner}-1")
            ask(server, f"{manner}-2")
            server.stdin.close()
        for manner, server in servers.items():
            assert server.wait(TIMEOUT) == 0
            said = server.stderr.read()
            (warning,) = [line for line in said.splitlines() if "warning" in line]
            assert warning.endswith(f"tokensan export {tmp_path}/trace/{manner}")
            assert said.count("127.0.0.1") == warning.count("127.0.0.1") > 0
            assert "Traceback" not in said

    with Collector(protocol) as healthy:
        assert finish(EXPORT, tmp_path, **healthy.variables).returncode == 0
    assert len(healthy.named("incident")) == 6
    assert len(healthy.spans) == 3 + 6 * 5


def test_console_spans_leave_standard_output_to_the_command(tmp_path):
    with running(SERVE, tmp_path, OTEL_TRACES_EXPORTER="console") as server:
        ask(server, "cmpl-1")
        spans = (json.loads(line) for line in server.stderr if line.startswith('{"name"'))
        assert [next(spans)["name"] for _ in SPANS_OF_ONE_REQUEST] == SPANS_OF_ONE_REQUEST
        assert server.communicate(timeout=TIMEOUT)[0] == ""


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"OTEL_TRACES_EXPORTER": "jaeger"}, "expected one of otlp"),
        ({"OTEL_EXPORTER_OTLP_CERTIFICATE": "absent.pem"}, "127.0.0.1"),
    ],
)
def test_a_bad_setting_is_one_warning_and_the_command_runs(tmp_path, tls, variables, cause):
    with Collector("grpc", tls=tls) as collector:
        variables = collector.variables | variables | {"OTEL_EXPORTER_OTLP_TIMEOUT": 1}
        done = finish(SERVE, tmp_path, **variables)
    assert done.returncode == 0
    (warning,) = [line for line in done.stderr.splitlines() if "warning" in line]
    assert cause in warning


LIVE_EXPORT = """
import os, sys
from tokensan.exporters.live import LiveExport
from tokensan.tracer.settings import Settings

before = dict(os.environ)
export = LiveExport(Settings())
export.feed({"event": "probes_attached"})
export.close(100)
assert dict(os.environ) == before
"""


def test_with_nothing_set_no_exporter_is_even_imported(tmp_path):
    check = "print({'opentelemetry', 'prometheus_client', 'grpc'} & set(sys.modules))"
    assert finish(python(LIVE_EXPORT, check), tmp_path).stdout == "set()\n"


def test_the_global_provider_and_the_environment_are_left_to_vllm(tmp_path):
    check = "from opentelemetry import trace; print(type(trace.get_tracer_provider()).__name__)"
    with Collector("http/protobuf") as collector:
        done = finish(python(LIVE_EXPORT, check), tmp_path, **collector.variables)
    assert done.stdout == "ProxyTracerProvider\n"
    assert len(collector.spans) == 1


def test_a_stuck_collector_holds_a_bounded_queue_and_every_loss_is_counted(monkeypatch):
    monkeypatch.setattr(outbox, "CAPACITY", 10)
    lost = []
    with Collector("http/protobuf", "slow") as collector:
        for name, value in collector.variables.items():
            monkeypatch.setenv(name, value)
        spans = LiveSpans([Destination("http/protobuf", "")], lambda count, why: lost.append(count))
        for number in range(50):
            spans.feed(hop(str(number)))
        spans.close(0)
        assert lost == [2] * 45 + [10]
        wait_until(lambda: collector.headers)  # it has read its endpoint from the environment


def test_a_trickling_answer_is_a_counted_loss_and_the_next_incident_is_sent(monkeypatch):
    lost = []
    with Collector("http/protobuf", "trickling") as collector:
        for name, value in (collector.variables | {"OTEL_EXPORTER_OTLP_TIMEOUT": "1000"}).items():
            monkeypatch.setenv(name, value)
        spans = LiveSpans([Destination("http/protobuf", "")], lambda count, why: lost.append(count))
        spans.feed(hop("lost"))
        spans.close(TIMEOUT)
        collector.manner = "healthy"
        spans.feed(hop("sent"))
        spans.close(TIMEOUT)
    assert lost == [2]
    assert [span.tags["gen_ai.request.id"] for span in collector.named("incident")] == ["sent"]
