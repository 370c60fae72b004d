"""A KV audit's findings and counts in the reports, the log, the spans and the metrics."""

import json

import pytest
from prometheus_client import generate_latest

from tests.support.scrape import total
from tests.support.traces import assemble, explain, hop, outcome, record, server
from tests.support.wrapped import FAULTS, finish, python
from tokensan.exporters.metrics import Metrics
from tokensan.exporters.stored import StoredSpans
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Event

MISMATCH = {
    "position": 0,
    "length": 16,
    "layer": 0,
    "error": 1.4512,
    "block": 7,
    "source": "prefix_cache",
    "kind": "foreign",
    "owner": "cmpl-alice",
}


def incident(ending="request_failed", policy="drop", **changes):
    fields = {"cause": "kv_mismatch", "policy": policy}
    found = hop(Event.KV_MISMATCH, None, bound=None, kv_mismatch=MISMATCH | changes, **fields)
    return [found, outcome(ending, **fields)]


def words(records):
    return " ".join(explain(records).stdout.split())


def test_the_reports_have_the_mismatch_and_only_the_markdown_hides_its_owner():
    (found,) = json.loads(explain(incident(), "--json").stdout)["incidents"]
    assert (found["cause"], found["kv_mismatch"]) == ("kv_mismatch", MISMATCH)
    assert words(incident()).startswith(
        "request r: its KV cache is not what its tokens give cause the KV cache differs from what "
        "the tokens give, from position 0 (length 16, layer 0, block 7, error 1.45), in KV which "
        "came from the prefix cache; the values are another request's (request cmpl-alice)"
    )
    page = explain(incident(), "--markdown").stdout
    assert "another request's" in page and "alice" not in page


@pytest.mark.parametrize(
    ("records", "said", "not_said"),
    [
        (incident(**dict.fromkeys(MISMATCH)), "the tokens give [kv_mismatch]", "None"),
        (incident(unchecked=True), "may have shared another request's wrong KV", "differs"),
        (incident(kind="unknown", owner=None, source="offload"), "KV offloading", "the values"),
        (incident(kind="stale_weights", owner=None), "clear the prefix cache", "run without"),
        (incident(kind="wrong_token", owner=None), "--no-async-scheduling", "another user"),
        ([server(async_scheduling=False), *incident(kind="wrong_token")], "input id", "async"),
        (incident("observed", "trace"), "with policy drop its blocks are evicted", "only this"),
        (incident("recovered"), "computed again from its valid tokens", "with policy drop"),
    ],
)
def test_the_words_follow_from_what_was_seen(records, said, not_said):
    assert said in words(records) and not_said not in words(records)


def test_audits_that_pass_are_counted_and_are_no_incident():
    counts = [record(Event.AUDITS, passed=passed, skipped=1) for passed in (3, 4)]
    assert "KV audits: 7 passed, 2 skipped\n" in explain(counts).stdout
    measured = [record(Event.AUDITS, passed=1, largest_error=each) for each in (0, "0.07", 0.02)]
    assert "KV audits: 10 passed (largest error 0.070), 2" in explain(counts + measured).stdout
    assert explain(counts).stdout.endswith("no incident\n")
    metrics = Metrics(Policy.DROP)
    for each in (*counts, *incident()):
        metrics.count(each)
    page = generate_latest(metrics.registry).decode()
    assert [total(page, "kv_audits_total", result=each) for each in ("passed", "skipped")] == [7, 2]
    assert total(page, "faulty_requests_total", cause="kv_mismatch") == 1


def test_the_log_and_the_spans_have_it(tmp_path):
    fields = f"request_id='r', cause='kv_mismatch', kv_mismatch={MISMATCH}"
    log = finish(python(FAULTS, f"emit(Event.KV_MISMATCH, Severity.FAULT, {fields})"), tmp_path)
    assert "tokensan: warning: in request r, the KV cache differs" in log.stderr
    root, child = StoredSpans(assemble(incident()))
    assert root.name == "incident kv_mismatch"
    assert child.tags["tokensan.kv_mismatch.kind"] == "foreign"
