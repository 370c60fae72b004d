"""`explain` as an on-call engineer uses it: many pods, days of records, and gaps."""

import json
import re
from datetime import datetime, timedelta, timezone

import pytest

from tests.support.bare_guard import configured
from tests.support.traces import described, explain, hop, jsonl, outcome, record, tokensan
from tokensan.tracer.records import Event
from tokensan.tracer.write.writer import emit, flush

NOW = datetime.now(timezone.utc)


def ago(hours):
    return (NOW - timedelta(hours=hours)).isoformat()


def nan(name, host, hours):
    return hop(request=name, cause="nan_logits", host=host, run_id=host, time=ago(hours))


def guarding(host, **fields):
    usual = {"adapter": "vLLM", "attached": ["sampler"], "mode": "guard", "time": ago(200)}
    return record(Event.PROBES, host=host, run_id=host, **usual | fields)


FLEET = [
    nan("old", "pod-1", 144),
    *(nan(f"now-{number}", "pod-7", 0.5 - number / 100) for number in range(20)),
]


def test_the_report_leads_with_the_pod_that_has_nan_now_and_shows_its_newest():
    _, _, now, old, *rest = explain(FLEET).stdout.splitlines()
    assert re.match(r" +20  nan_logits  pod-7  \.{23}\u2588  ", now)
    assert re.match(r" +1  nan_logits  pod-1  \u2581\.{23}  ", old)
    assert [line[:15] for line in rest if line.startswith("request")] == ["request now-19:"]


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        (["--since", "1h"], 20),
        (["--until", "2d"], 1),
        (["--since", ago(145), "--until", ago(0.455)], 6),
        (["--since", "60s"], 0),
    ],
)
def test_a_window_of_time(flags, count):
    result = explain(FLEET, "--json", "--check", *flags)
    assert (len(json.loads(result.stdout)["incidents"]), result.exit_code) == (count, count > 0)


@pytest.mark.parametrize("flags", [["--since", "yesterday"], ["--since", "1h", "--until", "2h"]])
def test_a_bad_window_is_refused(flags):
    result = explain(FLEET, *flags)
    assert result.exit_code == 2 and "--since" in result.stderr


def test_different_mistakes_with_one_cause_each_get_an_example():
    records = []
    for number in range(12):
        masks = ["allowed_token_ids", "bad_words"] if number == 3 else ["structured_outputs"]
        records += [
            described(f"r{number}", masks),
            hop(request=f"r{number}", cause="all_masked_logits"),
        ]
    report = explain(records).stdout
    assert re.findall(r"^request (r\d+)", report, re.MULTILINE) == ["r11", "r3"]


def test_pods_whose_probes_did_not_attach_are_named():
    pods = [guarding("pod-1"), guarding("pod-2", adapter="torch")]
    report = explain([*pods, guarding("pod-3", missing={"logits": "no such function"})]).stdout
    assert "no engine's probes attached on pod-2," in report
    assert "probe logits was missing on pod-3:" in report


@pytest.mark.parametrize(
    ("recorded", "name", "found"),
    [
        ("cmpl-ticket-42", "ticket-42", True),
        ("cmpl-ticket-42", "ticket", False),
        ("chatcmpl-ticket-42_3", "ticket-42", True),
        ("chatcmpl-ticket-42_3", "chatcmpl-ticket-42", True),
        ("resp_9f3a_1", "resp_9f3a", True),
        ("cmpl-ticket-42-0-0123456789abcdef-beam-3", "ticket-42", True),
        ("job_1", "job", False),
    ],
)
def test_a_request_is_found_by_the_id_that_its_client_knows(recorded, name, found):
    assert explain([hop(request=recorded)], "--check", "--request", name).exit_code == found


def test_the_report_says_how_many_incidents_rotation_deleted(tmp_path):
    with configured(tmp_path, trace_max_mb=0.1):
        for number in range(160):
            owner = {"engine_request_id": str(number), "cause": "nan_logits"}
            emit(Event.SAMPLER_OUTPUT, "fault", value=9, bound=9, **owner)
            emit(Event.OUTCOME, "fault", outcome="request_failed", **owner)
        flush()
    report = tokensan("explain", tmp_path).stdout
    deleted, left = (
        int(re.search(each, report)[1]) for each in (r"about (\d+) more", r"\n(\d+) incidents")
    )
    assert deleted > 0 and deleted + left == 160


GUARDING = "tokensan: guarding torch with 1 probe, policy drop\n"
AS_CSV = '2026-01-01,"' + json.dumps(hop()).replace('"', '""') + '"\n'


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (GUARDING, 0),
        (jsonl([guarding("pod"), outcome("past_end")]), 0),
        (GUARDING + AS_CSV, 2),
        (GUARDING + json.dumps({"MESSAGE": [27, *json.dumps(hop()).encode()]}), 1),
        (GUARDING + "tokensan: warning: the probe at sample raised KeyError and was skipped", 2),
        (jsonl([guarding("pod"), record(Event.PROBE_ERROR, probe="sample")]), 2),
        (jsonl([guarding("pod", missing={"logits": "no such function"})]), 2),
    ],
)
def test_the_check_passes_only_if_nothing_can_have_been_missed(text, status):
    assert tokensan("explain", "-", "--check", stdin=text).exit_code == status
