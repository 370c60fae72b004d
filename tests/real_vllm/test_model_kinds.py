"""LoRA, a vision model, and a model with a learned position table.

In each test one stock engine gives the clean answers first, and then meets the fault.
"""

import pytest

from tests.real_vllm import checks
from tests.real_vllm.checkpoints import SMALL_VOCAB
from tests.real_vllm.checks import tokens
from tests.real_vllm.other_checkpoints import IMAGE_MARKER, POSITIONS, gpt2, llava, lora
from tests.real_vllm.rig import V1_17, V2_36
from tests.real_vllm.traffic import bystander, planted, victim

BOTH_RUNNERS = pytest.mark.parametrize("runner", [V1_17, V2_36])


def assert_clean_and_untouched(engine, traffic, expected):
    assert len({tuple(sample.token_ids) for sample in expected}) == len(traffic)
    assert tokens(engine.run(*traffic)) == tokens(expected)
    assert engine.trace.records("faulty_request") == engine.trace.incidents() == []
    checks.assert_guard_is_sound(engine.trace)


def fail_beside(engine, faulty, traffic, expected):
    """The faulty request's sample and incident, once it is clear that it alone failed."""
    first, failed, *rest = engine.run(traffic[0], faulty, *traffic[1:])
    checks.assert_failed_by_guard(failed)
    assert tokens([first, *rest]) == tokens(expected)
    assert engine.call("blocks_in_use") == 0
    checks.assert_guard_is_sound(engine.trace)
    (incident,) = engine.trace.incidents(faulty["request_id"])
    return failed, incident


@pytest.mark.parametrize("runner", [V1_17, pytest.param(V2_36, marks=pytest.mark.wide)])
def test_lora_adapters_in_one_batch(start, runner):
    options = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
    # Given no adapter, 0.17.1's PyTorch kernels apply the last slot's, which varies by process.
    adapters = [lora(1), lora(2)] if runner == V1_17 else [None, lora(1), lora(2)]
    traffic = [bystander(max_tokens=4, lora=adapter) for adapter in adapters]
    faulty = planted("sampled", SMALL_VOCAB, lora=lora(1))
    stock = start(runner, **options)
    expected = stock.run(*traffic)
    assert checks.symptom(stock, faulty) == "IndexError"

    engine = start(runner, "drop", **options)
    assert_clean_and_untouched(engine, traffic, expected)
    fail_beside(engine, faulty, traffic, expected)
    assert [each["lora"] for each in engine.trace.records("faulty_request")] == ["adapter-1"]
    assert "lora_embedding" in engine.trace.records("probes_attached")[-1]["attached"]


@pytest.mark.parametrize(("runner", "backend"), [(V1_17, "auto"), (V2_36, "triton")])
def test_vision_model_whose_marker_is_past_the_vocabulary(start, runner, backend):
    # A small budget, so that some prompts and their markers span several steps.
    options = {"model": llava(), "max_num_batched_tokens": 16}
    traffic = [
        bystander(prompt="what is <image> here", image="red", max_tokens=4),
        bystander(prompt="what is <image> here", image="blue", max_tokens=4),
        bystander(max_tokens=4),
    ]
    generated = planted("sampled", IMAGE_MARKER, prompt="an <image>", image="red")
    with_no_image = victim(prompt="a stray <image>")
    beside_markers = planted("prompt", -5, at=0, prompt="the <image>", image="green")
    stock = start(runner, **options)
    expected = stock.run(*traffic)
    assert checks.symptom(stock, with_no_image) == "IndexError"
    for faulty in (generated, beside_markers):
        assert checks.symptom(start(runner, **options), faulty) == "IndexError"

    engine = start(runner, "drop", {"TOKENSAN_BACKEND": backend}, **options)
    assert_clean_and_untouched(engine, traffic, expected)
    for faulty in (generated, with_no_image):
        assert fail_beside(engine, faulty, traffic, expected)[1]["value"] == IMAGE_MARKER
    # 0.17.1 takes the markers out of the batch, so the lookup's rows do not say whose they are.
    assert fail_beside(engine, beside_markers, traffic, expected)[1]["value"] == -5


@pytest.mark.wide  # test_scoreboard.py has it on 0.17.1.
def test_a_marker_that_reaches_a_text_only_drafter_costs_no_request(start):
    """Nothing is planted: this drafter does not know to mask the markers."""
    asked = bystander(prompt="what is <image> here", image="red", max_tokens=4)
    expected = start(V2_36, model=llava()).run(asked)
    options = {"model": llava(), "drafter": "eagle", "drafts": 2}
    assert checks.symptom(start(V2_36, **options), asked) == "IndexError"

    engine = start(V2_36, "drop", **options)
    assert tokens(engine.run(asked)) == tokens(expected)
    incident = checks.only_incident(engine.trace, asked)
    assert (incident["cause"], incident["outcome"]) == ("multimodal_marker", "continued")
    assert {hop["model_role"] for hop in incident["hops"]} == {"drafter"}


@BOTH_RUNNERS
def test_position_overflow_fails_its_request_even_under_clamp(start, runner):
    options = {"model": gpt2(), "environment": {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}}
    traffic = [bystander(), bystander(prompt="another")]
    faulty = victim(prompt=list(range(300, 300 + POSITIONS - 2)))
    stock = start(runner, **options)
    expected = stock.run(*traffic)
    (within_table,) = stock.run({**faulty, "max_tokens": 3})
    assert checks.symptom(stock, faulty) == "IndexError"

    engine = start(runner, "clamp", **options)
    assert_clean_and_untouched(engine, traffic, expected)
    failed, incident = fail_beside(engine, faulty, traffic, expected)
    assert failed.token_ids == within_table.token_ids
    assert (incident["value"], incident["cause"]) == (POSITIONS, "position_overflow")
    assert {hop["action"] for hop in incident["hops"]} == {"failed"}
