"""The policies, the statuses and the other ways to run, on real SGLang."""

import itertools
import json

import pytest

from tests.real_sglang.servers import V, bystander, eagle_head, request
from tests.real_vllm import checkpoints
from tests.support.wrapped import wait_until

BAD = f"sampled,{V},3"


def outcomes(server):
    return [(each["origin"], each["outcome"]) for each in server.trace.incidents()]


@pytest.mark.parametrize(("policy", "error"), [("assert", "InvalidToken"), ("trace", "Index")])
def test_a_server_that_stops_has_named_the_request_and_the_birthplace(start, policy, error):
    server, faulty = start(policy), request(BAD)
    server.run(faulty)
    assert not server.is_idle_with_no_leak()
    assert f"{error}Error" in server.log.read_text()
    (incident,) = server.trace.incidents()
    assert (incident["request_id"], incident["origin"]) == (faulty["rid"], "sampler_output")


def test_clamp_lets_a_request_go_on_and_keeps_its_kv_out_of_the_radix_cache(start):
    def reuse(server):
        first = request(f"input,{V + 10},2")
        (reply,) = server.run(first)
        assert (reply.status, len(reply.token_ids)) == (200, 8)
        return server.run(request(prompt=first["input_ids"] + reply.token_ids))[0].cached_tokens

    assert reuse(start(vocab=V + 6)) > 10
    assert reuse(server := start("clamp", vocab=V + 6)) == 5  # The prompt, which was sound.
    assert outcomes(server) == [("embed_input_ids_out_of_range", "clamped")]


@pytest.mark.parametrize("options", [{}, {"pp_size": 2}], ids=str)
def test_clamp_repairs_a_prompt(start, options):
    server = start("clamp", **options)
    clamped, nearest = server.tokens(request(prompt=[-1, 2**40]), request(prompt=[0, V - 1]))
    assert clamped == nearest and outcomes(server) == [("request_prompt", "clamped")]


def last_message(server, path, **fields):
    """Gives an OpenAI route's status, and its reply or its stream's last event."""
    text = {"messages": [{"role": "user", "content": "hi"}]} if "chat" in path else {"prompt": "hi"}
    body = {"model": "tiny", "temperature": 0, "max_tokens": 8, **text, **fields}
    with server._open(path, body) as response:
        lines = [line.removeprefix(b"data: ") for line in response if b"{" in line]
    message = json.loads(lines[-1])
    return response.status, message.get("error", message)


def test_openai_clients_get_400_for_their_own_mistake_and_500_for_the_servers(start):
    stock, server = start(), start("drop")
    mistake, nan = {"regex": "(yes|no)", "min_tokens": 8}, "logits,nan,3"
    faults = [(400, None, mistake), (500, nan, {}), (500, BAD, {})]
    for path in ("/v1/completions", "/v1/chat/completions"):
        assert last_message(stock, path, **mistake)[0] == 500
        assert last_message(stock, path, rid=request(nan)["rid"])[0] == 200
        for stream, (code, fault, fields) in itertools.product((False, True), faults):
            rid = request(fault)["rid"]
            status, error = last_message(server, path, rid=rid, stream=stream, **fields)
            assert (status, error["code"]) == (200 if stream else code, code)
            assert rid in error["message"]
            assert ("by its regex, min_tokens" in error["message"]) == (code == 400)


@pytest.mark.parametrize(
    "drafter",
    ["EAGLE", *(pytest.param(each, marks=pytest.mark.wide) for each in ("STANDALONE", "NGRAM"))],
)
def test_a_bad_draft_fails_nobody(start, drafter):
    stock = start(drafter=drafter)
    expected = stock.tokens(bystander(max_new_tokens=8), request())
    stock.run(request(f"draft,{V},0"))
    assert stock.has_crashed()

    server = start("drop", drafter=drafter)
    replies = server.run(bystander(max_new_tokens=8), request(f"draft,{V},0"))
    assert [each.token_ids for each in replies] == expected
    assert outcomes(server) == [("draft_output", "continued")]


def test_a_fault_on_a_branch_of_a_tree_of_drafts_fails_its_request(start):
    tree = {"speculative_num_draft_tokens": 6, "speculative_ngram_max_bfs_breadth": 3}
    stock, server = (start(policy, drafter="NGRAM", **tree) for policy in (None, "drop"))
    (expected,) = start().tokens(request(max_new_tokens=12))
    assert stock.tokens(request(max_new_tokens=12)) == [expected]
    (junk,) = stock.run(request(BAD, max_new_tokens=12))
    assert junk.status == 200 and junk.token_ids != expected

    assert server.tokens(request(max_new_tokens=12)) == [expected]
    for at in range(1, 6):
        # n-gram learns a newer rival, which makes the true text a side branch.
        server.run(request(prompt=[*request()["input_ids"], expected[0], 7, 8], max_new_tokens=2))
        (reply,) = server.run(request(f"sampled,{V},{at}", max_new_tokens=12))
        assert (reply.status, reply.token_ids) == (500, expected[:at])
    assert "the fault is on a side branch" in server.log.read_text()
    assert server.tokens(request(max_new_tokens=12)) == [expected]


def test_eagle_may_read_all_of_a_table_that_it_has_from_the_target(start):
    head = {"speculative_draft_model_path": eagle_head(V)}
    server = start("assert", drafter="EAGLE", vocab=2 * V, **head)
    assert server.run(request(prompt=[300, V + 5, 301]))[0].status == 200
    assert server.trace.incidents() == []


@pytest.mark.parametrize(
    ("policy", "sampled"), [pytest.param(None, 0, marks=pytest.mark.wide), ("drop", V)]
)
def test_a_grammar_never_sees_the_substitute_of_the_step_before(start, policy, sampled):
    """The control samples 0, which is what the guard puts in the place of V."""
    server = start(policy, drafter="EAGLE")
    (reply,) = server.run(request(f"sampled,{sampled},2", regex="(ab|cd){6}"))
    assert ("accept_token" in server.log.read_text()) == (policy is None)
    if policy:
        assert (reply.status, reply.message[:10]) == (500, "tokensan: ")


def test_a_request_id_may_be_used_again_at_once(start):
    server, faulty = start("drop"), request(prompt=[V])
    for prompt, status in (([V], 400), ([5], 200), ([V], 400)):
        assert server.run(faulty | {"input_ids": prompt})[0].status == status
    assert outcomes(server) == [("request_prompt", "request_failed")] * 2


@pytest.mark.parametrize("breaker", [{}, {"TOKENSAN_BREAKER": "3"}], ids=["off", "on"])
def test_the_breaker_stops_a_server_that_gives_everyone_nan(start, breaker):
    model = checkpoints.deep_with_nan("model.layers.1.mlp.down_proj.weight")
    server = start("drop", variables=breaker, model_path=model)
    for number in range(3):
        # The flush meets our own trial of the server's health, as that is about to be retracted.
        assert server.is_idle_with_no_leak()
        server.run(request(prompt=[300 + number]))
    assert server.is_idle_with_no_leak() == (not breaker)
    stops = [each["reason"] for each in server.trace.records("engine_stopped")]
    assert stops == ["breaker"] * len(breaker) and server.has_crashed() == bool(breaker)


@pytest.mark.wide
def test_a_bad_prompt_stops_stock_pipeline_stages(start):
    (stock := start(pp_size=2)).run(request(prompt=[V]))
    assert stock.has_crashed()


def test_pipeline_stages_switch_policy_together(start, tmp_path):
    (file := tmp_path / "policy").write_text("clamp")
    server = start("clamp", variables={"TOKENSAN_POLICY_FILE": str(file)}, pp_size=2)
    assert server.run(request(prompt=[V]))[0].status == 200
    file.write_text("drop")
    wait_until(lambda: server.run(request(prompt=[V], max_new_tokens=1))[0].status == 400)
    assert server.run(request())[0].status == 200 and server.is_idle_with_no_leak()


@pytest.mark.parametrize("drafter", [None, "EAGLE"])
def test_the_device_path_fails_the_same_requests_and_reads_no_tensor_on_the_host(start, drafter):
    def play(backend):
        variables = {"TOKENSAN_BACKEND": backend, "CPU_RIG_LOG_HOST_READS": "1"}
        server = start("drop", variables=variables, drafter=drafter)
        assert server.is_idle_with_no_leak()
        at_load = server.log.read_text().count("host read:")  # by the check of the weights
        replies = server.run(bystander(max_new_tokens=5), request(BAD))
        reads = server.log.read_text().count("host read:") - at_load
        replies += server.run(request("logits,nan,1", temperature=1, top_k=1))
        replies += server.run(request("layer,0,1,once", max_new_tokens=2, repetition_penalty=1e-7))
        assert server.trace.records("probe_error") == []
        return [(each.status, each.token_ids) for each in replies], outcomes(server), reads

    *direct, direct_reads = play("torch")
    *device, device_reads = play("triton")
    assert device == direct and [status for status, _ in device[0]] == [200, 500, 500, 200]
    assert direct_reads > 0 and device_reads == 0
