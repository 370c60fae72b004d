"""Forks and later releases: probes go by the shape of vLLM's code, and say what does not fit."""

import pytest

from tests.real_vllm import checks
from tests.real_vllm.checkpoints import ASYNC_PATH_VOCAB, SMALL_VOCAB
from tests.real_vllm.engines import OFFLINE, EngineDied
from tests.real_vllm.rig import V1_24, V2_36
from tests.real_vllm.traffic import bystander, planted

RESHAPED = "tests.real_vllm.inside.reshaped"
BREAK = "tests.real_vllm.inside.without:break_own_code"
STRICT = {"TOKENSAN_STRICT": "1"}


@pytest.fixture
def reshaped(start):
    """vLLM is changed first, and only then probed, by the plugin."""

    def start_engine(shape, *args, **options):
        return start(V1_24, *args, wrapped=False, before_start=f"{RESHAPED}:{shape}", **options)

    return start_engine


@pytest.mark.wide
@pytest.mark.parametrize(
    ("kind", "event", "outcome"),
    [
        ("host_row", "update_async_output_token_ids", "request_failed"),
        ("host_draft", "update_async_spec_token_ids", "continued"),
    ],
)
def test_a_forks_async_writes_keep_a_bad_id_out_of_its_token_table(reshaped, kind, event, outcome):
    options = {"drafter": "eagle", "vocab": ASYNC_PATH_VOCAB}
    faulty = planted(kind, ASYNC_PATH_VOCAB, presence_penalty=0.1)
    unguarded = reshaped("like_a_fork", **options)
    _, expected = unguarded.run(faulty, bystander())
    assert unguarded.call(f"{RESHAPED}:bad_table_entries") == {ASYNC_PATH_VOCAB}

    engine = reshaped("like_a_fork", "drop", STRICT, **options)
    _, unharmed = engine.run(faulty, bystander())
    assert engine.call(f"{RESHAPED}:bad_table_entries") == set()
    assert unharmed == expected
    incident = checks.only_incident(engine.trace, faulty)
    assert (incident["origin"], incident["outcome"]) == (event, outcome)


@pytest.mark.wide
def test_a_forks_sampler_fast_path_is_checked_too(reshaped, alone):
    faulty = planted("sampled", SMALL_VOCAB)
    assert checks.symptom(reshaped("like_a_fork"), faulty) == "IndexError"

    engine = reshaped("like_a_fork", "drop")
    unharmed, failed = engine.run(bystander(), faulty)
    checks.assert_failed_by_guard(failed)
    assert unharmed.token_ids == alone(V1_24, bystander())
    assert engine.run(bystander()) == [unharmed]
    assert checks.missing_probes(engine.trace) == {"logits": "guard"}  # which that path has not
    (hop,) = checks.only_incident(engine.trace, faulty)["hops"]
    assert hop["function"] == "GPUModelRunner._sample"


@pytest.mark.wide
class TestUnknownShape:
    faulty = planted("sampled", SMALL_VOCAB)

    def test_what_fits_is_attached_and_the_rest_is_reported(self, reshaped):
        engine = reshaped("with_a_renamed_draft_argument", "drop")
        assert checks.missing_probes(engine.trace) == {"async draft ids": "guard"}
        assert "takes no argument draft_token_ids" in engine.log.read_text()
        checks.assert_failed_by_guard(*engine.run(self.faulty))

    @pytest.mark.parametrize(
        ("shape", "probe"),
        [
            ("with_a_renamed_scheduler_argument", "request failure"),
            ("with_a_renamed_sampler_argument", "sampler output"),
        ],
    )
    def test_nothing_is_repaired_if_a_request_could_not_be_failed(self, reshaped, shape, probe):
        engine = reshaped(shape, "drop")
        assert checks.missing_probes(engine.trace) == {probe: "observe"}
        assert checks.symptom(engine, self.faulty) == "IndexError"
        assert "only observ" in engine.log.read_text()
        incident = checks.only_incident(engine.trace, self.faulty)
        assert {hop["action"] for hop in incident["hops"]} == {"observed"}
        assert incident["outcome"] == "engine_stopped"

    def test_the_scheduler_tells_of_a_runner_that_never_answers(self, reshaped, alone):
        engine = reshaped("with_a_renamed_step_argument", "drop")
        assert engine.run(bystander())[0].token_ids == alone(V1_24, bystander())
        assert checks.missing_probes(engine.trace) == {
            "step start": "observe",
            "model runner": "observe",
        }
        assert checks.symptom(engine, self.faulty) == "IndexError"

    @pytest.mark.parametrize(
        ("shape", "probe"),
        [
            ("with_a_renamed_draft_argument", "async draft ids"),
            ("with_a_renamed_scheduler_argument", "request failure"),
        ],
    )
    def test_strict_mode_refuses_to_start(self, reshaped, shape, probe):
        with pytest.raises(EngineDied, match=f"probes are missing .{probe}") as death:
            reshaped(shape, "drop", STRICT)
        assert death.value.kind == "EngineStopped"


def test_the_start_up_line_names_a_version_that_is_not_tested(start):
    later = start(V2_36, "drop", wrapped=False, before_start=f"{OFFLINE}:as_a_later_release")
    assert "has not been tested with vllm 0.99.0" in later.log.read_text()
    tested = start(V2_36, "drop", wrapped=False).log.read_text()
    assert "tokensan: guarding" in tested and "not been tested" not in tested


class TestErrorInAProbe:
    IN_THE_WORKER = "tokensan.probes.guard.workers.step:Step.check_inputs"

    @pytest.mark.parametrize(
        "function",
        [
            IN_THE_WORKER,
            "tokensan.probes.adapters.vllm.requests:RequestBook.update",
            "tokensan.probes.adapters.vllm.runners.handover:Handover._check",
            "tokensan.probes.adapters.vllm.messages.take_answers",
        ],
    )
    def test_is_reported_once_and_does_not_reach_vllm(self, start, alone, function):
        engine = start(V2_36, "drop")
        engine.call(BREAK, path=function)
        (sample,) = engine.run(bystander())

        assert sample.token_ids == alone(V2_36, bystander())
        assert {each["error"] for each in engine.trace.records("probe_error")} == {
            "ZeroDivisionError"
        }
        assert engine.log.read_text().count("raised ZeroDivisionError") == 1
        assert engine.trace.incidents() == []

    def test_stops_the_engine_in_strict_mode(self, start):
        engine = start(V2_36, "drop", STRICT)
        engine.call(BREAK, path=self.IN_THE_WORKER)
        assert checks.symptom(engine, bystander()) == "EngineStopped"
