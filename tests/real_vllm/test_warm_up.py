"""vLLM's own profile run, warm-up requests and dummy runs, which the rig otherwise leaves out."""

import pytest

from tests.real_vllm import checks
from tests.real_vllm.engines import EngineDied
from tests.real_vllm.rig import V1_17, V2_36
from tests.real_vllm.traffic import bystander, planted

INSIDE = "tests.real_vllm.inside.warm_up"
SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "max_model_len": 32}


@pytest.mark.parametrize(
    ("runner", "options"),
    [
        pytest.param(V1_17, {"drafter": "eagle"}, id=str(V1_17)),
        # With this, made-up requests take the path of real ones.
        pytest.param(V2_36, {"kernel_config": {"enable_jit_warmup": True}}, id=str(V2_36)),
    ],
)
def test_nan_in_the_warm_up_is_no_fault_but_in_a_request_it_is(start, alone, runner, options):
    environment = {"CPU_RIG_WARM_UP": "1", "TOKENSAN_STRICT": "1"}
    spoil = f"{INSIDE}:spoil_logits_while_warming_up"
    engine = start(runner, "assert", environment, before_start=spoil, **SMALL, **options)

    assert "warming up with NaN logits" in engine.log.read_text()
    assert "only observes" not in engine.log.read_text()
    checks.assert_still_serving(engine, alone(runner, bystander()))
    assert {record["event"] for record in engine.trace.records()} <= {
        "run_start",
        "probes_attached",
        "server_facts",
    }
    assert checks.symptom(engine, planted("logits", "nan")) == "InvalidTokenError"


def test_stale_ids_in_a_dummy_run_are_made_safe_and_blame_no_request(start, alone):
    with pytest.raises(EngineDied, match="IndexError"):
        start(V1_17).call(f"{INSIDE}:dummy_run_over_stale_ids")

    engine = start(V1_17, "assert")
    engine.call(f"{INSIDE}:dummy_run_over_stale_ids")
    checks.assert_still_serving(engine, alone(V1_17, bystander()))
    assert engine.trace.incidents() == []
