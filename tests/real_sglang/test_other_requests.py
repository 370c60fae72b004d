"""Requests that do more than sample: sessions, scores, embeddings, prompt logprobs and beams."""

import json

import pytest

from tests.real_sglang.servers import V, bystander, request
from tests.real_vllm import checkpoints

NAN_TOKEN = 307
PROMPT, CLEAN = [*range(300, 320)], [*range(400, 420)]
policies = pytest.mark.parametrize("policy", [None, "drop"])


@pytest.fixture
def with_a_nan_token(start):
    model = checkpoints.deep_with_nan("model.embed_tokens.weight", NAN_TOKEN)
    return lambda policy, **options: start(policy, model_path=model, **options)


def assert_one_failure(server):
    assert server.is_idle_with_no_leak() and server.trace.records("probe_error") == []
    found = [(each["cause"], each["outcome"]) for each in server.trace.incidents()]
    assert found == [("nan_logits", "request_failed")]


def open_session(server, **fields):
    status, session_id = server.post("/open_session", {"capacity_of_str_len": 1000, **fields})
    assert status == 200
    return {"id": session_id}


class TestSessions:
    @pytest.fixture
    def turns(self, start):
        """Gives the replies to a streaming session's turns, around whatever `between` does."""

        def play(policy, between):
            server = start(policy, enable_streaming_session=True)
            session = open_session(server, streaming=True)
            first = server.tokens(request(prompt=PROMPT, session_params=session))
            between(server, session)
            (second,) = server.run(request(prompt=[7, 8], session_params=session))
            assert server.is_alive() and server.trace.records("probe_error") == []
            return first, second.status, second.token_ids

        return play

    def test_a_parked_session_keeps_the_prefix_that_it_shares_with_a_nan(self, turns):
        def meet_a_nan(server, session):
            (failed,) = server.run(request("layer,0,0", [*PROMPT, 9]))
            assert failed.status == 500

        assert turns("drop", meet_a_nan) == turns(None, lambda *_: None)

    @pytest.mark.parametrize("fields", [{"prompt": [5, V]}, {"fault": "layer,0,2,once"}], ids=str)
    def test_a_streaming_session_goes_on_from_before_a_failed_turn(self, turns, fields):
        def fail_a_turn(server, session):
            (failed,) = server.run(request(**fields, session_params=session))
            assert failed.message.startswith("tokensan: ")

        assert turns("drop", fail_a_turn) == turns(None, lambda *_: None)

    def test_nothing_can_be_appended_to_a_refused_turn(self, start):
        server = start("drop")
        session = open_session(server)
        refused = request(prompt=[5, V], session_params=session)
        appended = request(session_params=session | {"rid": refused["rid"]})
        assert [server.run(each)[0].status for each in (refused, appended)] == [400, 400]


@policies
@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"logprob_start_len": 0}, {}),
        ({"logprob_start_len": 0}, {"tp_size": 2}),
        ({"logprob_start_len": 0}, {"chunked_prefill_size": 16}),
        ({"token_ids_logprob": [5, 6]}, {}),
    ],
    ids=str,
)
def test_a_nan_among_the_logprobs_of_a_prompt_fails_it(with_a_nan_token, policy, fields, options):
    server = with_a_nan_token(policy, **options)

    def score(prompt):
        body = request(None, prompt, False, max_new_tokens=0, return_logprob=True, **fields)
        status, reply = server.post("/generate", body)
        meta = reply.get("meta_info", {})
        rows = meta.get("output_token_ids_logprobs", [meta.get("input_token_logprobs", ())[1:]])
        return status, [logprob for row in rows for logprob, *_ in row]

    before, (status, logprobs) = score(CLEAN), score(PROMPT)
    assert before[0] == 200 and before[1] and None not in before[1]
    if policy is None:
        assert (status, None in logprobs) == (200, True)
    else:
        assert (status, score(CLEAN)) == (500, (200, pytest.approx(before[1], abs=1e-3)))
        assert_one_failure(server)


@policies
def test_a_nan_embedding_fails_its_request(with_a_nan_token, policy):
    server = with_a_nan_token(policy, is_embedding=True)
    bodies = ({"model": "tiny", "input": prompt} for prompt in (CLEAN, PROMPT))
    clean, (status, reply) = (server.post("/v1/embeddings", body) for body in bodies)
    assert clean[0] == 200 and None not in clean[1]["data"][0]["embedding"]
    if policy is None:
        assert (status, None in reply["data"][0]["embedding"]) == (200, True)
    else:
        assert status == 500 and "tokensan: " in json.dumps(reply)
        assert_one_failure(server)


@policies
@pytest.mark.parametrize("fault", ["layer,0,0", "layer,0,2"])
def test_a_nan_fails_a_beam_search_and_frees_all_its_rows(start, policy, fault):
    server = start(policy)
    search = {"stream": False, "beam_width": 2, "max_new_tokens": 5}
    (sound,), (broken,) = server.run(request(**search)), server.run(request(fault, **search))
    assert sound.status == 200 and sound.token_ids
    if policy is None:
        assert (broken.status, broken.token_ids != sound.token_ids) == (200, True)
    else:
        assert broken.status == 500
        assert_one_failure(server)
        assert server.tokens(request(**search)) == [sound.token_ids]


@policies
def test_embeddings_of_the_wrong_width_are_refused(start, policy):
    server = start(policy, disable_radix_cache=True)

    def embeds(width):
        return request(stream=False) | {"input_ids": None, "input_embeds": [[0.1] * width] * 3}

    assert server.run(embeds(checkpoints.HIDDEN))[0].status == 200
    (reply,) = server.run(embeds(5))
    assert server.has_crashed() == (policy is None)
    if policy:
        assert reply.status == 400 and "a row of 5 numbers" in reply.message


def test_an_extreme_parameter_is_not_blamed_for_the_models_nan(start):
    server = start("drop")
    (expected,) = server.tokens(request(repetition_penalty=1e-7))
    (healed,) = server.run(request("layer,0,2,once", repetition_penalty=1e-7))
    assert (healed.status, healed.token_ids) == (200, expected)
    assert [each["cause"] for each in server.trace.incidents()] == ["nan_logits"]


def test_a_switch_that_only_eagle_reads_leaves_a_plain_server_guarded(start):
    server = start("drop", variables={"SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION": "1"})
    replies = server.run(bystander(), request(f"sampled,{V},2"))
    assert [each.status for each in replies] == [200, 500]
