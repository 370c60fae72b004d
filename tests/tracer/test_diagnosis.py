"""Each known kind of fault, at two vocabulary sizes so that no rule can key on a value."""

import struct

import pytest

from tests.support.traces import assemble, call, described, hop
from tokensan.tracer.records import Cause, Event
from tokensan.tracer.report.diagnosis import advice, describe_cause
from tokensan.tracer.report.text_report import render_incident


def report(*records):
    (incident,) = assemble(records)
    return " ".join(render_incident(incident).split())


def bits(number):
    return struct.unpack("<i", struct.pack("<f", number))[0]


def kinds(size):
    """For each kind, its records and what its report must say."""

    def seen(event, value, cause="unknown", **fields):
        return hop(event, value, cause=cause, bound=size, **fields)

    sampler, masked = Event.SAMPLER_OUTPUT, "all_masked_logits"
    return {
        "a padding lane wins the argmax": (
            [
                seen(Event.LOGITS, None, "nan_logits", logits_max="inf", position=4),
                seen(Event.RECOVERED, size, "nan_logits"),
            ],
            ["the logits held +inf at output position 4", "can return the vocabulary's size"],
        ),
        "no winner": (
            [seen(sampler, -1, sampled_token_ids=[-1, -1, -1])],
            ["first in a live row", "TOKENSAN_LOGITS=1"],
        ),
        "a valid id from a broken row": (
            [
                described(constraints=["allowed_token_ids", "bad_words", "stop"]),
                seen(Event.LOGITS, None, masked, logits_max="-inf"),
                seen(sampler, None, masked),
            ],
            ["sampled from a broken logits row", "(allowed_token_ids with bad_words)", "relax"],
        ),
        "a placeholder never filled": (
            [seen(Event.MODEL_INPUTS, -1, "placeholder_leak", slot="sampled")],
            ["was never filled", "--no-async-scheduling"],
        ),
        "a placeholder read as the next token": (
            [seen(Event.NEXT_TOKEN, -1, "placeholder_leak")],
            ["read from a placeholder", "counts no token still in flight"],
        ),
        "padded drafts reach an embedding": (
            [seen(Event.MODEL_INPUTS, -1, "placeholder_leak", slot="draft", action="substituted")],
            ["a draft slot still held", "the model's inputs only", "the request went on"],
        ),
        "readers disagree": (
            [seen(Event.ASYNC_OUTPUT, size, sampled_token_ids=[None, size, -1], num_sampled_ids=2)],
            ["2 of its ids are not -1, and its valid prefix has 1"],
        ),
        "filtering empties the row": (
            [seen(sampler, size, sampled_token_ids=[size, -1, -1])],
            ["would leave the request with no token"],
        ),
        "a side consumer": (
            [described(presence_penalty=0.5, logprobs=0), seen(sampler, size, action="observed")],
            ["presence_penalty and logprobs also index by its ids"],
        ),
        "padded rows": (
            [seen(Event.EMBEDDING, size + 1, "padded_vocab", stored_rows=size + 2)],
            [f"padding of the {size + 2} stored rows", "mask the logits"],
        ),
        "a smaller draft table": (
            [seen(Event.EMBEDDING, size + 1, "draft_vocab_mismatch", model_role="drafter")],
            ["outside the drafter's vocabulary", f"smaller table of {size} rows"],
        ),
        "a multimodal marker": (
            [seen(Event.ROTATION, size + 10**6, "multimodal_marker", model_role="drafter")],
            ["reached the drafter as if it were text", "multimodal mask"],
        ),
        "unwritten memory": (
            [seen(sampler, bits(-size / 4), "garbage_value")],
            [f"read as the float32 {-size / 4:.4g}", "torch.empty"],
        ),
        "integer wrap": (
            [seen(sampler, size * 2**32 + 3, "integer_wrap")],
            [f"is {size} * 2^32 plus a valid id", "int32"],
        ),
        "top-p falls short": (
            [described(top_p=0.9), seen(sampler, size, "sampler_out_of_range")],
            ["from healthy logits", "without top_p=0.9"],
        ),
        "position overflow": (
            [call(size, bound=size, cause="position_overflow")],
            [f"position {size} is outside the position table", f"within {size} positions"],
        ),
        "supplied by the configuration": (
            [call(-1, bound=size, cause="caller_supplied", supplied_as="config.pad_token_id")],
            ["supplied this id as config.pad_token_id", "set config.pad_token_id"],
        ),
    }


@pytest.mark.parametrize("size", [10, 32003])
@pytest.mark.parametrize("kind", kinds(10))
def test_each_kind_is_named_and_has_a_next_step(kind, size):
    records, phrases = kinds(size)[kind]
    text = report(*records)
    assert [phrase for phrase in [*phrases, " try "] if phrase not in text] == []


def test_every_cause_has_its_own_sentence_and_advice():
    incidents = list(assemble(hop(request=str(cause), cause=str(cause)) for cause in Cause))
    assert len({describe_cause(incident) for incident in incidents}) == len(Cause)
    assert all(map(advice, incidents))


@pytest.mark.parametrize(
    ("records", "claim"),
    [
        ([hop(value=-88214, cause="garbage_value")], "float32"),
        ([hop(value=2**32 + 10, cause="garbage_value")], "2^32"),
        ([hop(value=-1, sampled_token_ids=[None, -1])], "first in"),
        ([hop(cause="sampler_out_of_range"), described(top_p=1.0)], "top_p"),
        ([hop(cause="sampler_out_of_range")], "no valid probability"),
        ([hop(cause="all_masked_logits")], "no constraint"),
        ([hop(cause="all_masked_logits", position=5), described(min_tokens=5)], "min_tokens"),
        ([hop(action="observed"), described(repetition_penalty=1.0)], "penalty"),
        ([call(cause="position_overflow", module="token_type_embeddings")], "max_new_tokens"),
    ],
)
def test_nothing_is_claimed_without_its_evidence(records, claim):
    assert claim not in report(*records)


def test_a_log_s_one_hop_still_tells_of_the_broken_row():
    assert "sampled from a broken logits row" in report(hop(value=None, cause="all_masked_logits"))


def test_a_cause_from_elsewhere_is_passed_on():
    assert "[stale_cache]" in report(hop(cause="stale_cache"))


@pytest.mark.parametrize(
    ("fields", "promise"),
    [
        ({"sampled_token_ids": [10, -1]}, "only this request fails"),
        ({"sampled_token_ids": [None, 10]}, "the request goes on"),
        ({"model_role": "drafter"}, "the request goes on"),
    ],
)
def test_what_drop_would_do_follows_from_where_the_id_stood(fields, promise):
    assert f"with policy drop {promise}" in report(hop(policy="trace", action="observed", **fields))


def test_parameters_that_a_log_store_turned_into_text_still_count():
    masked = described(constraints=["structured_outputs"], min_tokens="10")
    assert "with min_tokens=10" in report(masked, hop(cause="all_masked_logits"))
    extreme = described(repetition_penalty="1e-40", temperature="0.7")
    assert "which repetition_penalty=1e-40 can" in report(extreme, hop(cause="parameter_overflow"))
