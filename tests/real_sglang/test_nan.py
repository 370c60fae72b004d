"""A NaN in real SGLang: its origin is found, and its KV reaches nobody."""

import random

import pytest

from tests.real_sglang.servers import request
from tests.real_vllm import checkpoints

LAYERS = 6
PROMPT = [*range(300, 340)]
# A checkpoint's name for a weight, and SGLang's.
MODULES = {
    "self_attn.k_proj": "self_attn.qkv_proj",
    "self_attn.o_proj": "self_attn.o_proj",
    "mlp.up_proj": "mlp.gate_up_proj",
    "mlp.down_proj": "mlp.down_proj",
    "input_layernorm": "input_layernorm",
    "post_attention_layernorm": "post_attention_layernorm",
}
SWEEP = list(zip(random.Random(0).sample(range(LAYERS), LAYERS), MODULES, strict=True))


def origin(server, asked, *names):
    assert server.run(asked)[0].status == 500
    assert server.is_idle_with_no_leak() and server.trace.records("probe_error") == []
    (incident,) = server.trace.incidents(asked["rid"])
    return tuple(incident["nan_origin"][name] for name in names)


@pytest.mark.parametrize(
    ("layer", "module", "options"),
    [(*place, {}) for place in SWEEP]
    + [(*SWEEP[2], {"tp_size": 2}), (*SWEEP[3], {"drafter": "NGRAM"})],
)
def test_a_nan_weight_is_named(start, layer, module, options):
    model = checkpoints.deep_with_nan(f"model.layers.{layer}.{module}.weight")
    server = start("drop", model_path=model, **options)
    expected = (layer, f"model.layers.{layer}.{MODULES[module]}.weight", "weight", True)
    assert origin(server, request(), "layer", "parameter", "kind", "affects_everyone") == expected


@pytest.mark.parametrize(
    ("weight", "row", "position"),
    [("model.embed_tokens.weight", 317, 17), ("lm_head.weight", 9, 39)],
)
def test_a_nan_outside_the_layers_is_named(start, weight, row, position):
    server = start("drop", model_path=checkpoints.deep_with_nan(weight, row))
    found = origin(server, request(prompt=PROMPT), "layer", "parameter", "position")
    assert found == (None, weight, position)


def test_an_overflow_is_told_from_a_broken_weight(start):
    def enlarge(weights):
        for name, factor in (("gate", 20), ("up", 20), ("down", 200)):
            weights[f"model.layers.2.mlp.{name}_proj.weight"] *= factor

    server = start("drop", model_path=checkpoints.deep_with("large", enlarge), dtype="float16")
    found = origin(server, request(prompt=PROMPT), "layer", "kind", "dtype", "parameter")
    assert found == (2, "overflow", "float16", None)


def test_a_one_off_nan_is_bracketed(start):
    server = start("drop", model_path=checkpoints.deep())
    for layer, at in enumerate(random.Random(0).sample(range(6), LAYERS - 1)):
        asked = request(f"layer,{layer},{at}", prompt=PROMPT)
        found = origin(server, asked, "layer", "position", "kind")
        assert found == (layer, len(PROMPT) + at - 1, "transient")


def test_a_nan_that_spread_from_a_drafts_row_is_not_put_a_layer_too_late(start):
    server = start("drop", model_path=checkpoints.deep(), drafter="NGRAM")
    found = origin(server, request("layer,1,3"), "layer", "kind", "between")
    assert found == (None, "unknown", ["the KV of layer 1", "the KV of layer 3"])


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
    if policy:  # An fp8 cache may hide where a NaN was born.
        assert bool(server.trace.records("nan_origin")) == (cache == "auto")
        assert server.trace.records("probe_error") == []
