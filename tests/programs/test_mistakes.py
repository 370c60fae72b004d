"""Mistakes that users of transformers report, each with the answer that it deserves."""

import math

import pytest
import torch
import transformers
from torch import tensor

from tests.support.programs import SIZES, V, llama, run, tokenizer
from tokensan.probes import InvalidTokenError

PROMPT = tensor([[3, 8, 2]])


def test_a_token_that_was_added_without_resizing():
    model, words = llama(), tokenizer()
    words.add_special_tokens({"pad_token": "[PAD]"})
    batch = words(
        ["t1 t2 t3", "t4"], padding=True, return_tensors="pt", return_token_type_ids=False
    )
    ended = run(lambda: model(**batch))
    found = [ended.incident[name] for name in ("value", "index", "argument", "row", "column")]
    assert found == [V, "token", "input_ids", 1, 1]
    assert f"added token [PAD]; the tokenizer has {V + 1} ids" in ended.report
    assert "resize_token_embeddings" in ended.report


@pytest.mark.parametrize(("size", "said"), [(V, "it is corrupt"), (99, "a tokenizer of 99 ids")])
def test_resizing_is_not_advised_for_an_id_that_was_not_added(size, said):
    model, _words = llama(), tokenizer(size)
    ended = run(lambda: model(input_ids=tensor([[1, 77]])))
    assert said in ended.report and "resize" not in ended.report


def test_ids_that_another_model_generated():
    policy = llama(90)
    reward = llama(10, kind=transformers.LlamaForSequenceClassification)
    policy.lm_head = torch.nn.Linear(16, 90)
    policy.lm_head.bias.data[70] = 100
    ended = run(lambda: reward(input_ids=policy.generate(PROMPT, max_new_tokens=2)[:, 1:].clone()))
    assert "generate() of another model made this id: LlamaForCausalLM" in ended.report
    assert "tokenize the text again" in ended.report and "resize" not in ended.report


def test_labels_that_count_from_one():
    config = transformers.BertConfig(vocab_size=V, num_hidden_layers=1, num_labels=2, **SIZES)
    model = transformers.BertForSequenceClassification(config)
    ended = run(lambda: model(input_ids=tensor([[2, 1], [1, 2]]), labels=tensor([1, 2])))
    found = [ended.incident[name] for name in ("value", "index", "argument", "row")]
    assert found == [2, "label", "labels", 1]
    assert "num_labels is 2" in ended.report and "Raise num_labels to 3" in ended.report


@pytest.mark.parametrize(("box", "value"), [([5, -9, 30, 30], -9), ([50, 5, 20, 9], -30)])
def test_a_bad_box_is_not_blamed_on_the_length(box, value):
    config = transformers.LayoutLMConfig(vocab_size=V, num_hidden_layers=1, **SIZES)
    model, boxes = transformers.LayoutLMModel(config), tensor([[[0, 0, 9, 9], box, [1, 1, 2, 2]]])
    ended = run(lambda: model(input_ids=PROMPT, bbox=boxes))
    found = [ended.incident[name] for name in ("value", "index", "argument", "column")]
    assert found == [value, "other", "bbox", 1]
    assert "fix the boxes" in ended.report and "truncate" not in ended.report


def test_the_trainers_padding_reaches_decode(tmp_path):
    words = tokenizer(pad_token="<unk>")
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=V, decoder_start_token_id=0, **sizes)
    trainer = transformers.Seq2SeqTrainer(
        transformers.T5ForConditionalGeneration(config),
        transformers.Seq2SeqTrainingArguments(
            tmp_path, predict_with_generate=True, generation_max_length=3, use_cpu=True
        ),
        transformers.DataCollatorForSeq2Seq(words),
        compute_metrics=lambda result: {"texts": len(words.batch_decode(result.label_ids))},
    )
    ended = run(lambda: trainer.evaluate([{"input_ids": [1], "labels": [2] * n} for n in (3, 2)]))
    found = [ended.incident[name] for name in ("value", "origin", "row", "column")]
    assert (type(ended.error), found) == (OverflowError, [-100, "tokenizer_decode", 1, 2])
    assert "ignore_index" in ended.report and "pad_token_id" in ended.report


def test_a_marker_reaches_the_repetition_penalty():
    model, prompt = llama(), tensor([[4, 6, -200]])
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: args[0].clamp(min=0))
    assert run(lambda: model.generate(prompt, max_new_tokens=2)).incidents == []
    ended = run(lambda: model.generate(prompt, max_new_tokens=2, repetition_penalty=1.3))
    assert [ended.incident[name] for name in ("value", "index", "column")] == [-200, "token", 2]
    assert f"RepetitionPenaltyLogitsProcessor used it as an index into logits {V}" in ended.report


def overflowing():
    model = llama(layers=3, initializer_range=0.4)
    for projection in ("up_proj", "down_proj"):
        getattr(model.model.layers[2].mlp, projection).weight.data *= 600
    assert model(PROMPT).logits.isfinite().all()
    return model.half()


@pytest.mark.parametrize("search", [{}, {"do_sample": True}, {"num_beams": 2}])
def test_an_overflow_of_float16_is_traced_to_its_module(search, capfd):
    model = overflowing()
    assert model.generate(PROMPT, max_new_tokens=3)[0, 3:].tolist() == [0, 0, 0]  # the control
    ended = run(lambda: model.generate(PROMPT, max_new_tokens=3, **search))
    if "do_sample" in search:
        assert isinstance(ended.error, InvalidTokenError) and isinstance(ended.error, RuntimeError)
        assert "use bfloat16" in ended.report and ended.incident["outcome"] == "raised"
    else:
        assert ended.error is None and "use bfloat16" in capfd.readouterr().err
    assert len(ended.incidents) == search.get("num_beams", 1)
    for origin in (each["nan_origin"] for each in ended.incidents):
        assert [origin[name] for name in ("layer", "kind", "dtype")] == [2, "overflow", "float16"]
        assert origin["module"].startswith("model.layers.2.mlp") and origin["parameter"] is None


def test_under_assert_a_broken_row_stops_a_greedy_search():
    model = overflowing()
    ended = run(lambda: model.generate(PROMPT, max_new_tokens=3), "assert")
    assert type(ended.error) is InvalidTokenError and "use bfloat16" in ended.report


def test_a_hook_neither_hides_the_origin_nor_runs_again():
    model, calls = overflowing(), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    incident = run(lambda: model.generate(PROMPT, max_new_tokens=2)).incident
    assert (incident["nan_origin"]["layer"], len(calls)) == (2, 2)


class OwnModel(transformers.LlamaForCausalLM):
    pass


def test_a_model_with_the_programs_own_code_is_only_read_unless_the_policy_is_assert():
    model = overflowing()
    model.__class__ = OwnModel

    def origin(policy):
        incident = run(lambda: model.generate(PROMPT, max_new_tokens=1), policy).incident
        return incident.get("nan_origin", {})

    assert (origin("drop"), origin("assert")["layer"]) == ({}, 2)
    model.lm_head.weight.data[3] = math.nan
    assert origin("drop")["parameter"] == "lm_head.weight"


@pytest.mark.parametrize(
    ("parameter", "layer"),
    [
        ("model.layers.0.self_attn.v_proj.weight", 0),
        ("model.layers.1.post_attention_layernorm.weight", 1),
        ("model.layers.1.mlp.gate_proj.weight", 1),
        ("lm_head.weight", None),
    ],
)
def test_a_nan_weight_is_named(parameter, layer):
    model = llama(layers=2)
    model.get_parameter(parameter).data[3] = math.nan
    origin = run(lambda: model.generate(PROMPT, max_new_tokens=1)).incident["nan_origin"]
    assert [origin[name] for name in ("kind", "parameter", "layer")] == ["weight", parameter, layer]


def test_a_nan_embedding_row_has_its_position_without_the_padding():
    model, ids = llama(), tensor([[1, 2, 3, 4], [0, 5, 9, 6]])
    model.model.embed_tokens.weight.data[9] = math.nan
    ended = run(lambda: model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=1))
    origin = ended.incident["nan_origin"]
    assert (ended.incident["row"], origin["position"], origin["layer"]) == (1, 1, None)


def test_a_nan_that_does_not_come_back_is_transient():
    model, calls = llama(), iter([1.0, math.nan])
    model.model.norm.register_forward_hook(lambda _, args, output: output * next(calls, 1.0))
    ended = run(lambda: model.generate(PROMPT, max_new_tokens=3), "assert")
    assert ended.incident["nan_origin"]["kind"] == "transient"
    assert "output position 1" in ended.report


def test_a_nan_that_a_hook_may_have_made_is_not_called_transient():
    model = llama()
    model.model.norm.register_forward_hook(lambda _, args, output: output * math.nan)
    assert "nan_origin" not in run(lambda: model.generate(PROMPT, max_new_tokens=1)).incident


@pytest.mark.parametrize("do_sample", [False, True])
def test_assisted_generation_is_checked(do_sample):
    model, assistant = overflowing(), llama()
    options = {"assistant_model": assistant, "max_new_tokens": 4, "do_sample": do_sample}
    ended = run(lambda: model.generate(PROMPT, **options))
    found = (ended.incident["hops"][0]["position"], ended.incident["nan_origin"]["layer"])
    assert (found, ended.error is not None) == ((0, 2), do_sample)


def test_a_broken_row_after_a_rejected_draft_is_no_fault():
    model, prompt, broken = llama(), tensor([[3, 9, 3]]), []
    assert model.generate(prompt, max_new_tokens=1)[0, -1] != 9  # which prompt lookup drafts

    def after_the_draft(input_ids, scores):
        broken.extend([1] * (input_ids[0, 3:4].tolist() == [9]))
        return scores * (math.nan if input_ids[0, 3:4].tolist() == [9] else 1)

    options = {"prompt_lookup_num_tokens": 2, "logits_processor": [after_the_draft]}
    ended = run(lambda: model.generate(prompt, max_new_tokens=4, **options), "assert")
    assert (ended.error, ended.incidents) == (None, []) and broken


@pytest.mark.parametrize(("winners", "incidents"), [([7], 0), ([7, 9], 1)])
def test_under_greedy_search_an_infinite_logit_is_a_fault_only_in_a_tie(winners, incidents):
    model = llama()
    model.lm_head = torch.nn.Linear(16, V)
    model.lm_head.bias.data[winners] = math.inf
    ended = run(lambda: model.generate(PROMPT, max_new_tokens=2)[0, 3:].tolist())
    assert (ended.result, len(ended.incidents)) == ([7, 7], incidents)


MASKED = {"prefix_allowed_tokens_fn": lambda row, ids: [7], "suppress_tokens": [7]}


def test_the_processor_that_masked_the_last_token_is_named(capfd):
    model = llama()
    assert model.generate(PROMPT, max_new_tokens=1, **MASKED)[0, -1] == 0  # the control
    ended = run(lambda: model.generate(PROMPT, max_new_tokens=1, **MASKED))
    assert ended.incident["cause"] == "all_masked_logits"
    report = " ".join(capfd.readouterr().err.split())
    assert "SuppressTokensLogitsProcessor masked the last token" in report


@pytest.mark.parametrize(
    ("policy", "outcome"), [("drop", "observed"), ("trace", "observed"), ("clamp", "clamped")]
)
def test_a_broken_row_that_goes_on_is_one_incident(policy, outcome):
    model = overflowing()
    ended = run(lambda: model.generate(PROMPT, max_new_tokens=4), policy)
    assert (ended.error, ended.incident["outcome"]) == (None, outcome)


def test_a_finished_row_a_dead_beam_and_a_forced_token_are_no_faults():
    model, ids = llama(), tensor([[1, 2], [3, 4]])

    def after_the_end(input_ids, scores):
        scores[:, 5] += 100 * (input_ids[:, 0] == 1)
        return scores.masked_fill((input_ids == 5).any(1, keepdim=True), -math.inf)

    def one_beam_dies(input_ids, scores):
        return scores.index_fill(0, tensor([1]), -math.inf)

    def force(input_ids, scores):
        return scores.index_fill(1, tensor([6]), math.inf)

    def program():
        options = [
            {"logits_processor": [after_the_end], "eos_token_id": 5},
            {"logits_processor": [one_beam_dies], "num_beams": 2},
            {"logits_processor": [force]},
        ]
        return [model.generate(ids, max_new_tokens=3, **each).tolist() for each in options]

    assert run(program) == (program(), None, [])


ENGINE = """
import torch

def serve(model, ids):
    model(input_ids=torch.tensor([[max(ids) + 1]]))
"""


@pytest.mark.parametrize(
    ("folder", "cause"), [("site-packages", "unknown"), ("", "caller_supplied")]
)
def test_an_id_that_an_unknown_engine_fed_its_model_is_not_blamed_on_the_user(folder, cause):
    engine = {"__name__": "some_engine"}
    exec(compile(ENGINE, f"/{folder}/some_engine.py", "exec"), engine)
    model = llama()
    ended = run(lambda: engine["serve"](model, [V - 1]))
    assert ended.incident["cause"] == cause
    assert ("the caller supplied" in ended.report) == (cause == "caller_supplied")
