"""Clean requests give no incident, and the tokens that they give without tokensan."""

import pytest

from tests.differential import prose
from tests.real_vllm import checks
from tests.real_vllm.rig import V1_17, V1_24, V2_24, V2_36
from tests.real_vllm.traffic import bystander, request

# Prompts are longer than a step's budget, and the requests together outgrow the cache.
CROWDED = {
    "max_num_batched_tokens": 48,
    "max_num_seqs": 4,
    "max_model_len": 96,
    "num_gpu_blocks_override": 8,
    "disable_log_stats": False,
}
TRAFFIC = [
    request("chunked", list(range(300, 360)), temperature=0, max_tokens=12),
    request("sampled", "a random walk", temperature=1, seed=1, max_tokens=16),
    # Short, as the interpreter is slow at the top-k kernel.
    request("top-k", "a short list", temperature=1, top_k=20, seed=2, max_tokens=1),
    bystander(prompt="penalties", presence_penalty=0.5, repetition_penalty=1.2, max_tokens=12),
    bystander(prompt="aborted", max_tokens=60, abort_at=5),
    bystander(
        prompt="grammar", structured_outputs={"regex": "[a-m]{12}"}, max_tokens=16, join_at=2
    ),
    bystander(prompt="logprobs", logprobs=2, min_tokens=4, join_at=3),
    bystander(prompt="bad words", bad_words=["no", "yes"], join_at=3),
]


@pytest.mark.parametrize(
    ("runner", "drafter", "policy", "backend"),
    [
        (V1_17, "draft_model", "drop", "auto"),
        (V1_17, "eagle", "assert", "triton"),
        (V1_17, None, "clamp", "auto"),
        (V1_24, "draft_model", "assert", "auto"),
        (V2_24, "eagle", "drop", "auto"),
        pytest.param(V2_36, "draft_model", "drop", "auto", marks=pytest.mark.wide),
        pytest.param(V2_36, "eagle", "trace", "auto", marks=pytest.mark.wide),
        (V2_36, None, "assert", "triton"),
    ],
)
def test_a_crowded_engine_is_left_untouched(start, runner, drafter, policy, backend):
    expected = start(runner, drafter=drafter, **CROWDED).run(*TRAFFIC, step_limit=300)
    engine = start(runner, policy, {"TOKENSAN_BACKEND": backend}, drafter=drafter, **CROWDED)
    samples = engine.run(*TRAFFIC, step_limit=300)

    assert samples == expected
    assert {sample.finish_reason for sample in samples} == {"length", "stop", "abort"}
    assert [record for record in engine.trace.records() if record["severity"] == "fault"] == []
    checks.assert_guard_is_sound(engine.trace)
    counters = engine.call("counters")
    assert counters["vllm:num_preemptions"] > 0
    if drafter == "draft_model":
        accepted = counters["vllm:spec_decode_num_accepted_tokens"]
        assert 0 < accepted < counters["vllm:spec_decode_num_draft_tokens"]


@pytest.mark.wide  # test_front_ends.py serves this model.
@pytest.mark.parametrize(("runner", "drafter"), [(V1_17, "self"), (V2_36, None)])
def test_a_trained_model_is_left_untouched(start, runner, drafter):
    model = prose.trained_model()
    traffic = [
        bystander(prompt="The capital of France is", max_tokens=6),
        request("sampled", "Once upon a time", temperature=0.8, seed=1, max_tokens=6),
        bystander(prompt="Is ice cold?", structured_outputs={"choice": ["yes", "no"]}),
    ]
    expected = start(runner, model=model, drafter=drafter).run(*traffic)
    engine = start(runner, "assert", model=model, drafter=drafter)

    assert engine.run(*traffic) == expected
    assert "Paris" in expected[0].text
    assert engine.trace.incidents() == []
    checks.assert_guard_is_sound(engine.trace)
