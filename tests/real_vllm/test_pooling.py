"""An embedding model, served with a longer context than its position table has rows."""

import math

import pytest

from tests.real_vllm import checks
from tests.real_vllm.engines import EngineDied
from tests.real_vllm.other_checkpoints import POSITIONS, bert
from tests.real_vllm.rig import V1_17, V2_36
from tests.real_vllm.servers import Server

INSIDE = "tests.real_vllm.inside.pooling"
EMBED, SCORE, ERRORS = (f"{INSIDE}:{name}" for name in ("embed", "score", "errors"))
LONG_CONTEXT = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
CLEAN = ["the quick brown fox", "jumps"]
# A digit is one token. vLLM pads the table to 64 rows, so the first text only reads padding.
PAST_THE_TABLE, PAST_ITS_PADDING = "7" * (POSITIONS + 1), "7" * 65


def close_to(vectors):
    return [pytest.approx(vector, abs=1e-5) for vector in vectors]


@pytest.mark.parametrize("runner", [V1_17, V2_36])
def test_an_offline_caller_loses_only_the_text_that_failed(start, runner):
    stock = start(runner, None, LONG_CONTEXT, model=bert())
    expected = stock.call(EMBED, texts=CLEAN)
    (plausible,) = stock.call(EMBED, texts=[PAST_THE_TABLE])
    assert math.hypot(*plausible) == pytest.approx(1)
    with pytest.raises(EngineDied, match="IndexError"):
        stock.call(EMBED, texts=[*CLEAN, PAST_ITS_PADDING])

    engine = start(runner, "drop", LONG_CONTEXT, model=bert())
    assert engine.call(EMBED, texts=CLEAN) == expected
    assert engine.trace.incidents() == []

    vectors = engine.call(EMBED, texts=[CLEAN[0], PAST_THE_TABLE, CLEAN[1], PAST_ITS_PADDING])
    assert vectors[::2] == close_to(expected)
    assert vectors[1::2] == [pytest.approx([math.nan], nan_ok=True)] * 2
    assert [(each["cause"], each["outcome"]) for each in engine.trace.incidents()] == 2 * [
        ("position_overflow", "request_failed")
    ]
    assert "position_overflow" in engine.log.read_text(), "no warning at once"

    scores = engine.call(SCORE, query=CLEAN[0], texts=[PAST_ITS_PADDING, CLEAN[0]])
    assert scores == pytest.approx([math.nan, 1], nan_ok=True, abs=1e-5)
    if runner == V2_36:
        sound, failed = engine.call(ERRORS, texts=[CLEAN[0], PAST_THE_TABLE])
        assert sound is None and "position_overflow" in failed
    checks.assert_guard_is_sound(engine.trace)


def test_an_http_client_gets_an_error_and_the_server_goes_on(tmp_path):
    """The control is the stock engine above, which dies of the same text."""
    with Server(V2_36, tmp_path, "drop", environment=LONG_CONTEXT, model=bert()) as server:
        before = server.post("/v1/embeddings", {"input": CLEAN})
        status, body = server.post("/v1/embeddings", {"input": [CLEAN[0], PAST_ITS_PADDING]})
        after = server.post("/v1/embeddings", {"input": CLEAN})

        assert (before[0], status, after[0]) == (200, 500, 200)
        assert list(body) == ["error"]
        vectors = [[each["embedding"] for each in reply["data"]] for _, reply in (before, after)]
        assert vectors[1] == close_to(vectors[0])
        assert server.healthy()
        server.wait_for_metric("vllm:num_requests_running", 0)
    (incident,) = server.trace.incidents()
    assert (incident["cause"], incident["outcome"]) == ("position_overflow", "request_failed")
    assert incident["request_id"].startswith("embd-")
