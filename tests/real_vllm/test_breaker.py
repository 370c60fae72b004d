"""NaN in one request after another is a broken machine, which containment must not hide."""

import pytest

from tests.real_vllm import checks
from tests.real_vllm.rig import V1_17, V2_36
from tests.real_vllm.traffic import bystander, planted

LIMIT = 3
BREAKER = {"TOKENSAN_BREAKER": str(LIMIT)}


def assert_each_fails_alone(engine, value, count):
    for sample in engine.run(
        *(planted("logits", value, at=1, prompt=f"no. {n}") for n in range(count))
    ):
        checks.assert_failed_by_guard(sample)


@pytest.mark.parametrize("runner", [V1_17, V2_36])
def test_nan_in_enough_requests_stops_the_engine_and_masks_do_not_count(start, runner):
    engine = start(runner, "drop", BREAKER)
    assert_each_fails_alone(engine, "nan", LIMIT - 1)
    assert_each_fails_alone(engine, "-inf", 2 * LIMIT)  # Any client can provoke these.

    assert checks.symptom(engine, planted("logits", "nan")) == "EngineStopped"
    assert [stop["reason"] for stop in engine.trace.records("engine_stopped")] == ["breaker"]


@pytest.mark.parametrize("runner", [V1_17, V2_36])
def test_retries_do_not_trip_it_nor_do_bad_prompts_beside_a_healthy_request(start, runner):
    engine = start(runner, "drop", BREAKER)
    for _ in range(LIMIT):
        assert_each_fails_alone(engine, "nan", 1)
    late = [planted("logits", "nan", at=0, prompt=f"late {n}", join_at=6) for n in range(LIMIT)]
    healthy, *_ = engine.run(bystander(max_tokens=12), *late)
    assert (healthy.finish_reason, engine.trace.records("engine_stopped")) == ("length", [])


def test_a_client_cannot_trip_it_by_overflowing_its_own_logits(start):
    engine = start(V1_17, "drop", BREAKER)
    for sample in engine.run(*(bystander(repetition_penalty=1e-40) for _ in range(2 * LIMIT))):
        checks.assert_failed_by_guard(sample)
    assert {each["cause"] for each in engine.trace.incidents()} == {"parameter_overflow"}
    assert "which repetition_penalty=1e-40 can cause" in engine.trace.explain()


def test_the_breaker_is_off_by_default(start):
    assert_each_fails_alone(start(V1_17, "drop"), "nan", 2 * LIMIT)
