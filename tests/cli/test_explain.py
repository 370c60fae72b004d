import gzip
import json
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests.support.traces import (
    FIXTURE,
    call,
    described,
    explain,
    hop,
    jsonl,
    outcome,
    record,
    tokensan,
)
from tests.support.wrapped import TOKENSAN
from tokensan.tracer.records import Cause, Event

RECORDS = [json.loads(line) for line in FIXTURE.read_text().splitlines()]
MODES = [(), ("--json",), ("--markdown",)]
AWKWARD = "a\x1b[2J\x9b\x7f\u202e\ud800\r\n# ``` ` <b>[x](y) | @z é"


def probes(**fields):
    return record(Event.PROBES, **{"adapter": "vLLM", "mode": "guard", "attached": ["a"]} | fields)


def test_the_version_1_trace_opens_whole():
    result = tokensan("explain", FIXTURE, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, result.stderr) == (0, "")
    assert list(report) == ["incidents", "notices"] and report["notices"] == []
    hops = [hop for incident in report["incidents"] for hop in incident.pop("hops")]
    is_hop = [each["severity"] == "fault" and each["event"] != Event.OUTCOME for each in RECORDS]
    expected = [each for each, kept in zip(RECORDS, is_hop, strict=True) if kept]
    assert hops == sorted(expected, key=lambda each: each["time"])
    assert list(report["incidents"][0]) == ["request_id", "value", "cause", "origin", "outcome"]
    assert [tuple(incident.values()) for incident in report["incidents"]] == [
        ("trigger-a-0000", 151936, "all_masked_logits", Event.RECOVERED, "request_failed"),
        ("trigger-a-0000", 151936, "all_masked_logits", Event.RECOVERED, "engine_stopped"),
        (None, 10, "caller_supplied", Event.EMBEDDING, "raised"),
        (None, -100, "caller_supplied", Event.EMBEDDING, "raised"),
        (None, 8, "position_overflow", Event.EMBEDDING, "raised"),
        (None, 1061800448, "caller_supplied", Event.EMBEDDING, "raised"),
    ]


def test_the_recovered_chain_reads_as_a_story():
    assert (
        "request trigger-a-0000: token id 151936 is outside the vocabulary [0, 151936)\n"
        "  cause    every logit was masked at output position 2 "
        "(structured_outputs with min_tokens=10) [all_masked_logits]\n"
        "  logits   step 3  logits_row_broken               all -inf\n"
        "  born     step 3  sample_recovered_tokens_return  151936\n"
        "  became   step 3  prepare_next_token_ids_padded   -1\n"
        "  written  step 3  set_inputs_first_pass           -1\n"
        "  used     step 3  embed_input_ids_out_of_range    -1  (drafter)\n"
        "  written  step 4  model_inputs                    -1\n"
        "  used     step 4  embed_input_ids_out_of_range    -1\n"
        "  outcome  the engine stopped (policy trace); with policy drop only this request fails\n"
    ) in tokensan("explain", FIXTURE).stdout


def test_a_call_is_told_by_its_module_and_its_caller_s_line():
    text = tokensan("explain", FIXTURE).stdout
    assert "call to embed_tokens: id 10 is outside the embedding table [0, 10)" in text
    assert "  caller   /src/app/train.py:6 in forward" in text


def test_ranks_that_report_one_hop_share_a_line():
    records = [hop(rank=rank) for rank in range(4)] + [hop(Event.EMBEDDING, rank=2)]
    text = explain(records).stdout
    assert text.count(Event.SAMPLER_OUTPUT) == 1
    assert "ranks 0-3)" in text and "rank 2)" in text
    assert len(json.loads(explain(records, "--json").stdout)["incidents"][0]["hops"]) == 5


def test_many_incidents_are_grouped_with_the_repeats_that_were_only_counted():
    records = [hop(request=f"r{n}", cause="nan_logits") for n in range(30)] + [call()]
    repeats = {"cause": "nan_logits", "site_severity": "fault", "count": 2000}
    records += [
        record(Event.REPEATS, site=site, **repeats) for site in ("sampler_output", Event.OUTCOME)
    ]
    text = " ".join(explain(records).stdout.split())
    assert "30 nan_logits sampler_output 30 request_failed, 2,000 repeats counted" in text
    assert "1 unknown embed_input_ids_out_of_range 1 raised" in text
    assert "31 incidents written, and 2,000 fault records of 2,000 more requests" in text
    assert "request r29:" in text and "request r1:" not in text
    assert "2,000 more fault records" in explain(records, "--json").stderr


@pytest.mark.parametrize("name", ["b", "b-0"])
def test_a_request_is_picked_by_either_of_its_ids(name):
    records = [hop(request=each) for each in ("a", "b", "bb")]
    report = json.loads(explain(records, "--json", "--request", name).stdout)
    assert [incident["request_id"] for incident in report["incidents"]] == ["b"]
    assert "no incident for request c" in explain(records, "--request", "c").stdout


def test_notices_are_findings_and_not_the_run_s_own_records():
    records = [probes(), hop(), outcome("past_end"), call(severity="notice", padding=True)]
    report = json.loads(explain(records, "--json").stdout)
    assert report["incidents"] == []
    assert [notice["request_id"] for notice in report["notices"]] == ["r", None]
    assert explain(records).stdout.endswith("no incident; 2 notices\n")


def test_a_step_in_flight_is_not_told_as_a_second_fault():
    text = explain([hop(), hop(step=2, severity="notice"), outcome()]).stdout
    assert text.count("is outside") == 1 and "a step in flight met its fault again" in text


@pytest.mark.parametrize("mode", MODES)
def test_check_exits_1_for_faults_alone(mode):
    counted = record(Event.REPEATS, site="sampler_output", site_severity="fault", count=1)
    assert explain([hop()], *mode).exit_code == 0
    assert explain([hop()], "--check", *mode).exit_code == 1
    assert explain([counted], "--check", *mode).exit_code == 1
    assert explain([hop(severity="notice")], "--check", *mode).exit_code == 0
    assert explain([hop(v=2)], "--check", *mode).exit_code == 2


@pytest.mark.parametrize(
    ("records", "line"),
    [
        ([probes(model="m"), probes(model="m", rank=1)], "guarded vLLM (m) with 1 probe, policy"),
        ([probes(mode="observe")], "warning: only observed vLLM"),
        ([probes(missing={"logits": "it moved"})], "warning: probe logits was missing: it moved"),
        ([record(Event.PROBE_ERROR, probe="p", error="KeyError")], "p raised KeyError 1 time"),
        ([record(Event.ENGINE_STOPPED, reason="strict")], "the engine stopped by strict mode"),
        ([record(Event.RUN_START)], "warning: nothing was guarded"),
        ([], "warning: nothing here says what was guarded"),
    ],
)
def test_a_clean_trace_says_what_was_guarded(records, line):
    text = explain(records).stdout
    assert text.count(line) == 1 and text.endswith("no incident\n")


def test_the_bug_report_has_chain_versions_and_parameters_and_no_host():
    text = tokensan("explain", FIXTURE, "--markdown").stdout
    wanted = ["set_inputs_first_pass", "- vllm: `0.17.1`", "target-151936", "- `min_tokens`: `10`"]
    assert [each for each in wanted if each not in text] == []
    assert "server-1" not in text and "/opt/venv" not in text


@pytest.mark.parametrize("mode", MODES)
def test_a_recorded_prompt_is_in_no_report(mode):
    secrets = {"prompt_token_ids": [987654], "constraint_values": {"stop": ["secret"]}}
    text = explain([described(constraints=["stop"]) | secrets, hop()], *mode).stdout
    assert "987654" not in text and "secret" not in text


def awkward_everywhere():
    names = "host function module caller policy model lora adapter error probe dtype supplied_as"
    strings = dict.fromkeys(names.split(), AWKWARD)
    lists = {name: [AWKWARD] for name in ("stack", "constraints", "attached", "unguarded")}
    maps = {name: {AWKWARD: AWKWARD} for name in ("parameters", "versions", "missing")}
    records = [described(AWKWARD), hop(AWKWARD, request=AWKWARD, cause="all_masked_logits")]
    records += [outcome(AWKWARD, AWKWARD), call(cause=AWKWARD), probes()]
    records += [record(Event.PROBE_ERROR), record(Event.ENGINE_STOPPED)]
    return [each | strings | lists | maps for each in records]


def is_plain_text(text):
    return text.replace("\n", "").isprintable()


def test_strings_from_a_trace_stay_text_in_the_terminal():
    text = explain(awkward_everywhere()).stdout
    assert is_plain_text(text) and "\n#" not in text
    assert r"request a\x1b[2J\x9b\x7f\u202e\ud800\r\n# ``` ` <b>[x](y) | @z é: token id" in text


def test_strings_from_a_trace_come_back_exactly_from_json():
    text = explain(awkward_everywhere(), "--json").stdout
    assert is_plain_text(text) and json.loads(text)["incidents"][0]["request_id"] == AWKWARD


def test_strings_from_a_trace_stay_code_in_markdown():
    text = explain(awkward_everywhere(), "--markdown").stdout
    tokens = MarkdownIt("commonmark").enable("table").parse(text)
    tokens += [child for token in tokens for child in token.children or ()]
    holders = {token.type for token in tokens if token.type != "inline" and "@z" in token.content}
    assert is_plain_text(text) and holders == {"fence", "code_inline"}


def test_a_real_pipe_is_read_and_any_terminal_encoding_is_written():
    def run(stdin, *arguments):
        command = ["env", "PYTHONIOENCODING=latin-1", *TOKENSAN, "explain", *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, timeout=120)

    result = run(gzip.compress(jsonl([hop(request="語")]).encode()), "--check")
    assert (result.returncode, result.stderr) == (1, b"")
    assert result.stdout.startswith(rb"request \u8a9e: token id 10")
    forgotten = run(b"", "--check")
    assert forgotten.returncode == 2 and b"give a PATH" in forgotten.stderr


NAMES = sorted({name for each in RECORDS for name in each} | {"count", "site", "num_sampled_ids"})
WORDS = st.sampled_from([*map(str, Event), *map(str, Cause), "notice", "past_end", AWKWARD, ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["min_tokens", "top_p", ""]), inner)
    ),
    max_leaves=4,
)


def holds_up(content):
    for mode in MODES:
        result = tokensan("explain", "-", *mode, stdin=content)
        assert is_plain_text(result.stdout + result.stderr)
        assert result.exit_code == 0 or (result.exit_code == 2 and "Error: " in result.stderr)
        if mode == ("--json",) and result.exit_code == 0:
            report = json.loads(result.stdout, parse_constant=pytest.fail)
            assert list(report) == ["incidents", "notices"]


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=4), st.sampled_from(Cause))
def test_fields_of_any_type_never_crash_a_report(fields, cause):
    records = [*RECORDS, record(Event.REPEATS, count=1), record(Event.PROBE_ERROR)]
    holds_up(jsonl(each | {"cause": str(cause)} | fields for each in records))


@settings(max_examples=100)
@given(
    st.sampled_from([FIXTURE.read_bytes(), gzip.compress(FIXTURE.read_bytes(), mtime=0)]),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 300), st.binary(max_size=8)), max_size=5),
)
def test_damaged_bytes_never_crash_a_report(content, edits):
    for where, removed, inserted in edits:
        start = int(where * len(content))
        content = content[:start] + inserted + content[start + removed :]
    holds_up(content)


def test_the_bug_report_names_no_request_host_or_folder():
    home, client = "/home/Ada King/secret project", "ticket-77"
    frames = [f"{home}/train.py:6 in main", f"{home}/env/site-packages/vllm/a.py:1 in f"]
    usual = {"host": "secret-host", "stack": frames, "caller": frames[0]}
    missing = {"logits": f"cannot import name 'f' from 'a' ({home}/a.py)"}
    records = [
        probes(model=f"{home}/weights/", missing=missing, host="secret-host"),
        probes(adapter="torch", host="secret-too", run_id="secret-run"),
        record(Event.RUN_START, run_id="secret-run", host="secret-too"),
        record(Event.DELETED, host="secret-host", count=1),
        described(client) | {"lora": f"{home}/lora", "endpoint": "/v1/completions"},
        hop(request=client, **usual),
        call(**usual),
        hop(Event.CRASH, None, None, call_id="crash", request_ids=[client], **usual),
    ]
    for flags in ([], ["--request", client]):
        private = explain(records, *flags).stdout
        assert all(each in private for each in (home, client, "secret-host"))
        text = explain(records, "--markdown", *flags).stdout
        assert not re.search("secret|home|Ada|ticket", text)
        wanted = ["train.py:6 in main", "vllm/a.py:1 in f", "`weights`", "`/v1/completions`"]
        assert [each for each in wanted if each not in text] == []
