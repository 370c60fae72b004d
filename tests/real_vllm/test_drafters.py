"""MTP and DFlash on 0.36.0, and what takes a bad draft's place."""

import pytest

from tests.real_vllm import checks
from tests.real_vllm.checkpoints import SMALL_VOCAB
from tests.real_vllm.drafter_checkpoints import mimo
from tests.real_vllm.rig import DEVICE_PATH, V1_17, V1_24, V2_24, V2_36
from tests.real_vllm.traffic import bystander, planted, victim

MODELS = "tests.real_vllm.inside.models"
LAUNCHES = "tests.real_vllm.inside.launches"


def several_modules():
    before_start = f"{MODELS}:with_several_mtp_modules"
    return {"drafter": "mtp", "model": mimo(modules=2), "before_start": before_start}


@pytest.mark.parametrize(
    ("speculator", "options", "kind", "backend"),
    [
        pytest.param(
            "MTPSpeculator", lambda: {"drafter": "mtp"}, "draft", "torch", marks=pytest.mark.wide
        ),
        pytest.param(
            "MultiModuleMTPSpeculator", several_modules, "draft", "triton", marks=pytest.mark.wide
        ),
        ("DFlashSpeculator", lambda: {"drafter": "dflash"}, "query", "triton"),
    ],
    ids=["mtp", "multi-module-mtp", "dflash"],
)
def test_a_drafters_fault_fails_nobody_and_the_targets_only_its_request(
    start, speculator, options, kind, backend
):
    # The neighbour's prompt is the longer, so the target's layout would give it the drafter's ids.
    neighbour = bystander(max_tokens=4)
    in_drafter = planted(kind, SMALL_VOCAB, prompt="hi", max_tokens=4)
    in_target = planted("sampled", SMALL_VOCAB, prompt="hi", max_tokens=4)
    stock = start(V2_36, drafts=2, **options())
    assert stock.call(f"{MODELS}:speculator") == speculator
    expected = checks.tokens(stock.run(neighbour, victim(prompt="hi", max_tokens=4)))
    assert checks.symptom(stock, in_drafter) == "IndexError"
    assert checks.symptom(start(V2_36, drafts=2, **options()), in_target) == "IndexError"

    environment = {"TOKENSAN_BACKEND": backend, "TOKENSAN_STRICT": "1"}
    engine = start(V2_36, "drop", environment, drafts=2, **options())
    assert checks.tokens(engine.run(neighbour, in_drafter)) == expected
    assert checks.only_incident(engine.trace, in_drafter)["outcome"] == "continued"

    unharmed, failed = engine.run(neighbour, in_target)
    checks.assert_failed_by_guard(failed)
    assert checks.tokens([unharmed]) == expected[:1]
    assert engine.run(bystander(max_tokens=16))[0].finish_reason == "length"  # past the audit
    assert checks.unguarded(engine.trace) == []
    checks.assert_guard_is_sound(engine.trace)


class TestWhatReplacesABadDraft:
    def lowest_input(self, start, alone, method, **options):
        speculation = {"draft_sample_method": method}
        engine = start(V2_36, "drop", drafter="eagle", drafts=1, speculation=speculation, **options)
        engine.call(f"{MODELS}:watch_inputs")
        faulty = planted("draft", SMALL_VOCAB, max_tokens=14)
        assert engine.run(faulty)[0].token_ids == alone(V2_36, faulty)
        assert checks.only_incident(engine.trace, faulty)["outcome"] == "continued"
        return engine.call(f"{MODELS}:lowest_input"), checks.missing_probes(engine.trace)

    def test_id_0_where_the_verifier_needs_no_probabilities(self, start, alone):
        assert self.lowest_input(start, alone, "greedy") == (0, {})

    def test_a_placeholder_once_the_embeddings_probe_is_seen_to_run(self, start, alone):
        assert self.lowest_input(start, alone, "probabilistic") == (-1, {})

    def test_never_a_placeholder_if_the_model_passes_by_that_probe(self, start, alone):
        direct = f"{MODELS}:with_a_lookup_that_no_probe_knows"
        found = self.lowest_input(start, alone, "probabilistic", before_start=direct)
        assert found == (0, {"embedding": "guard"})


@pytest.mark.parametrize("runner", [V1_17, V1_24, V2_24])
def test_requests_need_no_kernel_variant_that_start_up_did_not_run(start, runner):
    engine = start(runner, "drop", DEVICE_PATH, drafter="eagle", before_start=f"{LAUNCHES}:watch")
    warmed_up = set(engine.call(f"{LAUNCHES}:take_launches"))
    sampled = bystander(temperature=1, logprobs=1, max_tokens=3, join_at=1)
    engine.run(bystander(max_tokens=4), sampled, planted("sampled", SMALL_VOCAB))
    assert set() < set(engine.call(f"{LAUNCHES}:take_launches")) <= warmed_up
    checks.assert_guard_is_sound(engine.trace)
