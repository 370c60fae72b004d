"""What each policy does with one fault, on every runner."""

import pytest

from tests.real_vllm import checks
from tests.real_vllm.checkpoints import SMALL_VOCAB
from tests.real_vllm.engines import EngineDied
from tests.real_vllm.rig import RUNNERS, V1_17, V1_24, V2_36
from tests.real_vllm.traffic import bystander, planted, trigger_a

V = SMALL_VOCAB


@pytest.mark.parametrize("runner", RUNNERS)
class TestOneBadId:
    faulty = planted("sampled", V, at=2)

    @pytest.mark.wide
    def test_stops_stock_vllm(self, start, runner):
        assert checks.symptom(start(runner, drafter="eagle"), self.faulty) == "IndexError"

    def test_clamp_serves_on_and_records_the_change(self, start, alone, runner):
        engine = start(runner, "clamp", drafter="eagle")
        clamped, unharmed = engine.run(self.faulty, bystander())

        assert clamped.finish_reason == "length"
        assert clamped.token_ids[:3] == [*alone(runner, self.faulty)[:2], V - 1]
        assert unharmed.token_ids == alone(runner, bystander())
        checks.assert_still_serving(engine, unharmed.token_ids)
        incident = checks.only_incident(engine.trace, self.faulty)
        assert incident["outcome"] == "clamped"
        changes = [hop for hop in incident["hops"] if hop["action"] == "clamped"]
        assert [(hop["value"], hop["replacement"]) for hop in changes] == [(V, V - 1)]

    def test_assert_raises_with_the_trace_on_disk(self, start, runner):
        engine = start(runner, "assert", drafter="eagle")
        with pytest.raises(EngineDied) as death:
            engine.run(self.faulty, bystander())

        assert death.value.kind == "InvalidTokenError"
        message = str(death.value).rpartition("InvalidTokenError:")[2]
        assert str(V) in message
        assert self.faulty["request_id"] in message
        # The engine was killed as soon as it raised, so nothing was written on the way out.
        assert checks.only_incident(engine.trace, self.faulty)["value"] == V

    def test_trace_changes_nothing_and_follows_the_id_to_the_crash(self, start, runner):
        engine = start(runner, "trace", drafter="eagle")
        assert checks.symptom(engine, self.faulty) == "IndexError"

        incident = checks.only_incident(engine.trace, self.faulty)
        assert (incident["value"], incident["outcome"]) == (V, "engine_stopped")
        assert incident["hops"][-1]["event"] == "embed_input_ids_out_of_range"
        assert {hop["action"] for hop in incident["hops"]} == {"observed"}


def test_clamp_survives_trigger_a(start, alone):
    engine = start(V1_17, "clamp", drafter="draft_model")
    faulty = trigger_a()
    clamped, unharmed = engine.run(faulty, bystander())

    assert clamped.finish_reason is not None
    assert all(0 <= id_ < V for id_ in clamped.token_ids)
    assert unharmed.token_ids == alone(V1_17, bystander())
    checks.assert_still_serving(engine, unharmed.token_ids)
    incident = checks.only_incident(engine.trace, faulty)
    assert (incident["value"], incident["cause"]) == (V, "all_masked_logits")
    assert "clamped" in {hop["action"] for hop in incident["hops"]}


def test_assert_stops_on_trigger_a(start):
    engine = start(V1_17, "assert", drafter="draft_model")
    faulty = trigger_a()
    assert checks.symptom(engine, faulty) == "InvalidTokenError"
    assert checks.only_incident(engine.trace, faulty)["cause"] == "all_masked_logits"


@pytest.mark.parametrize("runner", [V1_17, V1_24, V2_36])
class TestBadIdAfterAcceptedDrafts:
    """With every draft accepted, output position 3 is the third of its sampled row."""

    faulty = planted("sampled", -7, at=3, once=True, max_tokens=8, logprobs=1)

    @pytest.mark.wide
    def test_stops_stock_vllm(self, start, runner):
        assert checks.symptom(start(runner, drafter="self"), self.faulty).endswith("Error")

    def test_is_dropped_and_the_request_goes_on(self, start, alone, runner):
        engine = start(runner, "drop", drafter="self")
        sample, unharmed = engine.run(self.faulty, bystander())

        assert (sample.finish_reason, sample.token_ids) == ("length", alone(runner, self.faulty))
        assert [max(row, key=row.get) for row in sample.logprobs] == sample.token_ids
        assert unharmed.token_ids == alone(runner, bystander())
        assert checks.only_incident(engine.trace, self.faulty)["outcome"] == "continued"

    def test_is_no_incident_past_the_end_of_the_request(self, start, alone, runner):
        clean = alone(runner, self.faulty)
        engine = start(runner, "drop", drafter="self")
        (sample,) = engine.run({**self.faulty, "stop_token_ids": [clean[2]]})

        assert (sample.finish_reason, sample.token_ids) == ("stop", clean[:3])
        assert engine.trace.incidents() == []
        assert [record["outcome"] for record in engine.trace.records("request_outcome")] == [
            "past_end"
        ]
