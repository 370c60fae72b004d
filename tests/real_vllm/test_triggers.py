"""Ordinary requests that leave the sampler no token to choose, and all that they do to vLLM."""

import pytest

from tests.real_vllm import checks
from tests.real_vllm.rig import V1_17, V1_24, V2_24, V2_36
from tests.real_vllm.traffic import bystander, trigger_a, trigger_b, trigger_c

SYNC = {"async_scheduling": False}
TRITON = {"environment": {"TOKENSAN_BACKEND": "triton"}}
NGRAM_PROMPT = "one two one two one two"  # The tiny model answers it with one token, repeated.


def case(name, runner, faulty, stock, place="first", **options):
    return pytest.param(runner, faulty, stock, place, options, id=f"{runner}-{name}")


CASES = [
    case("A-draft", V1_17, trigger_a(), "IndexError", drafter="draft_model"),
    case("B-draft", V1_17, trigger_b(), "IndexError", drafter="draft_model"),
    case("C-draft", V1_17, trigger_c(), "IndexError", drafter="draft_model"),
    case("A-draft-triton", V1_17, trigger_a(), "IndexError", drafter="draft_model", **TRITON),
    case("A-penalty", V1_17, trigger_a(presence_penalty=0.5), "IndexError", drafter="draft_model"),
    case("A-eagle-alone", V1_17, trigger_a(), "IndexError", "alone", drafter="eagle"),
    case("A-eagle-second", V1_17, trigger_a(), "IndexError", "second", drafter="eagle"),
    case("B-eagle-sync", V1_17, trigger_b(), "hang", "alone", drafter="eagle", **SYNC),
    case("C-eagle-sync", V1_17, trigger_c(), "hang", drafter="eagle", **SYNC),
    case(
        "C-ngram-sync",
        V1_17,
        trigger_c(prompt=NGRAM_PROMPT, temperature=0.05),
        "AssertionError",
        drafter="ngram",
        **SYNC,
    ),
    case("A-logprobs", V1_17, trigger_a(logprobs=1), "RuntimeError", drafter="draft_model"),
    case("A-greedy", V1_17, trigger_a(temperature=0), "junk", drafter="draft_model"),
    case("A-no-drafter", V1_17, trigger_a(), "junk"),
    # 0.24.0 has upstream's fix of the recovery kernel.
    case("B-draft", V1_24, trigger_b(), "junk", drafter="draft_model"),
    case("C-eagle", V1_24, trigger_c(), "junk", "second", drafter="eagle"),
    case("B-eagle", V2_24, trigger_b(), "junk", drafter="eagle"),
    case("B-no-drafter", V2_36, trigger_b(), "junk", "second"),
    case("B-draft", V2_36, trigger_b(), "junk", drafter="draft_model"),
]


def batch_of(faulty, place):
    return {"alone": [faulty], "first": [faulty, bystander()], "second": [bystander(), faulty]}[
        place
    ]


@pytest.mark.parametrize(("runner", "faulty", "stock", "place", "options"), CASES)
class TestTrigger:
    @pytest.mark.wide
    def test_harms_stock_vllm(self, start, runner, faulty, stock, place, options):
        assert checks.symptom(start(runner, **options), faulty, *batch_of(faulty, place)) == stock

    def test_fails_alone_under_drop(self, start, alone, runner, faulty, stock, place, options):
        engine = start(runner, "drop", **options)
        batch = batch_of(faulty, place)
        samples = engine.run(*batch)
        failed = samples.pop(batch.index(faulty))

        checks.assert_failed_by_guard(failed)
        assert 0 not in failed.token_ids  # what a masked row yields, and never this model's choice
        expected = alone(runner, bystander())
        assert [sample.token_ids for sample in samples] == [expected] * len(samples)
        checks.assert_still_serving(engine, expected)
        incident = checks.only_incident(engine.trace, faulty)
        assert incident["cause"] == (
            "nan_logits" if "vllm_xargs" in faulty else "all_masked_logits"
        )
        assert incident["outcome"] == "request_failed"


@pytest.mark.wide
def test_trigger_a_harms_stock_vllm_in_bfloat16(start):
    engine = start(V1_17, drafter="draft_model", dtype="bfloat16")
    assert checks.symptom(engine, trigger_a()) == "IndexError"


def test_an_offline_rollout_gets_its_failed_samples_marked(start, alone):
    engine = start(V1_17, "drop", drafter="draft_model")
    faulty = trigger_a(n=2, logprobs=1)
    failed, unharmed = engine.run(faulty, bystander(), using="generate")

    assert len(failed) == 2
    for sample in failed:
        checks.assert_failed_by_guard(sample)
        assert sample.text in ("yes", "no")
        assert len(sample.logprobs) == len(sample.token_ids)
    assert unharmed.token_ids == alone(V1_17, bystander())
    checks.assert_still_serving(engine, unharmed.token_ids)
    assert {incident["cause"] for incident in engine.trace.incidents()} == {"all_masked_logits"}
    assert "all_masked_logits" in engine.log.read_text(), "no warning at once"
