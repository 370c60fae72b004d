"""Requests that do more than sample: sessions, prompt logprobs, embeddings and images."""

import pytest

from tests.real_sglang.servers import V, bystander, request
from tests.real_vllm import checkpoints

NAN_TOKEN = 307
PROMPT, CLEAN = [*range(300, 320)], [*range(400, 420)]
policies = pytest.mark.parametrize("policy", [pytest.param(None, marks=pytest.mark.wide), "drop"])


@pytest.fixture
def with_a_nan_token(start):
    model = checkpoints.deep_with_nan("model.embed_tokens.weight", NAN_TOKEN)
    return lambda policy, **options: start(policy, model_path=model, **options)


def assert_one_failure(server):
    assert server.is_idle_with_no_leak() and server.trace.records("probe_error") == []
    found = [(each["cause"], each["outcome"]) for each in server.trace.incidents()]
    assert found == [("broken_weight", "observed"), ("nan_logits", "request_failed")]


def test_nothing_can_be_appended_to_a_refused_turn(start):
    server = start("drop")
    _, session = server.post("/open_session", {"capacity_of_str_len": 1000})
    refused = request(prompt=[5, V], session_params={"id": session})
    appended = request(session_params={"id": session, "rid": refused["rid"]})
    assert [server.run(each)[0].status for each in (refused, appended)] == [400, 400]


@policies
@pytest.mark.parametrize("options", [{}, pytest.param({"tp_size": 2}, marks=pytest.mark.wide)])
def test_a_nan_among_the_logprobs_of_a_prompt_fails_it(with_a_nan_token, policy, options):
    server = with_a_nan_token(policy, **options)

    def score(prompt):
        body = request(
            None, prompt, False, max_new_tokens=0, return_logprob=True, logprob_start_len=0
        )
        status, reply = server.post("/generate", body)
        rows = reply.get("meta_info", {}).get("input_token_logprobs", ())[1:]
        return status, [logprob for logprob, *_ in rows]

    before, (status, logprobs) = score(CLEAN), score(PROMPT)
    assert before[0] == 200 and before[1] and None not in before[1]
    if policy is None:
        assert (status, None in logprobs) == (200, True)
    else:
        assert (status, score(CLEAN)) == (500, (200, pytest.approx(before[1], abs=1e-3)))
        assert_one_failure(server)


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


def test_a_bad_id_beside_an_image_is_refused_and_its_markers_are_not(start):
    server = start("drop")
    plain, with_image = server.tokens(request(), request("image"))
    assert plain == with_image and server.trace.incidents() == []
    assert server.run(request("image", [5, V]))[0].status == 400
    assert [each["cause"] for each in server.trace.incidents()] == ["caller_supplied"]


def test_an_idle_data_parallel_rank_goes_on_guarding(start):
    """Its first steps have no requests, so they pass none of the probes."""
    server = start("drop", tp_size=2, attn_dp_size=2)
    (expected,) = server.tokens(bystander() | {"routed_dp_rank": 0})
    faults = [f"sampled,{V},2", "layer,0,2,once"]
    failed, healed = (
        server.run(bystander(fault=each) | {"routed_dp_rank": 1})[0] for each in faults
    )
    assert (failed.status, healed.status, healed.token_ids) == (500, 200, expected)
    assert server.trace.records("probe_error") == []
    assert {each["mode"] for each in server.trace.records("probes_attached")} == {"guard"}
