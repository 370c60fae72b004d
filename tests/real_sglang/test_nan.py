"""A NaN in real SGLang: its origin is found, its KV reaches nobody, and its request is healed."""

import json
import random

import pytest

from tests.real_sglang.servers import bystander, request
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
    [(None, "auto"), ("drop", "auto"), ("clamp", "auto"), (None, "fp8_e4m3"), ("drop", "fp8_e4m3")],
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


@pytest.mark.parametrize("policy", [None, "drop"])
@pytest.mark.parametrize("together", [False, True], ids=["later", "together"])
def test_a_poisoned_chunk_leaves_the_radix_cache(start, policy, together):
    """The NaN is born in a first chunk, which is published before any logits are used."""
    server = start(policy, chunked_prefill_size=16)
    (expected,) = server.tokens(request(prompt=PROMPT))
    assert server.is_idle_with_no_leak()
    faulty, same = request(f"layer,0,{16 - len(PROMPT)},once", PROMPT), request(prompt=PROMPT)
    if together:
        batch = {name: [faulty[name], same[name]] for name in ("rid", "input_ids")}
        with server._open("/generate", same | batch) as response:
            chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        own = [each for each in chunks if each.get("meta_info", {}).get("id") == same["rid"]]
        found = own[-1]["output_ids"]
    else:
        _, found = server.tokens(faulty, same)
    assert (found == expected) == bool(policy)
    assert server.is_idle_with_no_leak() and server.trace.records("probe_error") == []


def test_a_transient_nan_gives_junk_with_status_200_without_the_guard(start):
    sound, broken = start().run(request(), request("layer,0,3,once"))
    assert broken.status == 200 and broken.token_ids != sound.token_ids


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"overlap": False},
        {"drafter": "EAGLE"},
        {"tp_size": 2},
        pytest.param({"drafter": "NGRAM"}, marks=pytest.mark.wide),
    ],
    ids=str,
)
def test_a_transient_nan_is_healed_and_a_lasting_one_fails(start, options):
    server = start("drop", **options)
    (unharmed,) = server.tokens(bystander(max_new_tokens=12))
    kinds = [
        (0, {}),
        (3, {"return_logprob": True}),
        (4, {"frequency_penalty": 2, "repetition_penalty": 1.5, "max_new_tokens": 12}),
        (2, {"regex": "(ab|cd){6}"}),
    ]
    for at, fields in kinds:
        (expected,) = server.tokens(request(**fields))
        beside, healed = server.run(
            bystander(max_new_tokens=12), request(f"layer,0,{at},once", **fields)
        )
        assert (healed.status, healed.token_ids, beside.token_ids) == (200, expected, unharmed)
        assert healed.logprob_ids in ([], expected)
    assert server.run(request("layer,0,3"))[0].status == 500
    assert server.is_idle_with_no_leak() and server.trace.records("probe_error") == []
    outcomes = [each["outcome"] for each in server.trace.incidents()]
    assert outcomes == ["recovered"] * len(kinds) + ["request_failed"]
