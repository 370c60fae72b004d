import socket

import psutil
import pytest
from prometheus_client import generate_latest

from tests.exporters.collectors import Collector
from tests.exporters.traces import SERVER, ask, hop, outcome, record
from tests.support.client import free_port
from tests.support.scrape import scrape, total
from tests.support.wrapped import FAULTS, finish, python, running, stored, wait_until, wrapped
from tokensan.exporters.metrics import MAX_SITES, Metrics
from tokensan.tracer.policies import Policy


def page_after(*records):
    metrics = Metrics(Policy.CLAMP)
    for each in records:
        metrics.count(each)
    return generate_latest(metrics.registry).decode()


def repeats(of, count):
    kind = {name: of.get(name) for name in ("cause", "action", "outcome")}
    site = {"site": of["event"], "site_severity": of["severity"]}
    return record("repeats_counted", count=count, **kind, **site)


def test_a_supervisor_serves_its_counts_on_loopback_with_no_request_id(tmp_path):
    port = free_port()
    command = wrapped(SERVER, "--metrics-port", port)
    with (
        Collector("http/protobuf", "refusing") as collector,
        running(command, tmp_path, **collector.variables) as server,
    ):
        ask(server, "cmpl-private")
        wait_until(lambda: total(scrape(port), "spans_dropped_total") == 6)
        page = scrape(port)
        sockets = psutil.Process(server.pid).net_connections("tcp")
    assert [each.laddr for each in sockets if each.status == "LISTEN"] == [("127.0.0.1", port)]
    labels = {"site": "set_inputs_first_pass", "cause": "nan_logits", "action": "failed"}
    assert total(page, "faults_total", **labels) == 1
    assert total(page, "faults_total") == 4
    assert total(page, "faulty_requests_total", cause="nan_logits", outcome="request_failed") == 1
    assert total(page, "probes_attached", adapter="toy", mode="guard") == 2
    assert "cmpl-private" not in page


def test_a_flood_is_counted_in_full_though_not_written_in_full(tmp_path):
    port = free_port()
    flood = python(FAULTS, "for number in range(1500): fault(str(number))", "input()")
    with running(wrapped(flood, "--metrics-port", port), tmp_path):
        wait_until(lambda: total(scrape(port), "faulty_requests_total") == 1500)
        wait_until(lambda: total(scrape(port), "faults_total") == 1500)
        dropped = total(scrape(port), "records_dropped_total", reason="flood")
    written = len(stored(tmp_path, "sampler_output")) + len(stored(tmp_path, "request_outcome"))
    assert 0 < dropped == 3000 - written


def test_counting_goes_on_when_nothing_can_be_written(tmp_path):
    port = free_port()
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    program = python(FAULTS, no_room, "fault('a'); fault('b'); input()")
    with running(wrapped(program, "--metrics-port", port), tmp_path, TMPDIR=tmp_path):
        wait_until(lambda: total(scrape(port), "faulty_requests_total") == 2)
        page = scrape(port)
    assert total(page, "faults_total") == 2
    assert total(page, "records_dropped_total", reason="unwritable") == 4
    assert stored(tmp_path, "sampler_output") == []


def test_a_taken_port_is_a_warning_and_the_command_runs(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = finish(wrapped(SERVER, "--metrics-port", port), tmp_path)
    assert done.returncode == 0
    assert f"warning: cannot serve metrics on 127.0.0.1:{port}" in done.stderr


@pytest.mark.parametrize(
    ("ending", "counted"),
    [
        (outcome("a"), 3),
        (outcome("a", "clamped"), 3),
        (outcome("a", "past_end"), 0),
        (outcome("a", cause="all_masked_logits"), 0),
    ],
)
def test_only_a_nan_that_reached_its_request_counts_as_one(ending, counted):
    page = page_after(hop("a"), ending, repeats(hop("a"), 2), repeats(ending, 2))
    assert total(page, "faulty_requests_total", cause="nan_logits") == counted


def test_notices_are_no_faults():
    notice = hop("a", severity="notice")
    assert total(page_after(notice, repeats(notice, 5)), "faults_total") == 0


def test_the_series_that_alerts_read_exist_before_the_first_fault():
    page = page_after()
    assert 'faulty_requests_total{cause="nan_logits",outcome="request_failed"} 0.0' in page
    assert "tokensan_probe_errors_total 0.0" in page


def test_probes_are_counted_once_however_many_processes_announce_them():
    worker = record("probes_attached", adapter="x", mode="guard", attached=["a", "b"])
    scheduler = worker | {"attached": ["c"], "missing": {"d": "not found"}}
    page = page_after(worker, scheduler, worker)
    assert (total(page, "probes_attached"), total(page, "probes_missing")) == (3, 1)


def test_the_policy_gauge_follows_a_switch():
    assert total(page_after(), "policy", policy="clamp") == 1
    page = page_after(record("policy_switch", previous="clamp", policy="drop"))
    assert total(page, "policy", policy="drop") == total(page, "policy") == 1


def test_series_stay_few_whatever_the_hook_api_names():
    page = page_after(*(hop("a", f"site_{n}", cause=f"cause_{n}") for n in range(1000)))
    assert page.count("tokensan_faults_total{") == MAX_SITES + 2  # "other" and weights
    assert total(page, "faults_total", cause="unknown") == 1000
