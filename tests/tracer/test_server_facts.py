"""A report speaks of the server that wrote the trace, and proposes nothing that is in force."""

import json

import pytest

from tests.support.traces import assemble, explain, hop, outcome, record, server, tokensan
from tests.support.wrapped import FAULTS, finish, python
from tokensan.tracer.records import Event
from tokensan.tracer.report.diagnosis import advice
from tokensan.tracer.write.server_facts import checkpoint_name

NAN = [hop(value=None, cause="nan_logits"), outcome(cause="nan_logits")]
CRASH = [hop(Event.CRASH, None, None, wording="device-side assert", call_id="1")]


def nan_from(**origin):
    return [*NAN, record(Event.NAN_ORIGIN, "r", cause="nan_logits", nan_origin=origin)]


def advice_on(records):
    (incident,) = assemble(records)
    return " ".join(advice(incident))


# An incident, what its advice proposes, and the setting that makes that pointless.
PROPOSALS = [
    (NAN, "bfloat16", {"dtype": "bfloat16"}),
    (NAN, "quantized weights", {"quantization": None}),
    (NAN, "KV cache", {"kv_dtype": "float16"}),
    (NAN, "--enforce-eager", {"eager": True}),
    (NAN, "TOKENSAN_BREAKER", {"breaker": 8}),
    (nan_from(kind="transient"), "--recover", {"recover": True}),
    (nan_from(kind="transient"), "compiled", {"eager": True}),
    (nan_from(kind="overflow", module="m", dtype="float16"), "use bfloat16", {"dtype": "bfloat16"}),
    (nan_from(kind="unknown", module="m", dtype="float16"), "try bfloat16", {"dtype": "float32"}),
    (nan_from(kind="unknown", dtype="float16"), "try bfloat16", {"dtype": "bfloat16"}),
    (nan_from(kind=None, missing="why"), "bfloat16", {"dtype": "bfloat16"}),
    ([hop(cause="placeholder_leak")], "--no-async-scheduling", {"async_scheduling": False}),
    ([hop(cause="garbage_value")], "--enforce-eager", {"eager": True}),
    ([hop()], "TOKENSAN_LOGITS=1", {"logits": True}),
    (CRASH, "--enforce-eager", {"eager": True}),
    (CRASH, "CUDA_LAUNCH_BLOCKING", {"launch_blocking": True}),
    ([CRASH[0] | {"in_program": True}], "TOKENSAN_CHECK_INDICES", {"check_indices": True}),
]


@pytest.mark.parametrize(("records", "proposal", "in_force"), PROPOSALS)
def test_a_setting_is_proposed_only_while_it_is_not_in_force(records, proposal, in_force):
    assert proposal in advice_on(records)
    assert proposal in advice_on([server(), *records])
    left = advice_on([server(**in_force), *records])
    assert left and proposal not in left


@pytest.mark.parametrize("cause", ["nan_logits", "placeholder_leak", "garbage_value"])
def test_sglang_is_not_given_vllms_flags(cause):
    steps = advice_on([server(engine="sglang"), hop(cause=cause)])
    assert "--" in steps and "--enforce-eager" not in steps and "--no-async" not in steps


def test_of_two_servers_in_one_run_only_what_is_known_of_the_incidents_own_is_used():
    servers = [server(dtype="bfloat16") | {"pid": 1}, server(dtype="float16") | {"pid": 2}]
    setups = [next(iter(assemble([*servers, hop(pid=pid)]))).setup for pid in (1, 2, 3)]
    assert [each.get("dtype") for each in setups] == ["bfloat16", "float16", None]
    assert setups[2]["engine"] == "vllm"


def test_a_run_with_no_known_engine_still_has_its_settings():
    start = record(Event.RUN_START, settings={"recover": True})
    assert "--recover" not in advice_on([start, *nan_from(kind="transient")])


@pytest.mark.parametrize("value", [None, 10])
def test_a_nan_is_headlined_as_a_nan(value):
    row = hop(Event.LOGITS, None, cause="nan_logits", logits_max="nan")
    records = [row, hop(value=value, cause="nan_logits")]
    assert explain(records).stdout.startswith("request r: the logits held NaN\n")
    assert explain(records, "--markdown").stdout.startswith("# The logits held NaN\n")


def test_the_markdown_has_the_servers_facts_and_the_second_try():
    facts = server(tensor_parallel=2, drafter="eagle", draft_checkpoint="head", draft_tokens=3)
    page = explain([facts, record(Event.RETRY, "r"), *NAN], "--markdown").stdout
    expected = [
        *("- checkpoint: `acme/llama`", "- dtype: `float16`", "- KV dtype: `fp8`"),
        *("- quantization: `awq`", "- parallelism: `tensor 2, pipeline 1`"),
        *("- drafter: `eagle, head, 3 draft tokens`", "after a second try"),
    ]
    assert [each for each in expected if each not in page] == []


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("secret/llama", "llama"),
        ("./secret/llama/", "llama"),
        ("runs/secret plan/llama", "llama"),
        ("{}/secret/llama", "llama"),
        ("{}/secret/models--acme--llama/snapshots/0a1b", "acme/llama"),
        ("s3://secret/llama", "llama"),
    ],
)
def test_the_markdown_has_no_folder_of_the_checkpoint(tmp_path, monkeypatch, path, name):
    monkeypatch.chdir(tmp_path)
    path = path.format(tmp_path)
    if "://" not in path:
        (tmp_path / path).mkdir(parents=True)
    records = [
        server(checkpoint=checkpoint_name(path)),
        record(Event.PROBES, adapter="vLLM", attached=["a"], model=path),
        record(Event.REQUEST, "r", model=path),
        *NAN,
    ]
    assert "secret" in explain(records).stdout
    page = explain(records, "--markdown").stdout
    assert f"- checkpoint: `{name}`" in page and "secret" not in page


def test_a_name_on_the_hub_is_kept_whole():
    records = [server(checkpoint=checkpoint_name("acme/llama")), *NAN]
    records.append(record(Event.REQUEST, "r", model="acme/llama"))
    assert explain(records, "--markdown").stdout.count("`acme/llama`") == 2


def test_the_log_has_the_facts_once_and_only_after_a_fault(tmp_path):
    source = """
    import sys
    from tokensan.tracer.write.server_facts import ServerFacts, record_server
    record_server(ServerFacts("vllm", "a/b", "torch.bfloat16", "fp8", True, True))
    print("serving", file=sys.stderr)
    fault("a"), fault("b")
    """
    log = finish(python(FAULTS, source), tmp_path).stderr
    first, *lines = log.splitlines()
    events = [json.loads(line)["event"] for line in lines]
    assert (first, events[0], events.count("server_facts")) == ("serving", "server_facts", 1)
    assert "- dtype: `bfloat16`" in tokensan("explain", "-", "--markdown", stdin=log).stdout
