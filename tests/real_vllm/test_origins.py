"""A NaN's origin is named in every family of models, by vLLM's own recomputation."""

import pytest

from tests.differential.origins import NAMED, WRONG
from tests.real_vllm import checks, other_checkpoints
from tests.real_vllm.origin_sweep import (
    FAMILIES,
    PROMPT,
    environment_of,
    origins_of,
    plant,
    sweep,
)
from tests.real_vllm.rig import V2_36
from tests.real_vllm.traffic import bystander, victim


def meets(engine, **fields):
    engine.run(request := victim(**{"prompt": PROMPT, "max_tokens": 2, **fields}))
    return origins_of(engine, [request])[0]


def a_fused_weight_has_its_checkpoints_name(engine):
    plant(engine, "weight", name="model.layers.1.self_attn.qkv_proj.weight", index=70)
    origin = meets(engine)
    assert origin["checkpoint_name"] == "model.layers.1.self_attn.k_proj.weight"
    assert origin["affects_everyone"]


def an_expert_is_named(engine):
    name = "model.layers.1.mlp.experts.routed_experts.w2_weight"
    plant(engine, "weight", name=name, index=1, rank=1)  # of that rank's two
    origin = meets(engine)
    assert (origin["layer"], origin["expert"], origin["parameter"]) == (1, 3, name)
    assert origin["checkpoint_name"] == "model.layers.1.mlp.experts.3.down_proj.weight"
    assert "affects_everyone" not in origin


def an_adapter_is_named(engine):
    sound = bystander(lora=other_checkpoints.lora(1))
    expected = checks.tokens(engine.run(sound))
    origin = meets(engine, lora=other_checkpoints.lora(2, first_value="nan"))
    assert (origin["adapter"], origin["kind"]) == ("adapter-2", "weight")
    assert origin["parameter"] == "model.layers.0.self_attn.o_proj.lora_b"
    assert checks.tokens(engine.run(sound)) == expected
    (at_load,) = [each["weight"] for each in engine.trace.records("weight_broken")]
    assert (at_load["adapter"], at_load["parameter"]) == ("adapter-2", origin["parameter"])


def an_encoder_is_named(engine):
    plant(engine, "overflow", name=f"{FAMILIES['vision'].overflows[0]}.weight")
    origin = meets(engine, **FAMILIES["vision"].request())
    assert (origin["encoder"], origin["layer"]) == ("vision_tower", None)
    assert (origin["kind"], origin["dtype"]) == ("overflow", "float16")


def graphs_are_used_again_afterwards(engine):
    replays = "tests.real_vllm.inside.nan:graph_replays"
    before = engine.call(replays)
    assert engine.run(bystander(max_tokens=4))[0].finish_reason == "length"
    assert engine.call(replays) >= before + 3


SLOW_TO_START = ("hybrid", "Llama, compiled")
FURTHER = {
    "Llama, with a drafter": a_fused_weight_has_its_checkpoints_name,
    "Llama, compiled": graphs_are_used_again_afterwards,
    "mixture of experts, on two ranks": an_expert_is_named,
    "LoRA": an_adapter_is_named,
    "vision": an_encoder_is_named,
}


@pytest.mark.parametrize(
    ("name", "count"),
    [(name, 1) for name in FAMILIES if not name.startswith(SLOW_TO_START)]
    + [pytest.param(name, 6, marks=pytest.mark.wide) for name in FAMILIES],
)
def test_no_origin_is_wrong_and_a_fault_that_repeats_is_named(start, name, count):
    family = FAMILIES[name]
    engine = start(V2_36, "drop", environment_of(family), **family.options())
    results = sweep(engine, family, seed=count, count=count)
    assert [each for each in results if each[2] == WRONG] == []
    assert {result for fault, _, result in results if fault.kind != "one-off"} == {NAMED}
    FURTHER.get(name, lambda engine: None)(engine)
    assert engine.call("blocks_in_use") == 0
