"""The audit finds KV that a request's tokens did not make, in real vLLM."""

import pytest
from safetensors.torch import load_file, save_file

from tests.differential import prose
from tests.differential.mismatches import (
    BLOCK,
    OTHER_ID,
    SOURCES,
    WHOLE_BLOCK,
    assert_found,
    corruptions,
    prompt,
    summary,
)
from tests.real_vllm import checkpoints, checks, other_checkpoints
from tests.real_vllm.differential_rows import store_keyed_by_tokens
from tests.real_vllm.engines import Sample
from tests.real_vllm.origin_sweep import ENVIRONMENT
from tests.real_vllm.rig import V1_17, V2_36
from tests.real_vllm.servers import Server
from tests.real_vllm.traffic import bystander, planted, victim

EVERY = ENVIRONMENT | {"TOKENSAN_AUDIT": "1"}
wide = pytest.mark.wide


def corrupted(engine, number, fault, **where):
    prompts = prompt(2 * number), prompt(2 * number + 1)
    arguments = {"name": f"r{number}", "prompts": prompts, "fault": tuple(fault), **where}
    return [
        Sample(**each)
        for each in engine.call("tests.real_vllm.inside.kv:run_corrupted", **arguments)
    ]


def incidents(engine):
    checks.assert_guard_is_sound(engine.trace)
    return engine.trace.incidents()


@pytest.mark.parametrize(
    ("runner", "source", "count", "ranks"),
    [
        (V2_36, "computed", 4, 1),
        (V2_36, "offload", 4, 1),
        *(pytest.param(V2_36, source, 40, 1, marks=wide) for source in SOURCES),
        *(pytest.param(V2_36, source, 20, 2, marks=wide) for source in SOURCES[:2]),
        pytest.param(V1_17, "computed", 8, 1, marks=wide),
    ],
)
def test_each_kind_is_found_at_its_place_and_harms_only_a_stream(
    start, runner, source, count, ranks
):
    """Every other reply is not streamed, and so is healed."""
    offloads = {"kv_offloading_size": 0.02} if source == "offload" else {}
    engine = start(runner, "drop", EVERY, tensor_parallel_size=ranks, **offloads)
    stock, faults, outcomes = start(runner), [*corruptions(f"{source}{count}", count, 2)], []
    for number, fault in enumerate(faults):
        streams = (number + number // 4) % 2 == 1
        rank = ranks - 1 or None
        faulty, other = corrupted(engine, number, fault, source=source, rank=rank, streams=streams)
        if streams:
            checks.assert_failed_by_guard(faulty)
        else:
            (right,) = stock.run(bystander(prompt=prompt(2 * number), max_tokens=6, logprobs=1))
            assert (faulty.token_ids, faulty.text) == (right.token_ids, right.text)
            assert faulty.logprobs == [pytest.approx(each, abs=1e-3) for each in right.logprobs]
        assert (other.finish_reason, len(other.logprobs)) == ("length", 8)
        outcomes.append("request_failed" if streams else "recovered")
    assert_found(incidents(engine), faults, source, ranks, outcomes)
    assert engine.call("blocks_in_use") == 0


@pytest.mark.parametrize("policy", [None, "drop"])
def test_a_reply_that_a_stop_string_ends_waits_too(start, policy):
    engine, clean = start(V2_36, policy, EVERY), {"prompt": prompt(0), "cache_salt": "apart"}
    stop = {"stop": [*"aeio"], "min_tokens": 4, "max_tokens": 30}
    faulty, _ = corrupted(engine, 0, WHOLE_BLOCK, streams=False, **stop)
    (right,) = engine.run(bystander(**clean, **stop, logprobs=1))
    assert {faulty.stop_reason, right.stop_reason} <= {*"aeio"}
    assert (faulty.finish_reason, right.finish_reason) == ("stop", "stop")
    is_right = faulty.logprobs == [pytest.approx(each, abs=1e-3) for each in right.logprobs]
    assert is_right == (policy == "drop")


@pytest.mark.parametrize("policy", [None, "trace", "drop"])
def test_a_wrong_block_stays_in_the_prefix_cache_only_without_drop(start, alone, policy):
    engine, later = start(V2_36, policy, EVERY), bystander(prompt=prompt(0))
    faulty, _ = corrupted(engine, 0, WHOLE_BLOCK)
    (got,) = engine.run(later)
    assert (faulty.finish_reason, got.finish_reason) == (
        "error" if policy == "drop" else "length",
        "length",
    )
    assert (got.token_ids == alone(V2_36, later)) == (policy == "drop")
    if policy == "trace":
        sources = [(each["outcome"], each["kv_mismatch"]["source"]) for each in incidents(engine)]
        assert sources == [("observed", "computed"), ("observed", "prefix_cache")]


@wide
@pytest.mark.parametrize(("runner", "policy"), [(V2_36, None), (V2_36, "drop"), (V1_17, "drop")])
def test_a_mangled_copy_in_a_store_that_ignores_salts_is_not_loaded_again(start, runner, policy):
    engine = start(runner, policy, EVERY, **store_keyed_by_tokens())

    def ask(**fields):
        assert engine.call("forget_prefixes")
        return engine.run(bystander(prompt=prompt(0), **fields))[0]

    right = ask().token_ids
    for path in engine.folder.glob("store/*/*layers.1.*"):
        save_file({name: -values for name, values in load_file(path).items()}, path)
    first, *later = ask(), ask(), ask(cache_salt="another user")
    assert first.finish_reason == ("error" if policy else "length")
    assert [each.token_ids == right for each in later] == [bool(policy)] * 2
    if policy:
        (found,) = (each["kv_mismatch"] for each in incidents(engine))
        assert summary(found) == ("unknown", 0, 3 * BLOCK, 1)
        assert found["source"] == ("connector" if runner is V2_36 else None)
        assert "may ignore cache salts" in engine.log.read_text()


@wide
def test_each_kind_is_found_in_an_fp8_cache(start):
    engine = start(V2_36, "drop", EVERY, dtype="float16", kv_cache_dtype="fp8_e5m2")
    faults = [*corruptions("fp8_e5m2", 20, 2)]
    for number, fault in enumerate(faults):
        corrupted(engine, number, fault)
    assert_found(incidents(engine), faults, "computed", 1, ["request_failed"] * len(faults))


def wrong_token(**fields):
    return planted("prompt", OTHER_ID, at=20, once=True, prompt=prompt(0), **fields)


@wide
@pytest.mark.parametrize(
    ("policy", "hindrance"), [(None, None), ("drop", None), ("drop", "flush"), ("drop", "input")]
)
def test_a_running_request_that_holds_a_wrong_block_fails_in_turn(start, policy, hindrance):
    """It fails too if a flush ends its audit, or its input cannot be computed again."""
    engine = start(V2_36, policy, {"TOKENSAN_AUDIT": "0.99"})
    engine.run(bystander())  # leaves its turn to the next that is at risk
    if hindrance:
        engine.call("tests.real_vllm.inside.kv:hinder_later_audits", by=hindrance)
    short = bystander(prompt=prompt(0), max_tokens=1, join_at=2)
    holder, sharer = engine.run(wrong_token(max_tokens=16, logprobs=1), short)
    assert (sharer.finish_reason, sharer.cached_tokens) == ("length", 48)
    if policy:
        checks.assert_failed_by_guard(holder)
        first, second = incidents(engine)
        assert (first["outcome"], second["outcome"]) == ("observed", "request_failed")
        assert ("unchecked" in second["kv_mismatch"]) == bool(hindrance)
    else:
        (right,) = start(V2_36).run(bystander(prompt=prompt(0), max_tokens=16, logprobs=1))
        assert holder.finish_reason == "length"
        assert holder.logprobs != [pytest.approx(each, abs=1e-3) for each in right.logprobs]


@wide
def test_over_http_a_whole_reply_is_healed_and_a_stream_fails(tmp_path):
    with Server(V2_36, tmp_path, "drop", environment={"TOKENSAN_AUDIT": "1"}) as server:
        right = server.complete(victim(prompt=prompt(0), logprobs=0, cache_salt="apart"))
        healed = server.complete(wrong_token(logprobs=0))
        failed = server.complete(wrong_token(logprobs=0, stream=True, cache_salt="stream"))
        assert (healed.status, healed.token_ids) == (200, right.token_ids)
        assert healed.logprobs == pytest.approx(right.logprobs, abs=1e-3)
        assert failed.logprobs[:5] != pytest.approx(right.logprobs[:5], abs=1e-3)
        assert failed.error["code"] == 500 and "kv_mismatch" in failed.error["message"]
        assert server.metric("vllm:request_success_total", 'finished_reason="error"') == 1
        assert server.healthy()
    assert [each["outcome"] for each in incidents(server)] == ["recovered", "request_failed"]


def test_kv_from_before_a_weight_update_is_told_as_such(start):
    def change(weights):
        weights["model.layers.2.self_attn.v_proj.weight"] *= -1

    engine = start(V2_36, "drop", EVERY, model=checkpoints.deep())
    engine.run(bystander(prompt=prompt(0)))
    engine.call(
        "tests.real_vllm.inside.weights:reload", path=checkpoints.deep_with("turned", change)
    )
    stale, fresh = (engine.run(bystander(prompt=prompt(0)))[0] for _ in range(2))
    assert (stale.finish_reason, fresh.finish_reason) == ("error", "length")
    (incident,) = incidents(engine)
    assert summary(incident["kv_mismatch"]) == ("stale_weights", 0, 3 * BLOCK, 2)


CLEAN = {
    "chunks, preemption, a drafter": lambda: {
        "drafter": "self",
        "drafts": 2,
        "max_num_batched_tokens": 48,
        "num_gpu_blocks_override": 16,
        "max_model_len": 96,
    },
    "a window, offloading, fp8": lambda: {
        "model": other_checkpoints.windowed(),
        "kv_offloading_size": 0.02,
        "kv_cache_dtype": "fp8_e5m2",
        "max_num_batched_tokens": 48,
        "dtype": "float16",
    },
    "experts": lambda: {"model": other_checkpoints.experts(), "max_num_batched_tokens": 48},
    "MLA": lambda: {"model": other_checkpoints.latent()},
    "a hybrid": lambda: {"model": other_checkpoints.hybrid(), "dtype": "float16"},
}


@pytest.mark.parametrize(
    ("name", "count"),
    [("a window, offloading, fp8", 6), *(pytest.param(name, 24, marks=wide) for name in CLEAN)],
)
def test_clean_requests_pass(start, name, count):
    engine = start(V2_36, "drop", EVERY, **{"dtype": "bfloat16", **CLEAN[name]()})
    requests = [
        bystander(prompt=prompt(n % 5), max_tokens=1 + n % 6, logprobs=n % 3, join_at=n)
        for n in range(count)
    ]
    samples = engine.run(*requests, step_limit=400)
    assert [(len(each.token_ids), len(each.logprobs)) for each in samples] == [
        (each["max_tokens"],) * 2 for each in requests
    ]
    print("largest error:", prose.assert_all_passed(engine.trace, count))


# The model was trained without a window, and is given one in every other layer.
_WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"] * 15}
TRAINED = {
    "hits, offloading": (300, {"num_gpu_blocks_override": 22, "kv_offloading_size": 0.1}),
    "fp8, hits, preemption": (200, {"num_gpu_blocks_override": 11, "kv_cache_dtype": "fp8_e5m2"}),
    "a drafter, hits": (100, {"drafter": "self", "drafts": 2}),
    "a window, hits": (100, {"hf_overrides": _WINDOW}),
    "long prompts, hits": (
        6,
        {"max_num_batched_tokens": 700, "max_model_len": 4096, "num_gpu_blocks_override": 2000},
    ),
}


@wide
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", TRAINED)
def test_no_false_alarm_on_a_trained_model(start, name):
    count, options = TRAINED[name]
    common = {"model": prose.trained_model(), "dtype": "bfloat16", "disable_log_stats": False}
    common |= {"max_num_batched_tokens": 64, "max_model_len": 160}  # so prefills are chunked
    common["before_start"] = "tests.differential.fast_bfloat16:install"
    engine = start(V2_36, "drop", EVERY, **common | options)
    lengths = (2000, 4000) if "long" in name else None
    requests = [
        bystander(prompt=each, max_tokens=2 + n % 3, temperature=n % 2, seed=n, ignore_eos=True)
        for n, each in enumerate(prose.prompts(name, count, lengths=lengths))
    ]
    for first in range(0, count, 20):
        samples = engine.run(*requests[first : first + 20], step_limit=4000)
        assert {each.finish_reason for each in samples} == {"length"}, incidents(engine)
    counters = engine.call("counters")
    seen = {feature: counters.get(f"vllm:{counter}") for feature, counter in _COUNTERS.items()}
    print(seen, "largest error:", prose.assert_all_passed(engine.trace, count))
    assert all(times for feature, times in seen.items() if feature in name)


_COUNTERS = {
    "hits": "prefix_cache_hits",
    "preemption": "num_preemptions",
    "offloading": "external_prefix_cache_hits",
    "drafter": "spec_decode_num_accepted_tokens",
}
