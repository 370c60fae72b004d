"""Ids and positions that index something other than the embedding layer. Nothing is planted, but
where a test says so."""

import subprocess

import pytest

from tests.real_vllm import checks
from tests.real_vllm.other_checkpoints import IMAGE_MARKER, llava
from tests.real_vllm.rig import V1_17, V2_36
from tests.real_vllm.traffic import bystander, planted, victim

MODELS = "tests.real_vllm.inside.models"
IMAGE = {"prompt": "an <image>", "image": "red"}


def assert_fails_alone(engine, faulty, bystander_tokens):
    failed, unharmed = engine.run(faulty, bystander())
    checks.assert_failed_by_guard(failed)
    assert unharmed.token_ids == bystander_tokens
    checks.assert_still_serving(engine, bystander_tokens)
    return checks.only_incident(engine.trace, faulty)


def test_penalties_on_a_prompt_of_embeddings_meet_an_earlier_requests_placeholders(start):
    embedded = victim(embeds=32, repetition_penalty=1.2)
    stock = start(V1_17, enable_prompt_embeds=True)
    (expected,) = stock.run(bystander())
    assert checks.symptom(stock, embedded) == "RuntimeError"

    engine = start(V1_17, "drop", enable_prompt_embeds=True)
    engine.run(bystander())
    assert engine.run(embedded)[0].finish_reason == "length"
    checks.assert_still_serving(engine, expected.token_ids)
    incident = checks.only_incident(engine.trace, embedded)
    assert (incident["origin"], incident["value"]) == ("penalty_prompt_ids", -1)
    assert incident["outcome"] == "continued"
    assert "a prompt of embeddings has no ids" in engine.trace.explain()


@pytest.mark.parametrize(
    ("fields", "stock", "origin", "named"),
    [
        ({"stop_token_ids": [5000], "min_tokens": 2}, "IndexError", "parameters", "stop_token_ids"),
        ({"allowed_token_ids": [IMAGE_MARKER]}, "IndexError", "parameters", "allowed_token_ids"),
        ({"bad_words": ["<image>"]}, "IndexError", "parameters", "bad_words"),
        ({**IMAGE, "prompt_logprobs": 1}, "RuntimeError", "prompt", "prompt_logprobs"),
        ({"prompt": [5, -(2**40)], "detokenize": False}, "OverflowError", "prompt", str(-(2**40))),
    ],
    ids=["stop-ids", "allowed-ids", "bad-words", "prompt-logprobs", "past-int32"],
)
def test_an_id_that_0_17_1_lets_in_fails_only_its_request(
    start, alone, fields, stock, origin, named
):
    """This model's tokenizer has one id more than its logits."""
    faulty = victim(**fields)
    assert checks.symptom(start(V1_17, model=llava()), faulty) == stock

    engine = start(V1_17, "drop", model=llava())
    incident = assert_fails_alone(engine, faulty, alone(V1_17, bystander()))
    assert incident["origin"] == f"request_{origin}"
    assert named in engine.trace.explain()


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        pytest.param({"bad_words": ["<image>"]}, "request_failed", marks=pytest.mark.wide),
        ({**IMAGE, "repetition_penalty": 1.2}, "continued"),
    ],
    ids=["bad-words", "penalty"],
)
def test_id_v_in_a_v2_kernel_does_not_reach_the_next_requests_row(start, fields, outcome):
    """One past the end of a row is id 0 of the next, which these neighbours should sample."""
    wanting_0 = {"logit_bias": {0: 100}, "repetition_penalty": 50, "max_tokens": 1}
    faulty = victim(max_tokens=2, **fields)
    batch = [bystander(prompt="a", **wanting_0), faulty, bystander(**wanting_0)]

    def neighbours(engine):
        return [sample.token_ids for sample in engine.run(*batch)[::2]]

    assert neighbours(start(V2_36, model=llava())) != [[0], [0]]
    engine = start(V2_36, "drop", model=llava())
    assert neighbours(engine) == [[0], [0]]
    assert checks.only_incident(engine.trace, faulty)["outcome"] == outcome


@pytest.mark.parametrize("runner", [V1_17, V2_36])
def test_a_position_past_the_rotary_table_fails_only_its_request(start, alone, runner):
    options = {
        "hf_overrides": {"max_position_embeddings": 32},
        "environment": {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"},
    }
    faulty = victim(prompt=list(range(300, 330)))
    assert checks.symptom(start(runner, **options), faulty) == "IndexError"

    engine = start(runner, "drop", **options)
    incident = assert_fails_alone(engine, faulty, alone(runner, bystander()))
    assert (incident["value"], incident["cause"]) == (32, "position_overflow")


def test_a_fused_lookup_is_checked_like_the_layer_that_it_passes_by(start, alone):
    options = {"before_start": f"{MODELS}:with_a_fused_lookup"}
    faulty = planted("input", 2**31 - 1)
    assert checks.symptom(start(V2_36, **options), faulty) == "signal"

    engine = start(V2_36, "drop", **options)
    (hop,) = assert_fails_alone(engine, faulty, alone(V2_36, bystander()))["hops"]
    assert hop["function"] == "fused_embed_norm"


def test_strict_mode_stops_an_engine_whose_embedding_is_seen_not_to_be_checked(start):
    direct = f"{MODELS}:with_a_lookup_that_no_probe_knows"
    engine = start(V2_36, "drop", {"TOKENSAN_STRICT": "1"}, before_start=direct)
    assert checks.symptom(engine, bystander(max_tokens=16)) == "EngineStopped"
    assert "embedding: it did not run in the first steps" in engine.log.read_text()


@pytest.mark.parametrize("runner", [V1_17, V2_36])
def test_an_index_error_that_no_probe_explains_is_not_reported_as_clean(start, runner):
    neighbour, faulty = bystander(), planted("crash", 99)
    engine = start(runner, "drop")
    assert checks.symptom(engine, faulty, neighbour, faulty) == "RuntimeError"

    (incident,) = engine.trace.incidents()
    assert (incident["cause"], incident["outcome"]) == ("unknown", "engine_stopped")
    (hop,) = incident["hops"]
    assert (hop["error"], hop["wording"]) == ("RuntimeError", "out of bounds")
    assert hop["stack"][-1].endswith("in break_sampled")
    assert sorted(hop["request_ids"]) == [neighbour["request_id"], faulty["request_id"]]
    assert "no probe saw a bad id" in engine.trace.explain("--request", neighbour["request_id"])
    check = [runner.rig.program("tokensan"), "explain", "--check", engine.trace.folder]
    assert subprocess.run(check, capture_output=True).returncode == 1
