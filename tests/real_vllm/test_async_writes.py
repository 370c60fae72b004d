"""The V1 runner's two async writes into sampling history, given an id that only the host sees."""

import pytest

from tests.real_vllm import checks
from tests.real_vllm.checkpoints import ASYNC_PATH_VOCAB, SMALL_VOCAB
from tests.real_vllm.rig import V1_17, V1_24
from tests.real_vllm.traffic import bystander, planted

V = ASYNC_PATH_VOCAB
OPTIONS = {"drafter": "eagle", "vocab": V}
EVENTS = {"host_row": "update_async_output_token_ids", "host_draft": "update_async_spec_token_ids"}
EACH_POLICY = [(V1_17, policy) for policy in ("drop", "clamp", "assert", "trace")]


def faulty_request(kind):
    # The writes happen only when a penalty or a bad word needs the history.
    return planted(kind, V, at=2, presence_penalty=0.1)


def assert_recorded(trace, faulty, kind):
    hops = checks.only_incident(trace, faulty)["hops"]
    (hop,) = [hop for hop in hops if hop["event"] == EVENTS[kind]]
    assert (hop["value"], hop["bound"], hop["vocab_size"]) == (V, V, V)
    if kind == "host_draft":
        assert hop["draft_token_ids"] == [V, None, None, None]  # Valid ids are the user's text.
    else:
        assert hop["sampled_token_ids"] == [V, -1, -1, -1, -1]
        assert hop["num_sampled_ids"] == 1
        assert hop["num_placeholders"] >= 1
        assert hop["first_placeholder"] >= 1
        assert "old_no_spec_end" in hop
    return hop


@pytest.mark.parametrize("kind", EVENTS)
class TestAsyncWrite:
    @pytest.mark.parametrize("runner", [V1_17, V1_24])
    @pytest.mark.wide
    def test_stock_vllm_takes_the_id_into_its_history(self, start, runner, kind):
        engine = start(runner, **OPTIONS)
        engine.call("watch_sampling_history")
        engine.run(faulty_request(kind))
        assert engine.call("bad_sampling_history") == {V}

    @pytest.mark.parametrize(("runner", "policy"), [*EACH_POLICY, (V1_24, "drop")])
    def test_is_recorded_and_handled(self, start, alone, runner, policy, kind):
        engine = start(runner, policy, **OPTIONS)
        faulty = faulty_request(kind)
        if policy == "assert":
            assert checks.symptom(engine, faulty) == "InvalidTokenError"
            assert assert_recorded(engine.trace, faulty, kind)["action"] == "raised"
            return

        engine.call("watch_sampling_history")
        sample, unharmed = engine.run(faulty, bystander())
        assert engine.call("bad_sampling_history") == ({V} if policy == "trace" else set())
        assert unharmed.token_ids == alone(runner, bystander(), vocab=V)
        checks.assert_still_serving(engine, unharmed.token_ids)

        action = assert_recorded(engine.trace, faulty, kind)["action"]
        if (policy, kind) == ("drop", "host_row"):
            assert action == "failed"
            checks.assert_failed_by_guard(sample)
        else:
            assert (
                action == {"drop": "substituted", "clamp": "clamped", "trace": "observed"}[policy]
            )
            assert (sample.finish_reason, len(sample.token_ids)) == ("length", faulty["max_tokens"])


def test_on_the_device_path_the_chain_still_begins_at_the_sampler(start):
    """The write is checked on the host, a step later but before that step's output is read."""
    engine = start(V1_17, "trace", {"TOKENSAN_BACKEND": "triton"}, drafter="eagle")
    faulty = planted("sampled", SMALL_VOCAB, at=2, presence_penalty=0.1)
    checks.symptom(engine, faulty)
    assert checks.only_incident(engine.trace, faulty)["origin"] == "sampler_output"
