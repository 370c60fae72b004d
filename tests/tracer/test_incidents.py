import functools
import itertools
import json
import random

import pytest

from tests.support.traces import assemble, at, call, described, explain, hop, outcome, record
from tokensan.tracer.read import spool
from tokensan.tracer.read.entry import restored
from tokensan.tracer.read.incidents import IncidentTracker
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


def test_records_come_back_whole_from_the_temporary_file(monkeypatch):
    monkeypatch.setattr(spool, "_MEMORY_BYTES", 2000)
    monkeypatch.setattr(spool, "_READ_BYTES", 1000)
    hops = [hop(request=f"r{n % 50}", stack=[f"f.py:{n % 30} in g"]) for n in range(500)]
    assert [incident.hops for incident in assemble(hops)] == [hops[n::50] for n in range(50)]


def test_a_very_long_incident_is_bounded_in_memory_and_whole_in_json():
    hops = [hop(step=step) for step in range(1000)]
    incident = only(*hops)
    assert len(incident.hops) < 1000 == len(incident.hops) + incident.more_hops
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


def told(incident):
    names = "request_id value cause origin outcome is_notice hops first request stop"
    return [getattr(incident, name) for name in names.split()]


CHOICES = {
    "event": [Event.SAMPLER_OUTPUT, Event.EMBEDDING, Event.REQUEST, Event.OUTCOME],
    "severity": ["fault", "notice"],
    "run_id": ["run", "stopped"],
    "request_id": ["r", None],
    "engine_request_id": ["r-0", None],
    "step": [1, 2, None],
    "value": [10, 3, -1, None],
    "bound": [10, 11, None],
    "cause": ["unknown", "nan_logits"],
    "action": ["observed", "failed"],
    "outcome": ["past_end", "raised", "continued", None],
    "host": ["a", "b"],
}


@pytest.mark.parametrize("has_stop", [False, True])
@pytest.mark.parametrize("name", CHOICES)
def test_an_incident_among_its_look_alikes_is_what_it_is_alone(name, has_stop):
    """A trace reuses one case's outline for others like it, so no field may go unnoticed."""
    choose = random.Random(0).choice
    for _ in range(40):
        pattern = [{key: choose(values) for key, values in CHOICES.items()} for _ in range(3)]
        cases = []
        for number in range(6):
            case = [hop() | fields | {name: choose(CHOICES[name])} for fields in pattern]
            for each in case:  # one key for the case, whichever ids it has
                each |= {"run_id": case[0]["run_id"], "call_id": number}
                each["engine_request_id"] = case[0]["engine_request_id"] and f"e{number}"
                if not each["engine_request_id"]:
                    each["request_id"] = case[0]["request_id"]
                each["request_id"] = each["request_id"] and f"r{number}"
            cases.append(json.loads(json.dumps(case)))
        stops = [stopped(run_id="stopped", time=cases[3][-1]["time"])] * has_stop
        together = assemble([*itertools.chain(*cases), *stops])
        alone = [incident for case in cases for incident in assemble([*case, *stops])]
        assert [*map(told, together)] == [*map(told, alone)]


def test_counting_a_flood_loads_only_the_first_of_each_kind(monkeypatch):
    loaded = []
    monkeypatch.setattr(spool, "restored", lambda json: loaded.append(json) or restored(json))
    trace = assemble(
        each for n in range(100) for each in (hop(request=f"{n}"), outcome(request=f"{n}"))
    )
    assert [incident.outcome for incident in trace] == ["request_failed"] * 100
    assert len(loaded) == 2


def test_no_room_for_the_temporary_file_is_a_refusal_that_says_what_to_do(monkeypatch):
    monkeypatch.setattr(spool, "_MEMORY_BYTES", 100)
    monkeypatch.setattr(spool.tempfile, "TemporaryFile", functools.partial(open, "/dev/full", "wb"))
    result = explain([hop()])
    assert (result.exit_code, result.stdout) == (2, "")
    assert "No space left" in result.stderr and "set TMPDIR" in result.stderr
