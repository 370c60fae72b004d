import io
import json
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from tests.exporters.traces import CHAIN, hop, outcome, record
from tests.support.traces import assemble
from tokensan.exporters.collector import Recorder
from tokensan.exporters.jaeger_file import write_jaeger_file
from tokensan.exporters.spans import MAX_TAG_LENGTH, SpanBuilder
from tokensan.exporters.stored import StoredSpans
from tokensan.tracer.read.schema import conform
from tokensan.tracer.read.tracker import IncidentTracker

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def spans_of(*records):
    return list(StoredSpans(assemble(records)))


def jaeger_file(spans):
    file = io.BytesIO()
    assert write_jaeger_file(spans, file) == len(spans)
    return json.loads(file.getvalue())["data"]


def ids(spans):
    return {(span.trace_id, span.span_id, span.parent_id) for span in spans}


def test_an_incident_is_a_root_with_a_span_for_each_hop_at_its_recorded_time():
    request = record("faulty_request", "a", model="tiny", parameters={"min_tokens": 10})
    hops = [hop("a", name, value=v) for name, v in zip(CHAIN, (100, -1, -1, -1), strict=True)]
    root, *children = spans_of(request, *hops, outcome("a"))

    assert (root.name, root.parent_id) == ("incident nan_logits", None)
    assert root.error == "the logits held NaN or +inf"
    assert children[0].error == "id 100 is outside [0, 100)"
    assert root.tags.items() >= {
        ("gen_ai.request.id", "a"),
        ("gen_ai.request.model", "tiny"),
        ("tokensan.cause", "nan_logits"),
        ("tokensan.policy", "drop"),
        ("tokensan.outcome", "request_failed"),
        ("tokensan.origin", CHAIN[0]),
        ("tokensan.value", 100),
        ("tokensan.parameters.min_tokens", 10),
    }
    assert [span.name for span in children] == CHAIN
    assert [span.tags["tokensan.value"] for span in children] == [100, -1, -1, -1]
    for span, source in zip(children, hops, strict=True):
        assert (span.trace_id, span.parent_id) == (root.trace_id, root.span_id)
        assert span.start == round(datetime.fromisoformat(source["time"]).timestamp() * 1e6)
        assert root.start <= span.start < root.start + root.duration
        assert span.error


def test_requests_runs_calls_and_ranks_never_share_an_id():
    first = hop("a", rank=0)
    others = [hop("b"), hop("a", run_id="other"), hop(None, call_id="a"), hop(None), hop(None)]
    spans = spans_of(first, first | {"rank": 1}, *others)
    assert len({span.trace_id for span in spans}) == 6
    assert len({span.span_id for span in spans}) == len(spans) == 13


def test_two_hosts_that_export_their_own_halves_build_one_trace():
    here, there = hop("a", host="one", rank=0), hop("a", host="two", rank=1)
    assert ids(spans_of(here)) | ids(spans_of(there)) == ids(spans_of(there, here))


def test_an_incident_that_resumes_joins_the_root_already_sent():
    request = record("faulty_request", "a", traceparent=f"00-{TRACE}-{PARENT}-01")
    parts = [request, hop("a", action="clamped")], [hop("a", action="clamped"), outcome("a")]
    tracker, builder, live = IncidentTracker(), SpanBuilder(), []
    for part in parts:
        for each in part:
            tracker.add(each)
        (incident,) = tracker.flush()
        live += builder.of_incident(incident, tracker.history)
    assert len(live) == 3
    assert ids(live) == ids(spans_of(*parts[0], *parts[1]))


def test_every_hop_of_a_very_long_incident_is_exported():
    assert len(ids(spans_of(*(hop("a", step=step) for step in range(1000))))) == 1001


@pytest.mark.parametrize("flags", ["01", "00"])
def test_an_incident_joins_its_callers_trace_sampled_or_not(flags):
    request = record("faulty_request", "a", traceparent=f"00-{TRACE}-{PARENT}-{flags}")
    root, child = spans_of(request, hop("a"))
    assert root.trace_id == child.trace_id == int(TRACE, 16)
    assert root.parent_id == int(PARENT, 16)
    assert Recorder().record([root])[0].context.trace_flags.sampled


@pytest.mark.parametrize(
    "header",
    [
        "",
        "junk",
        f"00-{'0' * 32}-{PARENT}-01",
        f"00-{TRACE}-{'0' * 16}-01",
        f"ff-{TRACE}-{PARENT}-01",
    ],
)
def test_a_malformed_traceparent_is_ignored(header):
    fault = hop("a")
    assert ids(spans_of(record("faulty_request", "a", traceparent=header), fault)) == ids(
        spans_of(fault)
    )


def test_notices_are_no_incidents():
    padding = hop(None, severity="notice", padding=True)
    assert spans_of(hop("a"), outcome("a", "past_end"), padding) == []


def test_ranks_share_one_start_up_span_which_lists_the_probes():
    ranks = [record("probes_attached", adapter="x", attached=["a", "b"], rank=n) for n in range(4)]
    (span,) = spans_of(record("run_start"), *ranks)
    assert (span.name, span.error) == ("probes_attached", None)
    assert span.tags["tokensan.attached"] == '["a","b"]'


def test_trouble_with_the_run_is_marked_as_an_error_and_a_switch_is_not():
    spans = spans_of(
        record("probes_attached", missing={"sampler": "no such method"}),
        record("probe_error", probe="inputs", error="KeyError"),
        record("policy_switch", previous="clamp"),
        record("engine_stopped", reason="breaker"),
    )
    errors = ["missing probes: sampler", "inputs raised KeyError", None]
    assert [span.error for span in spans] == [*errors, "the engine stopped: breaker"]


@pytest.mark.parametrize(
    ("given_id", "tag"),
    [
        ("007", "007"),
        ("true", "true"),
        ("é<b>", "é<b>"),
        ("\x1b[2J\n", r"\x1b[2J\n"),
        ("\ud800", r"\ud800"),
    ],
)
def test_a_request_id_stays_text(given_id, tag):
    for span in spans_of(hop(given_id)):
        assert span.tags["gen_ai.request.id"] == span.tags["tokensan.request_id"] == tag


def test_a_recorded_prompt_never_leaves_in_a_span():
    private = {"prompt_token_ids": [31337], "constraint_values": {"regex": "secret"}}
    request = record("faulty_request", "a", constraints=["regex"], **private)
    tags = str([span.tags for span in spans_of(request, hop("a", **private))])
    assert "regex" in tags
    assert "31337" not in tags and "secret" not in tags


def test_a_garbage_id_keeps_every_digit_in_the_upload_file():
    (trace,) = jaeger_file(spans_of(hop("a", value=2**62 + 1)))
    values = [
        tag for span in trace["spans"] for tag in span["tags"] if tag["key"].endswith("value")
    ]
    assert [tag["value"] for tag in values] == [str(2**62 + 1)] * 2


def test_incidents_of_one_caller_share_an_entry_of_the_upload_file():
    header = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
    records = [record("faulty_request", "a", **header), hop("a"), hop("b")]
    records += [record("faulty_request", "c", run_id="s", **header), hop("c", run_id="s")]
    traces = {trace["traceID"]: trace for trace in jaeger_file(spans_of(*records))}
    assert sorted(len(trace["spans"]) for trace in traces.values()) == [2, 4]
    assert {span["processID"] for span in traces[TRACE]["spans"]} == set(traces[TRACE]["processes"])


TEXT = st.text(st.characters(exclude_categories=()), max_size=8) | st.just("x" * 100_000)
TIMES = st.sampled_from(["0001-01-01T00:00:00", "9999-12-31T23:59:59"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(2**70) | st.floats() | TEXT | TIMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)
FIELDS = "time run_id request_id value bound cause outcome parameters constraints missing model"
EVENTS = ["sampler_output", "faulty_request", "request_outcome", "probes_attached", "\x1b"]


@given(
    st.sampled_from(EVENTS),
    st.dictionaries(st.sampled_from([*FIELDS.split(), "traceparent", "\ud800"]), VALUES),
)
def test_whatever_the_reader_lets_through_can_be_exported(event, fields):
    odd = hop("a", event) | fields
    conform(odd)
    spans = spans_of(odd, hop("a"))
    assert encode_spans(Recorder().record(spans)).SerializeToString()
    assert jaeger_file(spans)
    for span in spans:
        for text in (span.name, span.error or "", *span.tags, *map(str, span.tags.values())):
            assert text.isprintable() and len(text) < 10 * MAX_TAG_LENGTH
