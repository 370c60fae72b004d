"""Tiny random models of many architectures: unchanged when clean, and explained when not."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig

from tests.support.programs import run

V, IMAGE = 48, 47
TEXT = {"vocab_size": V, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PLAIN = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
MODERN = {**TEXT, **PLAIN, "num_key_value_heads": 2, "head_dim": 8}
BART = {**TEXT, "d_model": 16, "decoder_start_token_id": 1, "forced_eos_token_id": None} | {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
T5 = {**TEXT, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "decoder_start_token_id": 0}
VISION = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 8, **PLAIN}
AUDIO = {**BART, "num_mel_bins": 4, "max_source_positions": 4}
DECODERS = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi3"], MODERN),
    **dict.fromkeys(["olmo2", "starcoder2", "granite"], MODERN),
    **dict.fromkeys(["gpt_neox", "falcon"], TEXT | PLAIN),
    "mixtral": MODERN | {"num_local_experts": 2},
    "gpt2": TEXT | {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "bloom": TEXT | {"hidden_size": 16, "n_layer": 1, "n_head": 2},
    "opt": TEXT | PLAIN | {"ffn_dim": 16, "word_embed_proj_dim": 16},
    "mamba": TEXT | {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 2},
}
ENCODERS = {
    **dict.fromkeys(["bert", "roberta", "albert", "electra", "deberta-v2"], TEXT | PLAIN),
    "distilbert": TEXT | {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2},
}
ARCHITECTURES = {
    **{name: ("CausalLM", sizes) for name, sizes in DECODERS.items()},
    **{name: ("MaskedLM", sizes) for name, sizes in ENCODERS.items()},
    **dict.fromkeys(["bart", "pegasus", "m2m_100"], ("Seq2SeqLM", BART)),
    **dict.fromkeys(["t5", "mt5"], ("Seq2SeqLM", T5)),
    "llava": (
        "ImageTextToText",
        {"text_config": {"model_type": "llama", **MODERN}, "vision_config": VISION}
        | {"image_token_index": IMAGE, "image_seq_length": 1, "vision_feature_layer": -1},
    ),
    "whisper": ("SpeechSeq2Seq", AUDIO | {"begin_suppress_tokens": None}),
}


def build(name):
    torch.manual_seed(0)
    task, sizes = ARCHITECTURES[name]
    config = AutoConfig.for_model(name, **copy.deepcopy(sizes))
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    ids = torch.randint(3, IMAGE, (2, 5))
    inputs = {"input_ids": ids}
    if name == "llava":
        ids[:, 0] = IMAGE
        inputs["pixel_values"] = torch.rand(2, 3, 8, 8)
    if name == "whisper":
        inputs = {"input_features": torch.rand(2, 4, 8)}
    return model, inputs, ids.clone()


def train_and_generate(name):
    model, inputs, labels = build(name)
    loss = model.train()(**inputs, labels=labels).loss
    loss.backward()
    results = [
        loss.item(),
        [each.grad.sum().item() for each in model.parameters() if each.grad is not None],
    ]
    for do_sample in (False, True) if model.can_generate() else ():
        results.append(
            model.eval().generate(**inputs, max_new_tokens=3, do_sample=do_sample).tolist()
        )
    return results


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_clean_program_is_unchanged(name):
    assert run(lambda: train_and_generate(name)) == (train_and_generate(name), None, [])


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "t5", "llava", "bart"])
def test_a_nan_weight_is_named_by_a_pass_that_leaves_the_model_alone(name):
    model, inputs, _ = build(name)
    weight = [path for path, each in model.named_parameters() if each.dim() == 1][-1]
    model.eval().get_parameter(weight).data[0] = torch.nan

    def generate():
        return model.generate(**inputs, max_new_tokens=2).tolist()

    ended = run(generate)
    assert [each["nan_origin"]["parameter"] for each in ended.incidents] == [weight] * 2
    assert ended.result == generate()


@pytest.mark.parametrize("argument", ["input_ids", "labels"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_bad_id_or_label_is_found_in_its_argument(name, argument):
    model, inputs, labels = build(name)
    if name == "whisper" and argument == "input_ids":
        argument = "decoder_input_ids"
    inputs = {argument: labels.clone(), **inputs, "labels": labels}
    inputs[argument][1, 4] = V + 5  # the last label is the one that no decoder also embeds
    with pytest.raises((IndexError, RuntimeError)):
        model(**inputs)
    incident = run(lambda: model(**inputs)).incident
    found = [incident[field] for field in ("value", "index", "argument", "row", "column")]
    assert found == [V + 5, "label" if argument == "labels" else "token", argument, 1, 4]
