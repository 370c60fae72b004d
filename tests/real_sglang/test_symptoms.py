"""Each fault that harms stock SGLang fails its own request alone, in each way to run a server."""

import contextlib
from typing import NamedTuple

import pytest

from tests.real_sglang.servers import bystander, request
from tests.real_vllm.checkpoints import SMALL_VOCAB

V = SMALL_VOCAB
PADDED = SMALL_VOCAB + 6  # No multiple of 64, so the table has rows past it.
AT = 3
SAMPLED = {"temperature": 1, "top_p": 0.9}
# These overflow only when the sampler divides by the temperature.
COLD = {"repetition_penalty": 1e-36, "temperature": 0.001}
HOT = {"temperature": 1e39, "min_new_tokens": 4}
NO_WAY_TO_END = {"regex": "(yes|no)", "min_new_tokens": 8}
DIES, JUNK, UNEXPLAINED = "dies", "junk with status 200", "a 500 that blames the grammar"


class Row(NamedTuple):
    fields: dict
    cause: str
    status: int
    stock: str  # with no drafter, on one rank
    without_overlap: str | None = None  # if that differs
    vocab: int = V


def sampled(value, cause, *stock, vocab=V, **fields):
    return Row({"fault": f"sampled,{value},{AT}", **fields}, cause, 500, *stock, vocab=vocab)


def in_prompt(value, stock, vocab=V):
    return Row({"prompt": [300, value, 301]}, "caller_supplied", 400, stock, vocab=vocab)


ROWS = {
    "sampled V": sampled(V, "sampler_out_of_range", DIES, JUNK),
    "sampled -1": sampled(-1, "sampler_out_of_range", DIES, JUNK),
    "sampled huge": sampled(10**8, "garbage_value", DIES, JUNK),
    "V as last token": sampled(V, "sampler_out_of_range", JUNK, max_new_tokens=AT + 1),
    "V with logprobs": sampled(V, "sampler_out_of_range", DIES, return_logprob=True),
    "V in the padding": sampled(PADDED, "sampler_out_of_range", JUNK, vocab=PADDED),
    "prompt with V": in_prompt(V, DIES),
    "prompt with -1": in_prompt(-1, DIES),
    "prompt with 2^40": in_prompt(2**40, DIES),
    "prompt in the padding": in_prompt(PADDED, JUNK, vocab=PADDED),
    "NaN, greedy": Row({"fault": f"logits,nan,{AT}"}, "nan_logits", 500, JUNK),
    "NaN, sampled": Row({"fault": f"logits,nan,{AT}", **SAMPLED}, "nan_logits", 500, DIES),
    "masked, greedy": Row(NO_WAY_TO_END, "all_masked_logits", 400, UNEXPLAINED),
    "masked, sampled": Row(NO_WAY_TO_END | SAMPLED, "all_masked_logits", 400, DIES),
    "tiny penalty": Row({"repetition_penalty": 1e-44, **SAMPLED}, "parameter_overflow", 400, DIES),
    "cold penalty": Row(SAMPLED | COLD, "parameter_overflow", 400, DIES),
    "infinite temperature": Row(SAMPLED | HOT, "parameter_overflow", 400, DIES),
}
MODES = {
    f"{drafter or 'plain'}, overlap {'on' if overlap else 'off'}": {
        "drafter": drafter,
        "overlap": overlap,
    }
    for drafter in (None, "EAGLE", "STANDALONE", "NGRAM")
    for overlap in (True, False)
} | {"two ranks": {"tp_size": 2}, "EAGLE, two ranks": {"tp_size": 2, "drafter": "EAGLE"}}
WIDE = ("EAGLE, overlap off", "STANDALONE, overlap off", "NGRAM, overlap off", "EAGLE, two ranks")


def neighbour():
    return bystander(max_new_tokens=8)


@pytest.fixture(
    scope="module", params=[pytest.param(m, marks=[pytest.mark.wide] * (m in WIDE)) for m in MODES]
)
def mode(request):
    return MODES[request.param]


@pytest.fixture(scope="module")
def server(fork, mode):
    """`server(policy, vocab)` is shared by a mode's tests, and started again only if it died."""
    servers = {}
    with contextlib.ExitStack() as cleanup:

        def get(policy, vocab):
            if (policy, vocab) not in servers or not servers[policy, vocab].is_alive():
                started = fork(policy, vocab=vocab, **mode)
                servers[policy, vocab] = cleanup.enter_context(contextlib.closing(started))
            return servers[policy, vocab]

        yield get


@pytest.fixture(scope="module")
def stock_tokens(fork):
    tokens = {}
    for vocab in (V, PADDED):
        with contextlib.closing(fork(vocab=vocab)) as stock:
            tokens[vocab] = [each.token_ids for each in stock.run(neighbour(), request())]
    return tokens


def test_clean_traffic_gets_stock_tokens_and_records_nothing(start, mode, stock_tokens):
    guarded = start("assert", variables={"TOKENSAN_STRICT": "1"}, **mode)
    others = [
        request(return_logprob=True, presence_penalty=0.5, repetition_penalty=1.2, **SAMPLED),
        request(regex="(yes|no)"),
        bystander(),  # Long enough for the audit of the probes to end.
    ]
    replies = guarded.run(neighbour(), request(), *others)
    assert [each.status for each in replies] == [200] * 5
    assert [each.token_ids for each in replies[:2]] == stock_tokens[V]
    assert guarded.is_idle_with_no_leak()
    records = guarded.trace.records()
    assert {each["event"] for each in records} == {"probes_attached", "server_facts"}
    attached = guarded.trace.records("probes_attached")
    assert not any(each["missing"] or each["unguarded"] for each in attached)


@pytest.mark.wide
@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_the_fault_harms_stock_sglang(start, stock_tokens, row, overlap):
    stock = start(vocab=row.vocab, overlap=overlap)
    (reply,) = stock.run(request(**row.fields))
    stock.is_idle_with_no_leak()  # The step after the last token may be the one that dies.
    harm = DIES if stock.has_crashed() else {200: JUNK, 500: UNEXPLAINED}[reply.status]
    if harm == JUNK and "fault" in row.fields:
        assert reply.token_ids != stock_tokens[row.vocab][1][: len(reply.token_ids)]
    assert harm == (row.stock if overlap else row.without_overlap or row.stock)


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_the_faulty_request_fails_alone(server, stock_tokens, row):
    guarded, faulty = server("drop", row.vocab), request(**row.fields)
    unharmed, failed = guarded.run(neighbour(), faulty)

    assert (unharmed.status, unharmed.token_ids) == (200, stock_tokens[row.vocab][0])
    assert (failed.status, failed.message[:10]) == (row.status, "tokensan: ")
    assert faulty["rid"] in failed.message
    assert 0 not in failed.token_ids  # The substitute, which is never this model's choice.
    if "fault" in row.fields and "temperature" not in row.fields:
        assert failed.token_ids == stock_tokens[row.vocab][1][:AT]
    if "return_logprob" in row.fields:
        assert failed.logprob_ids == failed.token_ids
    assert guarded.is_idle_with_no_leak()
    records = [each for each in guarded.trace.records() if each["request_id"] == faulty["rid"]]
    outcomes = [(each["cause"], each["outcome"]) for each in records if "outcome" in each]
    assert outcomes == [(row.cause, "request_failed")]
    assert guarded.trace.records("probe_error") == []
