"""KV computed from a repaired id never reaches another request through the prefix cache."""

import pytest

from tests.real_vllm import checks
from tests.real_vllm.checkpoints import SMALL_VOCAB
from tests.real_vllm.rig import RUNNERS, V1_17, V1_24, V2_24, V2_36
from tests.real_vllm.traffic import bystander, planted

PROMPT = list(range(300, 334))  # two full blocks, and two tokens
IN_SECOND_BLOCK = 31


def sharer(prompt=PROMPT, **fields):
    return bystander(prompt=prompt, max_tokens=12, **fields)


def bad_input(value):
    return planted("prompt", value, at=IN_SECOND_BLOCK, prompt=PROMPT)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.wide
def test_a_bad_input_stops_stock_vllm(start, runner):
    assert checks.symptom(start(runner), bad_input(SMALL_VOCAB)) == "IndexError"


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("substitute", [0, SMALL_VOCAB - 1])
@pytest.mark.wide
def test_a_bare_substitute_poisons_the_requests_that_share_it(start, alone, runner, substitute):
    engine = start(runner)
    _, concurrent = engine.run(bad_input(substitute), sharer())
    (later,) = engine.run(sharer())
    for sample in (concurrent, later):
        assert sample.cached_tokens == 32
        assert sample.token_ids != alone(runner, sharer())


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("policy", ["drop", "clamp"])
def test_a_later_request_gets_the_tokens_of_a_fresh_server(start, alone, runner, policy):
    engine = start(runner, policy)
    faulty = bad_input(SMALL_VOCAB)
    (repaired,) = engine.run(faulty)
    (sample,) = engine.run(sharer())

    assert repaired.finish_reason == {"drop": "error", "clamp": "length"}[policy]
    assert sample.token_ids == alone(runner, sharer())
    assert sample.cached_tokens <= 16
    assert engine.call("blocks_in_use") == 0
    assert checks.only_incident(engine.trace, faulty)["value"] == SMALL_VOCAB


@pytest.mark.parametrize(
    ("runner", "policy", "options"),
    [
        (V1_17, "drop", {}),
        (V1_17, "clamp", {"drafter": "draft_model"}),
        (V1_17, "drop", {"drafter": "draft_model", "async_scheduling": False}),
        (V1_24, "drop", {"drafter": "draft_model"}),
        (V2_24, "clamp", {}),
        (V2_36, "drop", {"drafter": "draft_model"}),
        (V2_36, "clamp", {"async_scheduling": False}),
    ],
    ids=str,
)
def test_requests_that_already_hold_the_blocks_are_recomputed(
    start, alone, runner, policy, options
):
    engine = start(runner, policy, disable_log_stats=False, **options)
    # The last shares only the sound first block. A drafter makes vLLM skip the last hit block.
    prompt = PROMPT + list(range(400, 416))
    requests = [sharer(prompt), sharer(prompt, presence_penalty=0.5), sharer(PROMPT[:20])]
    faulty = planted("prompt", SMALL_VOCAB, at=IN_SECOND_BLOCK, prompt=prompt)
    _, *samples = engine.run(faulty, *requests)

    assert [sample.token_ids for sample in samples] == [alone(runner, one) for one in requests]
    assert engine.call("counters")["vllm:num_preemptions"] == 2
    checks.assert_still_serving(engine, alone(runner, bystander()))
    checks.only_incident(engine.trace, faulty)


@pytest.mark.parametrize("runner", [V1_17, V2_36])
def test_a_follow_up_to_a_clamped_answer_gets_the_tokens_of_a_fresh_server(start, alone, runner):
    engine = start(runner, "clamp")
    prompt = PROMPT[:28]
    (clamped,) = engine.run(planted("sampled", SMALL_VOCAB, at=3, prompt=prompt))
    follow_up = sharer(prompt + clamped.token_ids)
    (sample,) = engine.run(follow_up)

    assert clamped.token_ids[3] == SMALL_VOCAB - 1
    assert sample.cached_tokens >= 16
    assert sample.token_ids == alone(runner, follow_up)
