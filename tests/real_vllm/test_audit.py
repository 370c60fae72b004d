"""The audit finds KV that a request's tokens did not make, in real vLLM."""

import pytest

from tests.differential.mismatches import BLOCK, KINDS, Corruption, corruptions, prompt, summary
from tests.real_vllm import checkpoints, checks, other_checkpoints
from tests.real_vllm.engines import Sample
from tests.real_vllm.origin_sweep import ENVIRONMENT
from tests.real_vllm.rig import V1_17, V2_36
from tests.real_vllm.traffic import bystander
from tests.support.wrapped import wait_until

EVERY = ENVIRONMENT | {"TOKENSAN_AUDIT": "1"}
WHOLE_BLOCK = Corruption("foreign", BLOCK, BLOCK, None)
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
    ("runner", "count", "ranks"),
    [
        (V2_36, 8, 1),
        *(
            pytest.param(*each, marks=wide)
            for each in [(V2_36, 100, 1), (V2_36, 9, 2), (V1_17, 8, 1)]
        ),
    ],
)
def test_each_kind_is_found_at_its_place_and_fails_only_its_request(start, runner, count, ranks):
    engine = start(runner, "drop", EVERY, tensor_parallel_size=ranks)
    kinds = [each for each in KINDS if ranks == 1 or each != "wrong_token"]
    faults = [*corruptions(count, count, layers=2, kinds=kinds)]
    for number, fault in enumerate(faults):
        victim, other = corrupted(engine, number, fault, rank=ranks - 1)
        checks.assert_failed_by_guard(victim)
        assert (other.finish_reason, len(other.logprobs)) == ("length", 8)
    found = incidents(engine)
    assert [summary(each["kv_mismatch"]) for each in found] == [each.expected() for each in faults]
    assert [each["kv_mismatch"]["owner"] for each in found] == [
        f"r{number}-other" if each.kind == "foreign" else None for number, each in enumerate(faults)
    ]
    assert {(each["outcome"], each["kv_mismatch"]["source"]) for each in found} == {
        ("request_failed", "computed")
    }
    assert engine.call("blocks_in_use") == 0


@pytest.mark.parametrize("policy", [None, "trace", "drop"])
def test_a_wrong_block_stays_in_the_prefix_cache_only_without_drop(start, alone, policy):
    engine, later = start(V2_36, policy, EVERY), bystander(prompt=prompt(0))
    victim, _ = corrupted(engine, 0, WHOLE_BLOCK)
    (got,) = engine.run(later)
    assert (victim.finish_reason, got.finish_reason) == (
        "error" if policy == "drop" else "length",
        "length",
    )
    assert (got.token_ids == alone(V2_36, later)) == (policy == "drop")
    if policy == "trace":
        sources = [(each["outcome"], each["kv_mismatch"]["source"]) for each in incidents(engine)]
        assert sources == [("observed", "computed"), ("observed", "prefix_cache")]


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
    assert incidents(engine) == []
    wait_until(lambda: engine.trace.records("kv_audits"))
    wait_until(
        lambda: (
            sum(each["passed"] + each["skipped"] for each in engine.trace.records("kv_audits"))
            == count
        )
    )
    assert sum(each["skipped"] for each in engine.trace.records("kv_audits")) == 0
