import json
import re
from collections import Counter

import pytest
import torch

from tests.support.engine import BYSTANDER, TRIGGER, generate, listen, new_engine

RANDOM = BYSTANDER | {"temperature": 1.5, "seed": 1}
EOS = 2
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": ["small", "große"]}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def engine(model):
    return new_engine(model, draft_model=model)


def run(engine, body):
    return generate(engine, body)[0]


def first_logits(model, body):
    engine, seen = new_engine(model), []
    listen(engine, logits=lambda logits, last: seen.append(logits[0].clone()))
    run(engine, body | {"max_tokens": 1})
    return seen[0]


def test_a_seed_gives_the_same_tokens_in_any_company(engine):
    again, other, _ = generate(engine, RANDOM, RANDOM | {"seed": 2}, RANDOM | {"seed": None})
    assert run(engine, RANDOM).token_ids == again.token_ids != other.token_ids


@pytest.mark.parametrize(
    "cut", [{"top_k": 7}, {"top_p": 0.6}, {"top_k": 9, "top_p": 0.6}, {"min_p": 0.2}]
)
def test_cut_offs_keep_what_transformers_keeps(model, cut):
    import transformers

    warpers = {"top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    expected = first_logits(model, BYSTANDER)[None] / RANDOM["temperature"]
    for name, value in cut.items():
        expected = getattr(transformers, f"{warpers[name]}LogitsWarper")(value)(None, expected)
    torch.testing.assert_close(first_logits(model, RANDOM | cut), expected[0])


def test_penalties_count_the_output_and_the_drafts_before_each_row(model, drafter, loop):
    body = BYSTANDER | {"allowed_token_ids": [5, 6, 7], "logprobs": 0}
    body |= {"presence_penalty": 1.5, "frequency_penalty": 0.5}
    tokens = run(new_engine(model, **drafter, **loop), body).token_ids
    engine, seen = new_engine(model), []
    listen(engine, logits=lambda logits, last: seen.append(logits[0, 5:8].tolist()))
    prompt = engine.tokenizer.encode(body["prompt"])
    for position, token in enumerate(tokens):
        run(engine, BYSTANDER | {"prompt": prompt + tokens[:position], "max_tokens": 1})
        counts = Counter(tokens[:position])
        scores = {i: x - 1.5 * (i in counts) - 0.5 * counts[i] for i, x in enumerate(seen[-1], 5)}
        assert token == max(scores, key=scores.get)


def test_logprobs_are_the_models_own_with_or_without_drafts(model, engine):
    body = BYSTANDER | {"logprobs": 3, "logit_bias": {5: 100}}
    plain, drafted = run(new_engine(model), body), run(engine, body)
    first = first_logits(model, BYSTANDER).log_softmax(0)
    assert plain.token_ids == [5] * 24
    assert plain.logprobs[0].chosen == pytest.approx(first[5].item(), abs=1e-4)
    assert list(dict(plain.logprobs[0].top)) == first.topk(3).indices.tolist()
    body = BYSTANDER | {"logprobs": 0}
    plain, drafted = run(new_engine(model), body), run(engine, body)
    expected = pytest.approx([entry.chosen for entry in plain.logprobs], abs=1e-4)
    assert [entry.chosen for entry in drafted.logprobs] == expected


def test_min_tokens_holds_back_the_end(engine):
    eager = BYSTANDER | {"ignore_eos": False, "logit_bias": {EOS: 100}}
    assert run(engine, eager).token_ids == [EOS]
    held = run(engine, eager | {"min_tokens": 7})
    assert (held.token_ids.index(EOS), held.finish_reason) == (7, "stop")


def test_a_stop_id_ends_the_request_among_accepted_drafts(engine):
    tokens = run(engine, BYSTANDER).token_ids
    stopped = run(engine, BYSTANDER | {"stop_token_ids": [tokens[3]]})
    assert (stopped.token_ids, stopped.stop_reason) == (tokens[:4], tokens[3])


def test_a_stop_string_across_tokens_is_left_out_of_the_text(engine):
    body = {
        "prompt": "a",
        "max_tokens": 64,
        "structured_outputs": {"choice": ["héllo wörld ✓ end"]},
    }
    assert run(engine, body).text == "héllo wörld ✓ end"
    stopped = run(engine, body | {"stop": ["never", "ld ✓"]})
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == (
        "héllo wör",
        "stop",
        "ld ✓",
    )


def test_a_bad_word_of_several_tokens_is_never_completed(engine):
    body = RANDOM | {"allowed_token_ids": engine.tokenizer.encode("12"), "max_tokens": 60}
    assert "121" in run(engine, body).text
    assert "121" not in run(engine, body | {"bad_words": ["121"]}).text


def test_structured_outputs_hold(model, drafter, loop):
    wanted = [{"choice": ["yes", 'say "no"']}, {"regex": r"\d{3}-[a-c]{4}"}, {"json": SCHEMA}]
    bodies = [{"prompt": "a", "max_tokens": 64, "structured_outputs": each} for each in wanted]
    choice, pattern, schema = generate(new_engine(model, **drafter, **loop), *bodies)
    assert choice.text in wanted[0]["choice"]
    assert re.fullmatch(wanted[1]["regex"], pattern.text)
    assert json.loads(schema.text).keys() == {"ok", "size"}
    assert {choice.finish_reason, pattern.finish_reason, schema.finish_reason} == {"stop"}


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_request_that_masks_every_logit_fails_alone(model, drafter, loop, temperature):
    engine = new_engine(model, **drafter, **loop)
    faulty = TRIGGER | {"temperature": temperature, "logprobs": 1}
    bystander, failed = generate(engine, BYSTANDER, faulty)
    assert (failed.finish_reason, failed.text in ("yes", "no")) == ("error", True)
    assert "masked every logit" in failed.stop_reason
    assert bystander.token_ids == run(engine, BYSTANDER).token_ids
