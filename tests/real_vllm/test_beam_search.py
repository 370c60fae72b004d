"""`LLM.beam_search`, which makes a request of each beam and reads a logprob from each."""

import pytest

from tests.real_vllm import checkpoints, checks
from tests.real_vllm.rig import V1_17, V2_36

NAN_TOKEN = 307
CLEAN, FAULTY = [[300, 301], [400, 401, 402]], [300, NAN_TOKEN]


@pytest.mark.parametrize("runner", [V1_17, V2_36])
def test_a_prompt_that_faults_ends_with_an_error_and_the_others_are_kept(start, runner):
    model = checkpoints.deep_with_nan("model.embed_tokens.weight", NAN_TOKEN)
    stock = start(runner, model=model)
    expected = stock.call("beam_search", prompts=CLEAN)
    (junk,) = stock.call("beam_search", prompts=[FAULTY])
    assert [(len(tokens) > len(FAULTY), reason) for tokens, reason in junk] == [(True, None)] * 2

    engine = start(runner, "drop", model=model)
    first, failed, last = engine.call("beam_search", prompts=[CLEAN[0], FAULTY, CLEAN[1]])
    assert ([first, last], failed) == (expected, [(FAULTY, "error")])
    at_load, of_the_request = engine.trace.incidents()
    assert (at_load["cause"], of_the_request["outcome"]) == ("broken_weight", "request_failed")
    checks.assert_guard_is_sound(engine.trace)
