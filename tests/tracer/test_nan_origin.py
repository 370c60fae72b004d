"""A NaN's origin in the reports, the log and the spans, whenever its record comes."""

import json

import pytest

from tests.exporters.collectors import Collector
from tests.support.traces import assemble, explain, hop, outcome, record, server, tokensan
from tests.support.wrapped import FAULTS, finish, python, wait_until
from tokensan.exporters.destinations import destinations
from tokensan.exporters.live import LiveSpans
from tokensan.exporters.spans import SpanBuilder
from tokensan.tracer.read.tracker import IncidentTracker
from tokensan.tracer.records import Event

MODULE = "model.layers.1.self_attn.qkv_proj"
WEIGHT = {
    "kind": "weight",
    "module": MODULE,
    "parameter": f"{MODULE}.weight",
    "checkpoint_name": "model.layers.1.self_attn.k_proj.weight",
}
CALLER = f"00-{'ab' * 16}-{'cd' * 8}-01"


def nan(ending="request_failed"):
    return [hop(value=None, cause="nan_logits"), outcome(ending, cause="nan_logits")]


def birth(first_layer=0, **origin):
    fields = {"cause": "nan_logits", "nan_origin": origin, "first_layer": first_layer}
    return record(Event.NAN_ORIGIN, "r", **fields)


def origin_in(records):
    (incident,) = json.loads(explain(records, "--json").stdout)["incidents"]
    return incident.get("nan_origin")


@pytest.mark.parametrize(
    ("origin", "said", "not_said"),
    [
        (WEIGHT, "k_proj.weight in the checkpoint", "LoRA"),
        (WEIGHT | {"expert": 0, "rank": 0}, f"{MODULE} (expert 0, rank 0)", "LoRA"),
        (WEIGHT | {"adapter": "a\x1b[2J"}, r"LoRA adapter a\x1b[2J", "look at the checkpoint"),
        ({"kind": "overflow", "module": "v.fc", "encoder": "v"}, "v.fc (encoder v)", "weight;"),
        ({"kind": None, "missing": "it was busy"}, "no module is named: it was busy", "again"),
        (
            {"kind": None, "between": ["a", "b"], "missing": "it was busy"},
            "somewhere between a and b: it was busy",
            "no weight near",
        ),
        ({"kind": "transient", "repeated": False}, "but not when the engine computed", "alone"),
        ({"kind": None, "repeated": True, "missing": "m"}, "and again when", "--enforce-eager"),
        (
            {"kind": "unknown", "repeated": False, "had_drafts": True, "missing": "m"},
            "drafts are not computed again",
            "or the device",
        ),
    ],
)
def test_an_origin_is_told_as_it_was_seen(origin, said, not_said):
    records = [server(), *nan(), birth(**origin)]
    text = " ".join(explain(records).stdout.split())
    assert said in text and not_said not in text and "None" not in text
    assert origin_in(records) == origin


def test_a_nan_with_no_origin_record_says_only_what_the_trace_shows():
    stop = record(Event.ENGINE_STOPPED, reason="breaker", time="2027-01-01T00:00:00+00:00")
    assert origin_in(nan()) == {
        **dict.fromkeys(("layer", "position", "module", "parameter", "kind", "dtype")),
        "missing": "this trace has no record of the origin",
    }
    assert "turned off" in origin_in([server(nan_origin=False), *nan()])["missing"]
    assert "the engine stopped" in origin_in([nan()[0], stop])["missing"]
    assert origin_in([hop(cause="all_masked_logits")]) is None
    assert "no record of the origin" in explain([server(), *nan()]).stdout
    assert "origin" not in explain(nan()).stdout  # as a trace of an earlier release was shown


def test_an_origin_that_names_a_module_wins_over_an_earlier_stages_lack_of_one():
    assert origin_in([*nan(), birth(0, missing="not here"), birth(3, **WEIGHT)]) == WEIGHT


def test_the_log_of_a_server_with_no_supervisor_has_the_origin_despite_a_flood(tmp_path):
    source = f"""
    for number in range(100):
        fault(str(number))
    name = "a\\nb"
    emit(Event.NAN_ORIGIN, request_id=name, cause="nan_logits", nan_origin={WEIGHT})
    """
    log = finish(python(FAULTS, source), tmp_path).stderr
    assert '"99"' not in log
    assert log.splitlines()[-1] == (
        rf"tokensan: origin of the NaN in request a\nb: {MODULE}; the parameter {MODULE}.weight "
        "(model.layers.1.self_attn.k_proj.weight in the checkpoint) is not finite"
    )
    shown = tokensan("explain", "-", "--json", "--request", "a\nb", stdin=log).stdout
    assert json.loads(shown)["incidents"][0]["nan_origin"] == WEIGHT


def live_spans(records, pauses):
    """Feeds the records to a tracker, with a long pause after those at these indices."""
    tracker, builder, spans, now = IncidentTracker(), SpanBuilder(), [], 0
    for index, each in enumerate(records):
        tracker.add(each, now)
        now += 60 * (index in pauses or each is records[-1])
        for incident in tracker.closed(now):
            spans += builder.of_incident(incident, tracker.history)
    return spans


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("pauses", [(), (1,), (2,), (1, 2)])
def test_live_spans_are_those_of_the_stored_trace_whenever_the_origin_comes(is_late, pauses):
    first, last = nan()
    request = record(Event.REQUEST, "r", traceparent=CALLER, model="tiny")
    records = [request, first, *[birth(**WEIGHT), last][:: -1 if is_late else 1]]
    trace = assemble(records)
    stored = [*SpanBuilder().of_incident(*trace, trace.history)]
    live = live_spans(records, pauses)
    assert sorted(span[:6] for span in live) == sorted(span[:6] for span in stored)
    (origin,) = (span for span in live if span.name == MODULE)
    assert origin.trace_id == int("ab" * 16, 16) and origin.parent_id == live[0].span_id
    assert origin.tags["gen_ai.request.model"] == "tiny"
    assert "k_proj.weight in the checkpoint" in origin.tags["tokensan.diagnosis"]


def test_the_late_origin_of_a_notice_is_no_incident():
    assert live_spans([*nan("past_end"), birth(**WEIGHT)], [1]) == []


def test_a_second_ranks_origin_adds_no_span():
    spans = live_spans([*nan(), birth(**WEIGHT), birth(**WEIGHT)], [1, 2])
    assert [span.name for span in spans].count(MODULE) == 1


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_healed_requests_origin_is_sent_while_the_request_still_runs(order):
    first, last = nan("recovered")
    later = [record(Event.RETRY, "r"), birth(**WEIGHT)]
    with Collector("http/protobuf") as collector, pytest.MonkeyPatch.context() as patch:
        for name, value in collector.variables.items():
            patch.setenv(name, value)
        live = LiveSpans(destinations(collector.variables), lambda *loss: pytest.fail(str(loss)))
        for each in (first, *(later[index] for index in order)):
            live.feed(each)
        wait_until(lambda: collector.spans)
        (origin,) = collector.spans
        live.feed(last)
        live.close(60)
    (root,) = collector.named("incident")
    assert (origin.name, origin.parent_id, len(collector.spans)) == (MODULE, root.span_id, 3)
    assert root.tags["tokensan.outcome"] == "recovered"


@pytest.mark.parametrize(
    ("client", "engine", "external"),
    [
        ("cmpl-7f3a", "cmpl-7f3a-0-9c2e41d0", "cmpl-7f3a-0"),
        ("cmpl-7f3a", "1_cmpl-7f3a-2-9c2e41d0", "cmpl-7f3a-2"),
        ("chatcmpl-7f3a", "chatcmpl-7f3a-9c2e41d0", "chatcmpl-7f3a"),
        ("1", "1_1-9c2e41d0", "1"),
        ("7_up", "7_up-9c2e41d0", "7_up"),
        # With VLLM_DISABLE_REQUEST_ID_RANDOMIZATION.
        ("cmpl-7f3a", "cmpl-7f3a-0", "cmpl-7f3a-0"),
        ("chatcmpl-9c2e41d0", "chatcmpl-9c2e41d0", "chatcmpl-9c2e41d0"),
    ],
)
def test_on_vllm_spans_have_the_id_of_vllms_own_and_explain_finds_it(client, engine, external):
    fault = hop(request=client, engine_request_id=engine)
    for facts, expected in ((server(), external), (server(engine="sglang"), client)):
        spans = live_spans([facts, fault], ())
        assert {span.tags["gen_ai.request.id"] for span in spans} == {expected}
    assert "1 incident" in explain([fault], "--request", external).stdout
