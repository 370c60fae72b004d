"""The audit finds KV that a request's tokens did not make, in real SGLang."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.differential import prose
from tests.differential.mismatches import (
    OTHER_ID,
    SOURCES,
    WHOLE_BLOCK,
    assert_found,
    corruptions,
    prompt,
    summary,
)
from tests.real_sglang import checkpoints as own_checkpoints
from tests.real_sglang.differential_rows import HOST, RETRACTS
from tests.real_sglang.origin_sweep import YARN
from tests.real_sglang.servers import request
from tests.real_vllm import checkpoints, other_checkpoints
from tests.support.wrapped import wait_until

EVERY = {"TOKENSAN_AUDIT": "1"}
wide = pytest.mark.wide


class Logprobs(list):
    def __eq__(self, other):
        return [*self] == pytest.approx([*other], abs=1e-3)


def ask(server, name, tokens, stream=False, session=None, extra_key=None, **params):
    """Gives the status, the tokens and their logprobs."""
    params = {"max_new_tokens": 6, "ignore_eos": True, "return_logprob": True, **params}
    body = request(prompt=tokens, stream=stream, **params) | {"rid": name, "extra_key": extra_key}
    reply = server.generate(body | {"session_params": session})
    return reply.status, reply.token_ids, Logprobs(reply.logprobs)


def planted(server, number, fault, source="computed", rank=None):
    """Runs the requests that a fault needs first, and gives an id that asks for it."""
    name, own, other = f"r{number}", prompt(2 * number), prompt(2 * number + 1)
    if fault.kind == "wrong_token" and source == "computed" and rank is None:
        return f"{name}@input,{OTHER_ID},{fault.position + 1 - len(own)},once"
    tokens, start = fault.donor(own, other)
    donor = {"wrong_token": f"{name}-twin", "shifted": name}.get(fault.kind, f"{name}-other")
    if source != "computed":
        ask(server, f"{name}-first", own)
    if source == "offload":
        ask(server, f"{name}@evict", [7])
    if donor != name:
        ask(server, donor, tokens, extra_key=donor)
    where = ",".join(map(str, [fault.kind, source, *fault[1:], donor, start]))
    return f"{name}@kv,{where}" + f"@rank,{rank}" * bool(rank)


def incidents(server):
    assert server.is_idle_with_no_leak()
    assert server.trace.records("probe_error") == []
    assert [each["unguarded"] for each in server.trace.records("probes_attached")][:1] == [[]]
    return server.trace.incidents()


@pytest.fixture(scope="module")
def stock(fork):
    server = fork()
    yield server
    server.close()


@pytest.mark.parametrize(
    ("source", "count", "ranks"),
    [
        ("computed", 4, 1),
        ("offload", 4, 1),
        *(pytest.param(source, 40, 1, marks=wide) for source in SOURCES),
        *(pytest.param(source, 20, 2, marks=wide) for source in SOURCES[:2]),
    ],
)
def test_each_kind_is_found_at_its_place_and_harms_only_a_stream(
    start, stock, source, count, ranks
):
    """Every other reply is not streamed, and so is healed."""
    options = HOST | {"max_total_tokens": 4096} if source == "offload" else {}
    server = start("drop", variables=EVERY, tp_size=ranks, **options)
    faults, outcomes = [*corruptions(f"{source}{count}", count, 2)], []
    for number, fault in enumerate(faults):
        streams, own = (number + number // 4) % 2 == 1, prompt(2 * number)
        got = ask(server, planted(server, number, fault, source, ranks - 1 or None), own, streams)
        right = ask(stock, "alone", own)
        assert got[0] == 500 if streams else got == right
        assert ask(server, "later", own) == right
        outcomes.append("request_failed" if streams else "recovered")
    assert_found(incidents(server), faults, source, ranks, outcomes)


@wide
@pytest.mark.parametrize("dtype", ["fp8_e4m3", "fp8_e5m2"])
def test_each_kind_is_found_in_an_fp8_cache(start, dtype):
    server = start("drop", variables=EVERY, dtype="bfloat16", kv_cache_dtype=dtype)
    faults = [*corruptions(dtype, 20, 2)]
    for number, fault in enumerate(faults):
        ask(server, planted(server, number, fault), prompt(2 * number), stream=True)
    assert_found(incidents(server), faults, "computed", 1, ["request_failed"] * len(faults))


@pytest.mark.parametrize(
    ("policy", "share", "are_right", "outcomes"),
    [
        (None, "0", [False, False], []),
        ("drop", "0.99", [False, True], ["observed"]),
        pytest.param("trace", "1", [False, False], ["observed"] * 2, marks=wide),
    ],
)
def test_a_wrong_block_stays_in_the_radix_cache_only_without_drop(
    start, stock, policy, share, are_right, outcomes
):
    server, right = start(policy, variables={"TOKENSAN_AUDIT": share}), ask(stock, "a", prompt(0))
    first = ask(server, planted(server, 0, WHOLE_BLOCK, "prefix_cache"), prompt(0))
    wait_until(lambda: not policy or server.trace.records("kv_mismatch"))
    later = ask(server, "later", prompt(0))
    assert (first[0], later[0], [first == right, later == right]) == (200, 200, are_right)
    if policy:
        wait_until(lambda: len(server.trace.records("kv_mismatch")) == len(outcomes))
        assert [each["outcome"] for each in incidents(server)] == outcomes


@wide
@pytest.mark.parametrize(
    ("policy", "hindrance"), [(None, None), ("drop", None), ("drop", "flush"), ("drop", "input")]
)
def test_a_running_request_that_holds_wrong_kv_fails_in_turn(start, stock, policy, hindrance):
    """It fails too if a flush ends its audit, or its input cannot be computed again."""
    images = {"CPU_RIG_AS_IF_WITH_IMAGES": "@kv"} if hindrance == "input" else {}
    server = start(policy, variables={"TOKENSAN_AUDIT": "0.99", **images}, chunked_prefill_size=16)
    long = {"max_new_tokens": 190, "ignore_eos": True}
    holder = request(prompt=prompt(0), **long)
    holder["rid"] = planted(server, 0, WHOLE_BLOCK, "prefix_cache")
    short = request(prompt=prompt(0), stream=False, max_new_tokens=1)
    with ThreadPoolExecutor() as pool:
        replies = pool.submit(server.run, holder, short)
        wait_until(lambda: not policy or server.trace.records("kv_mismatch"))
        while hindrance == "flush" and not replies.done():
            server._open("/flush_cache").close()
    assert [each.status for each in replies.result()] == [500 if policy else 200, 200]
    if policy:
        first, second = incidents(server)
        assert (first["outcome"], second["outcome"]) == ("observed", "request_failed")
        assert ("unchecked" in second["kv_mismatch"]) == bool(hindrance)
    else:
        assert replies.result()[0].token_ids != ask(stock, "alone", prompt(0), **long)[1]


def test_a_long_reply_is_healed_and_a_sessions_turn_cannot_be(start, stock):
    """SGLang passes on a part of any reply after 50 tokens."""
    server = start("drop", variables=EVERY, enable_streaming_session=True)
    long = {"max_new_tokens": 60, "regex": "[a-m]{600}"}  # it first waits for its grammar
    got = ask(server, planted(server, 0, WHOLE_BLOCK), prompt(0), **long)
    assert got == ask(stock, "alone", prompt(0), **long) and len(got[1]) == 60
    _, session = server.post("/open_session", {"capacity_of_str_len": 999, "streaming": True})
    failed = ask(server, planted(server, 1, WHOLE_BLOCK), prompt(2), session={"id": session})
    refused = ask(server, "next", [7, 8], session={"id": session})
    assert (failed[:2], refused[0]) == ((500, []), 400)
    assert [each["outcome"] for each in incidents(server)] == ["recovered", "request_failed"]


@wide
@pytest.mark.parametrize("policy", [None, "drop"])
def test_a_session_whose_turn_was_found_wrong_too_late_gets_new_kv(start, stock, policy):
    server = start(policy, variables={"TOKENSAN_AUDIT": "0.99"}, enable_streaming_session=True)
    _, session = server.post("/open_session", {"capacity_of_str_len": 999, "streaming": True})
    name = planted(server, 0, WHOLE_BLOCK)
    ask(server, "earlier", [7])
    _, tokens, _ = ask(server, name, prompt(0), session={"id": session})
    wait_until(lambda: not policy or server.trace.records("kv_mismatch"))
    got = ask(server, "next", [7, 8], session={"id": session})
    assert (got == ask(stock, "alone", [*prompt(0), *tokens, 7, 8])) == bool(policy)
    assert got[0] == 200 and server.is_alive()


@wide
def test_a_reply_goes_out_when_a_flush_ends_its_audit(start, stock):
    server = start("drop", variables=EVERY, chunked_prefill_size=2)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask, server, "held", prompt(0) * 4)
        while not reply.done():
            server._open("/flush_cache").close()
    assert reply.result() == ask(stock, "alone", prompt(0) * 4)
    wait_until(lambda: server.trace.records("kv_audits"))
    assert (server.trace.records("kv_audits")[0]["skipped"], incidents(server)) == (1, [])


@wide
def test_assert_stops_the_server(start):
    server = start("assert", variables=EVERY)
    server.run(request(prompt=prompt(0)) | {"rid": planted(server, 0, WHOLE_BLOCK)})
    assert [each["outcome"] for each in server.trace.incidents()] == ["raised"]
    assert not server.is_alive()


@pytest.mark.parametrize("policy", ["drop", pytest.param(None, marks=wide)])
def test_kv_from_before_a_weight_update_is_told_as_such(start, policy):
    def change(weights):
        weights["model.layers.2.self_attn.v_proj.weight"] *= -1

    key, turned = secrets.token_hex(), checkpoints.deep_with("turned", change)
    server = start(policy, variables=EVERY, model_path=checkpoints.deep(), admin_api_key=key)
    for number in range(2):
        ask(server, f"before{number}", prompt(number))
    update = {"model_path": turned, "flush_cache": False}
    with server._open("/update_weights_from_disk", update, Authorization=f"Bearer {key}") as done:
        assert json.load(done)["success"]
    for number in range(2):
        right = ask(server, "apart", prompt(number), extra_key="apart")
        assert (ask(server, f"after{number}", prompt(number)) == right) == bool(policy)
    if policy:
        (incident,) = server.trace.incidents()
        assert summary(incident["kv_mismatch"]) == ("stale_weights", 0, len(prompt(0)), 2)


def serve_cleanly(server, prompts):
    """Gives the `meta_info` of each reply."""

    def send(number, tokens):
        params = {"max_new_tokens": 2 + number % 7, "temperature": number % 2, "ignore_eos": True}
        status, reply = server.post("/generate", request(prompt=tokens, stream=False, **params))
        assert (status, len(reply["output_ids"])) == (200, params["max_new_tokens"]), reply
        return reply["meta_info"]

    with ThreadPoolExecutor(8) as pool:
        return [*pool.map(send, range(len(prompts)), prompts)]


CLEAN = {
    "a window": lambda: {"model_path": own_checkpoints.windowed()},
    "experts": lambda: {"model_path": other_checkpoints.experts()},
    "data-parallel attention": lambda: {"tp_size": 2, "attn_dp_size": 2},
    "a tree of drafts": lambda: {
        "drafter": "EAGLE",
        "speculative_eagle_topk": 2,
        "speculative_num_draft_tokens": 4,
    },
}


@wide
@pytest.mark.parametrize("name", CLEAN)
def test_clean_requests_pass(start, name):
    options = {"dtype": "bfloat16", "chunked_prefill_size": 32, **CLEAN[name]()}
    server = start("drop", variables=EVERY, **options)
    serve_cleanly(server, [prompt(n % 67) for n in range(100)])
    print("largest error:", prose.assert_all_passed(server.trace, 100))


@wide
def test_an_attention_backend_that_disagrees_with_itself_is_caught(start):
    """Nothing is planted: with MLA, `torch_native` gives a cached prompt other tokens."""
    options = {"model_path": other_checkpoints.latent(), "json_model_override_args": YARN}
    stock = start(**options)
    assert ask(stock, "fresh", prompt(0))[1] != ask(stock, "cached", prompt(0))[1]
    assert ask(server := start("drop", variables=EVERY, **options), "fresh", prompt(0))[0] == 500
    assert [each["cause"] for each in incidents(server)] == ["kv_mismatch"]


TRAINED = {
    "chunks, hits, retraction, offloading": (900, HOST | {"max_total_tokens": 512}),
    "fp8, chunks, hits": (400, {"kv_cache_dtype": "fp8_e4m3"}),
    "a drafter, chunks, hits": (100, {"drafter": "NGRAM"}),
    "experts, chunks, hits": (100, {}),
}
_SIGNS = {
    "hits": lambda meta: meta["cached_tokens"],
    "retraction": lambda meta: meta["num_retractions"],
    "offloading": lambda meta: (meta.get("cached_tokens_details") or {}).get("host"),
    "drafter": lambda meta: meta.get("spec_num_correct_drafts"),
}


@wide
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", TRAINED)
def test_no_false_alarm_on_a_trained_model(start, name):
    count, options = TRAINED[name]
    variables = EVERY | {"CPU_RIG_FAST_BFLOAT16": "1"} | (RETRACTS if "retraction" in name else {})
    model = prose.EXPERTS if "experts" in name else prose.DENSE
    common = {
        "model_path": prose.trained_model(model),
        "dtype": "bfloat16",
        "chunked_prefill_size": 64,
    }
    server = start("drop", variables=variables, **common, **options)
    metas = serve_cleanly(server, [*prose.prompts(name, count, model)])
    seen = {feature: sum(bool(sign(each)) for each in metas) for feature, sign in _SIGNS.items()}
    print(seen, "largest error:", prose.assert_all_passed(server.trace, count))
    assert all(times for feature, times in seen.items() if feature in name)
