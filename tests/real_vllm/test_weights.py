"""Weights are checked whenever they change, before a request meets them."""

import pytest

from tests.real_vllm import checkpoints, checks
from tests.real_vllm.rig import V1_17, V2_36
from tests.real_vllm.traffic import bystander

INSIDE = "tests.real_vllm.inside.weights"
KEYS = "model.layers.4.self_attn.k_proj.weight"


def weights_of(engine):
    checks.assert_guard_is_sound(engine.trace)
    records = engine.trace.records("weight_broken")
    return [each["weight"] for each in records if each["request_id"] is None]


def zeroed(name):
    return checkpoints.deep_with(f"zero-{name}", lambda weights: weights[name].fill(0))


@pytest.mark.parametrize("runner", [V1_17, V2_36])
def test_a_nan_in_the_checkpoint_is_named_before_any_request(start, runner):
    (weight,) = weights_of(start(runner, "drop", model=checkpoints.deep_with_nan(KEYS)))
    assert weight == {
        "parameter": "model.layers.4.self_attn.qkv_proj.weight",
        "checkpoint_name": KEYS,
        "layer": 4,
        "defect": "non_finite",
        "count": 1,
        "after": "load",
    }


def test_a_nan_that_a_reload_brings_is_named_at_once(start):
    engine = start(V2_36, "drop", model=checkpoints.deep())
    engine.call(f"{INSIDE}:reload", path=checkpoints.deep_with_nan(KEYS))
    assert [(each["checkpoint_name"], each["after"]) for each in weights_of(engine)] == [
        (KEYS, "reload")
    ]


def test_a_zero_matrix_is_a_fault_only_where_the_model_needs_one(start):
    pruned = start(V2_36, "drop", model=zeroed("model.layers.2.mlp.down_proj.weight"))
    pruned.call(f"{INSIDE}:sleep", level=1)
    pruned.call(f"{INSIDE}:wake_up")
    assert (pruned.run(bystander())[0].finish_reason, weights_of(pruned)) == ("length", [])

    headless = start(V2_36, "drop", model=zeroed("lm_head.weight"))
    assert [each["parameter"] for each in weights_of(headless)] == ["lm_head.weight"]
    checks.assert_failed_by_guard(*headless.run(bystander()))


@pytest.mark.wide
def test_stock_vllm_answers_from_a_head_that_is_all_zero(start):
    (got,) = start(V2_36, model=zeroed("lm_head.weight")).run(bystander())
    assert (got.finish_reason, set(got.token_ids)) == ("length", {0})


@pytest.mark.parametrize("policy", [None, "drop"])
def test_waking_from_level_2_with_no_new_weights_gives_junk_only_without_the_guard(start, policy):
    engine, request = start(V2_36, policy, model=checkpoints.deep()), {"prompt": [*range(300, 340)]}
    (right,) = engine.run(bystander(**request))
    engine.call(f"{INSIDE}:sleep", level=2)
    engine.call(f"{INSIDE}:wake_up")
    (got,) = engine.run(met := bystander(**request))
    if policy is None:
        assert (got.finish_reason, set(got.token_ids)) == ("length", {0})
        return
    checks.assert_failed_by_guard(got)
    (weight,) = weights_of(engine)
    assert (weight["defect"], weight["after"]) == ("all_zero", "wake_up")
    (incident,) = engine.trace.incidents(met["request_id"])
    assert (incident["cause"], incident["outcome"]) == ("broken_weight", "request_failed")

    engine.call(f"{INSIDE}:write", path=checkpoints.deep())
    assert engine.run(bystander(**request))[0].token_ids == right.token_ids


def test_a_trainers_own_order_of_calls_is_no_fault(start):
    engine = start(V2_36, "drop", model=checkpoints.deep())
    expected = checks.tokens(engine.run(bystander()))
    engine.call(f"{INSIDE}:sleep", level=2)
    engine.call(f"{INSIDE}:wake_up", tags=["weights"])
    engine.call(f"{INSIDE}:write", path=checkpoints.deep())
    engine.call(f"{INSIDE}:wake_up")
    assert (checks.tokens(engine.run(bystander())), weights_of(engine)) == (expected, [])


@pytest.mark.parametrize("recover", ["0", "1"])
def test_an_origin_is_of_the_weights_that_the_request_met(start, recover):
    broken = checkpoints.deep_with_nan(KEYS)
    engine = start(V2_36, "drop", {"TOKENSAN_RECOVER": recover}, model=broken)
    later = checkpoints.deep_with_nan("model.layers.1.mlp.down_proj.weight")
    engine.call(f"{INSIDE}:generate_and_write", prompt=[300, 301], path=later)
    (record,) = engine.trace.records("nan_origin")
    assert record["nan_origin"]["checkpoint_name"] == KEYS
