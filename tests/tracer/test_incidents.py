import json
import random

import pytest

from tests.support.traces import assemble, at, call, described, explain, hop, outcome, record
from tokensan.tracer.read.tracker import IncidentTracker
from tokensan.tracer.records import Event


def only(*records):
    (incident,) = assemble(records)
    return incident


def stopped(**fields):
    return record(Event.ENGINE_STOPPED, reason="invalid_id", **fields)


def test_a_chain_is_one_incident_in_any_order_of_arrival():
    hops = [
        hop(Event.LOGITS, None),
        hop(Event.RECOVERED, 10, cause="nan_logits"),
        hop(Event.NEXT_TOKEN, -1, cause="placeholder_leak", rank=1, pid=2),
    ]
    records = [described(), *hops, outcome()]
    random.Random(0).shuffle(records)
    incident = only(*records)
    assert (incident.request_id, incident.value, incident.cause) == ("r", 10, "nan_logits")
    assert (incident.origin, incident.outcome) == (Event.RECOVERED, "request_failed")
    assert incident.hops == hops and incident.request["event"] == Event.REQUEST


@pytest.mark.parametrize("recorded_id", [None, 3])
def test_a_valid_id_from_a_broken_row_has_no_value(recorded_id):
    incident = only(hop(Event.LOGITS, None), hop(value=recorded_id))
    assert (incident.value, incident.origin) == (None, Event.LOGITS)


def test_runs_requests_and_calls_are_kept_apart_oldest_first():
    records = [hop(), hop(run_id="other"), hop(engine_request_id="r-1"), call(), call(call_id="2")]
    records += [call(call_id=None), call(call_id=None)]
    assert [incident.first for incident in assemble(records[::-1])] == records


def test_steps_order_the_hops_of_hosts_whose_clocks_differ():
    born, used = hop(host="a", time=at(9)), hop(Event.EMBEDDING, host="b", step=2, time=at(5))
    assert only(born, used).origin == Event.SAMPLER_OUTPUT


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        (["dropped", "failed"], "request_failed"),
        (["substituted"], "continued"),
        (["clamped"], "clamped"),
        (["observed"], "observed"),
        (["raised"], "raised"),
        ([None], "unknown"),
    ],
)
def test_with_no_outcome_record_the_actions_decide(actions, expected):
    assert only(*(hop(action=action) for action in actions)).outcome == expected


def test_only_a_later_stop_of_the_same_run_ends_an_open_incident():
    assert only(hop(action="observed"), stopped()).outcome == "engine_stopped"
    assert only(stopped(), hop(action="observed")).outcome == "observed"
    assert only(hop(action="observed"), stopped(run_id="other")).outcome == "observed"
    assert only(hop(), outcome(), stopped()).outcome == "request_failed"
    assert only(call(action="clamped"), stopped()).outcome == "clamped"
    assert only(call(time=at(0)), stopped(time=at(3600))).outcome == "raised"


def test_a_finding_past_the_end_is_a_notice():
    assert only(hop(), outcome("past_end")).is_notice


def test_a_notice_does_not_join_or_hide_its_request_s_fault():
    fault, notice = assemble([hop(), hop(value=11, severity="notice"), outcome()])
    assert (fault.is_notice, fault.value, len(fault.hops)) == (False, 10, 1)
    assert (notice.is_notice, notice.value, notice.outcome) == (True, 11, "past_end")


def test_an_outcome_whose_hops_were_rotated_away_is_still_an_incident():
    incident = only(outcome(cause="nan_logits"))
    assert (incident.cause, incident.origin, incident.is_notice) == ("nan_logits", None, False)


def test_a_request_id_that_was_used_again_is_another_incident():
    records = [hop(), outcome(), hop(value=11, id_reuse=1), outcome(id_reuse=1)]
    assert [incident.value for incident in assemble(records)] == [10, 11]


def test_a_very_long_incident_is_cut_in_text_and_whole_in_json():
    hops = [hop(step=step) for step in range(1000)]
    assert json.loads(explain(hops, "--json").stdout)["incidents"][0]["hops"] == hops
    assert "988 more hops" in explain(hops).stdout


def test_a_live_incident_closes_at_its_outcome_or_after_a_quiet_second():
    tracker = IncidentTracker()
    for each in (hop(request="a"), hop(request="b"), outcome(request="b")):
        tracker.add(each, now=0)
    assert [incident.request_id for incident in tracker.closed(0)] == ["b"]
    tracker.add(hop(request="a"), now=0.9)
    assert tracker.closed(1.5) == []
    assert [len(incident.hops) for incident in tracker.closed(2)] == [2]


def test_what_comes_after_the_quiet_second_is_no_new_incident():
    tracker = IncidentTracker()
    tracker.add(hop(action="dropped"))
    assert [incident.resumed for incident in tracker.flush()] == [False]
    tracker.add(hop(action="dropped"))
    assert [incident.resumed for incident in tracker.flush()] == [True]
    tracker.add(outcome("continued"))
    assert tracker.flush() == []


def test_a_full_tracker_closes_its_oldest_incident_and_loses_none():
    tracker = IncidentTracker(capacity=3)
    for number in range(10):
        tracker.add(hop(request=str(number)), now=0)
    assert [incident.request_id for incident in tracker.closed(0)] == list("0123456")
    assert len(tracker.flush()) == 3
