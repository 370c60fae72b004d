"""A NaN in real SGLang: its origin is found, and its KV reaches nobody."""

import json
import re
import shutil

import pytest

from tests.differential.origins import NAMED, WRONG
from tests.real_sglang.origin_sweep import FAMILIES, PROMPT, origin_of, planted, sweep
from tests.real_sglang.servers import bystander, request
from tests.real_vllm import checkpoints, other_checkpoints
from tests.support.client import page
from tests.support.wrapped import wait_until

KEY = "test"
OF_THE_DEVICE = "realtime_tokens|graph_passes|scheduler_|cpu_seconds"
OF_THE_START = "/freeze_gc"  # which SGLang calls itself, if its port is open by then
BROKEN = "model.layers.1.mlp.down_proj.weight"


def broken(after="", **params):
    return request(planted("weight", BROKEN) + after, **{"prompt": PROMPT, **params})


def administer(server, path, **body):
    with server._open(path, body, Authorization=f"Bearer {KEY}") as response:
        assert response.status == 200, response.read()


@pytest.mark.parametrize("count", [1, pytest.param(6, marks=pytest.mark.wide)])
@pytest.mark.parametrize("name", FAMILIES)
def test_no_origin_is_wrong_and_a_fault_that_repeats_is_named(start, name, count):
    family = FAMILIES[name]
    results = [*sweep(start("drop", **family.options()), family, seed=count, count=count)]
    assert [each for each in results if each[2] == WRONG] == []
    assert {result for fault, _, result in results if fault.kind != "one-off"} == {NAMED}


def test_weights_are_named_and_the_recomputation_is_no_request(start):
    server = start("drop", model_path=other_checkpoints.experts(), enable_metrics=True)

    def meet(name, prompt=PROMPT):
        return origin_of(server, request(planted("weight", name), prompt))

    fused = meet("model.layers.1.self_attn.qkv_proj.weight")
    assert fused["checkpoint_name"] == "model.layers.1.self_attn.q_proj.weight"
    assert fused["affects_everyone"]
    expert = meet("model.layers.1.mlp.experts.w2_weight")
    assert (expert["layer"], expert["expert"]) == (1, 1)
    table = meet("model.embed_tokens.weight", [300, 301, 1, 302])
    assert (table["parameter"], table["position"]) == ("model.embed_tokens.weight", 2)
    head = meet("lm_head.weight")
    assert (head["parameter"], head["position"]) == ("lm_head.weight", len(PROMPT) - 1)
    assert len(server.trace.incidents()) == 4
    assert server.run(request(planted("nothing")))[0].status == 200
    counts = re.findall(r"^sglang:num_requests_total\S* (\S+)", page(server.port, "/metrics"), re.M)
    assert sum(map(float, counts)) == 1 and "tokensan-recomputation" not in server.log.read_text()


def test_a_recomputation_is_in_no_request_metric(start):
    """Only the counters of the work that the device has done may show it."""

    def counters(**variables):
        server = start("drop", variables=variables, enable_metrics=True)
        server.run(request("layer,0,2,once", PROMPT))
        assert server.is_idle_with_no_leak()
        rows = re.findall(
            r"^sglang:(\w+_(?:total|count))(\S*) (\S+)", page(server.port, "/metrics"), re.M
        )
        found = {
            (name, labels): value
            for name, labels, value in rows
            if float(value) and not re.search(f"{OF_THE_DEVICE}|{OF_THE_START}", name + labels)
        }
        return len(server.trace.records("nan_origin")), found

    searches, without = counters(TOKENSAN_NAN_ORIGIN="0")
    assert searches == 0 and {"num_requests_total", "prompt_tokens_total"} <= {
        n for n, _ in without
    }
    assert counters() == (1, without)


def test_a_recomputation_that_waits_is_not_in_the_gauge_of_the_queue(start):
    options = {"max_running_requests": 1, "decode_log_interval": 1, "enable_metrics": True}
    server = start("trace", model_path=checkpoints.deep(), admin_api_key=KEY, **options)
    administer(server, "/slow_down", forward_sleep_time=0.1)
    with server._open("/generate", broken(max_new_tokens=200, ignore_eos=True)):
        wait_until(lambda: server.log.read_text().count("#queue-req: 1") > 1)
        metrics = page(server.port, "/metrics")
    gauges = re.findall(r"^sglang:num_(running|queue)_reqs\S* (\S+)", metrics, re.M)
    assert dict(gauges) == {"running": "1.0", "queue": "0.0"}


def test_a_nan_that_spread_from_a_drafts_row_is_not_put_a_layer_too_late(start):
    server = start("drop", model_path=checkpoints.deep(), drafter="NGRAM")
    found = origin_of(server, request("layer,1,3"))
    assert (found["layer"], found["between"]) == (None, ["the KV of layer 1", "the KV of layer 3"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(each, marks=pytest.mark.wide)
            for each in ({"overlap": False}, {"tp_size": 2})
        ),
    ],
)
def test_a_recomputation_makes_way_for_clients_and_operators(start, options):
    model = checkpoints.deep()
    limits = {"chunked_prefill_size": 2, "max_queued_requests": 1, "max_running_requests": 1}
    server = start("trace", model_path=model, admin_api_key=KEY, **limits, **options)

    # The recomputation waits in the queue for as long as its suspect runs.
    suspect = broken(prompt=PROMPT[:4], max_new_tokens=60, ignore_eos=True)
    assert server.run(suspect, bystander(max_new_tokens=1))[1].status == 200

    for path, body, why in (
        ("/flush_cache", {}, "flushed"),
        ("/update_weights_from_disk", {"model_path": model}, "weights were changed"),
        ("/release_memory_occupation", {"tags": ["kv_cache"]}, "or released"),
    ):
        server.run(suspect := broken(prompt=PROMPT * 6, max_new_tokens=1))
        administer(server, path, **body)  # with dozens of the recomputation's chunks to go
        assert why in server.trace.incidents(suspect["rid"])[0]["nan_origin"]["missing"]
    administer(server, "/resume_memory_occupation", tags=["kv_cache"])
    server.run(suspect := broken(prompt=PROMPT * 6, max_new_tokens=1))
    administer(server, "/abort_request", abort_all=True)
    wait_until(lambda: server.trace.incidents(suspect["rid"])[0].get("nan_origin"))
    administer(server, "/flush_cache")
    assert "aborted" in server.trace.incidents(suspect["rid"])[0]["nan_origin"]["missing"]
    assert server.trace.records("probe_error") == []
    assert "tokensan-recomputation" not in server.log.read_text()


def test_weights_are_checked_when_they_change(start):
    sound = checkpoints.deep()
    zero = checkpoints.deep_with(
        "zero", lambda weights: [each.fill(0) for each in weights.values()]
    )
    server = start("drop", model_path=checkpoints.deep_with_nan(BROKEN), admin_api_key=KEY)

    def status_after(model):
        administer(server, "/flush_cache?timeout=30")  # a reply may come a step before idleness
        administer(server, "/update_weights_from_disk", model_path=model)
        return server.run(bystander())[0].status

    assert [status_after(sound), status_after(zero)] == [200, 500]
    with server._open("/health") as response:
        assert response.status == 503
    assert status_after(sound) == 200
    server.run(broken())
    administer(server, "/flush_cache?timeout=30")
    for path in ("/release_memory_occupation", "/resume_memory_occupation"):
        administer(server, path, tags=["weights"])
    server.run(bystander())
    at_load, reloaded, *_, woken = (
        each["weight"] for each in server.trace.records("weight_broken")
    )
    assert (at_load["parameter"], at_load["after"]) == (BROKEN, "load")
    assert (reloaded["defect"], reloaded["after"]) == ("all_zero", "reload")
    assert (woken["parameter"], woken["after"]) == (BROKEN, "wake_up")
    assert server.trace.records("probe_error") == []


@pytest.mark.wide
def test_stock_sglang_answers_from_weights_that_are_all_zero(start):
    zero = checkpoints.deep_with(
        "zero", lambda weights: [each.fill(0) for each in weights.values()]
    )
    (reply,) = start(model_path=zero).run(bystander())
    assert (reply.status, set(reply.token_ids)) == (200, {0})


@pytest.mark.wide
def test_an_adapter_is_named(start, tmp_path):
    name, _, path = other_checkpoints.lora(2, first_value="nan")
    config = (path := shutil.copytree(path, tmp_path / name)) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"peft_type": "LORA"}))
    server = start("drop", lora_paths=f"{name}={path}", lora_backend="torch_native")
    (at_load,) = (each["weight"] for each in server.trace.records("weight_broken"))
    origin = origin_of(server, request() | {"lora_path": name})
    expected = name, "model.layers.0.self_attn.o_proj.lora_B.weight"
    assert [(each["adapter"], each["parameter"]) for each in (at_load, origin)] == [expected] * 2
    assert server.run(bystander())[0].status == 200


@pytest.mark.wide
def test_assert_stops_the_server_only_after_the_origin_is_found(start):
    server = start("assert", model_path=checkpoints.deep(), chunked_prefill_size=16)
    server.run(broken())
    (record,) = server.trace.records("nan_origin")
    assert record["nan_origin"]["parameter"] == BROKEN and server.has_crashed()


@pytest.mark.parametrize(
    ("policy", "cache"),
    [("clamp", "auto"), ("drop", "fp8_e4m3")]
    + [pytest.param(None, cache, marks=pytest.mark.wide) for cache in ("auto", "fp8_e4m3")],
)
def test_freed_pages_harm_no_later_request(start, policy, cache):
    options = {"page_size": 16, "max_total_tokens": 96, "context_length": 80}
    server = start(policy, variables={"CPU_RIG_WHOLE_PAGES": "1"}, kv_cache_dtype=cache, **options)

    def later():
        return [request(prompt=[400 + each, 7, 8], max_new_tokens=20) for each in range(4)]

    expected = server.tokens(*later())
    for _ in range(2):
        assert server.is_idle_with_no_leak()
        server.run(request("layer,0,0", prompt=PROMPT[:20], max_new_tokens=40))
        found = server.tokens(*later())
    assert (found == expected) == bool(policy)
    if policy:
        assert server.trace.records("nan_origin")
        assert server.trace.records("probe_error") == []
