"""In float32, greedy tokens equal those of transformers."""

import functools
import json
import random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from tests.support.engine import generate, listen, new_engine, write_tiny_model
from tokensan.engine.errors import ConfigError
from tokensan.engine.model.checkpoint import locate
from tokensan.engine.model.ops import linear
from tokensan.engine.parts import Parts

SMALL, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
DRAFTED = {"draft_model": SMALL, "num_speculative_tokens": 2}
# Prompts that share their start, and too few blocks for all of them to finish together.
CRAMPED = {"block_size": 4, "max_model_len": 64, "num_blocks": 20, "max_num_batched_tokens": 16}
_tokens = random.Random(0).choices(range(3, 1000), k=40)
PROMPTS = [_tokens[:21], _tokens[:13] + _tokens[30:], _tokens[25:28] * 4, _tokens[:1]]


def greedy(prompts, count, **more):
    options = {"temperature": 0, "ignore_eos": True, "max_tokens": count, **more}
    return [{"prompt": prompt, **options} for prompt in prompts]


def reference_tokens(model, prompts, count, **options):
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    reference.generation_config.eos_token_id = None
    return [
        reference.generate(
            (ids := torch.tensor([prompt])),
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=count,
            **options,
        )[0, len(prompt) :].tolist()
        for prompt in prompts
    ]


def tokens_of(outputs):
    return [output.token_ids for output in outputs]


@pytest.fixture(scope="module", params=["llama", "qwen2", "qwen3"])
def tiny(request, tmp_path_factory):
    model = write_tiny_model(tmp_path_factory.mktemp(request.param), request.param)
    return model, reference_tokens(model, PROMPTS, 32)


def test_tiny_models_match_through_chunks_prefix_hits_and_preemption(tiny, drafter, loop):
    model, expected = tiny
    engine = new_engine(model, **CRAMPED, **drafter, **loop)
    generate(engine, *greedy([PROMPTS[0][:9]], 1))
    outputs = generate(engine, *greedy(PROMPTS, 32))
    assert tokens_of(outputs) == expected
    assert engine.scheduler.num_preemptions
    assert any(output.request.num_cached for output in outputs)
    assert any(output.request.num_drafted for output in outputs) == bool(drafter)


def test_the_triton_kernels_give_the_same_tokens(model, drafters):
    engine = new_engine(model, Parts.of("triton"), **drafters["eagle"])
    assert tokens_of(generate(engine, *greedy(PROMPTS, 6))) == reference_tokens(model, PROMPTS, 6)


def test_a_model_that_drafts_for_itself_is_always_right(model, loop):
    """Wrong drafts cost only speed, so no comparison of tokens would show a drafter's mistakes."""
    engine = new_engine(model, draft_model=model, **CRAMPED, **loop)
    for output in generate(engine, *greedy(PROMPTS, 32)):
        assert output.request.num_accepted == output.request.num_drafted > 0


@pytest.mark.parametrize("method", ["draft_model", "eagle"])
def test_a_weaker_drafter_is_right_some_of_the_time(model, drafters, method):
    outputs = generate(new_engine(model, **drafters[method]), *greedy(PROMPTS, 32))
    accepted = sum(output.request.num_accepted for output in outputs)
    assert 0 < accepted < sum(output.request.num_drafted for output in outputs)


@torch.no_grad()
def test_a_heads_drafts_equal_those_worked_out_with_no_cache(model, drafters):
    folder = drafters["eagle"]["draft_model"]
    target, head = AutoModelForCausalLM.from_pretrained(model), AutoModel.from_pretrained(folder)
    fuse = load_file(folder / "model.safetensors")["fc.weight"]

    def reference(ids):
        hidden, ids = target.model(torch.tensor([ids[:-1]]))[0][0], ids[1:]
        for _ in range(4):
            fused = torch.cat([target.model.embed_tokens(torch.tensor(ids)), hidden], 1) @ fuse.T
            last = head(inputs_embeds=fused[None])[0][0, -1:]
            hidden, ids = torch.cat([hidden, last]), [*ids, int(target.lm_head(last).argmax())]
        return ids[-4:]

    engine, seen = new_engine(model, max_num_batched_tokens=16, **drafters["eagle"]), []

    def note(batch):
        for row, end in zip(batch.rows, batch.host_ends, strict=True):
            if len(row.drafts) == 4:
                drafts = batch.input_ids[end - 4 : end].tolist()
                seen.append((row.sequence.token_ids[: row.end], drafts))

    listen(engine, model_inputs=note)
    generate(engine, *greedy(PROMPTS[1:3], 16))
    assert len(seen) > 8
    assert [drafts for _, drafts in seen] == [reference(ids) for ids, _ in seen]


def test_the_repetition_penalty_matches(model, drafter, loop):
    engine = new_engine(model, **drafter, **loop)
    outputs = generate(engine, *greedy(PROMPTS, 24, repetition_penalty=0.6))
    assert tokens_of(outputs) == _penalised_reference(model)


@functools.cache
def _penalised_reference(model):
    return reference_tokens(model, PROMPTS, 24, repetition_penalty=0.6)


@pytest.mark.parametrize("kind", ["llama3", "linear"])
def test_scaled_rope_matches(tmp_path, kind):
    config = write_tiny_model(tmp_path, "llama") / "config.json"
    scaling = {"rope_type": kind, "factor": 8.0}
    if kind == "llama3":
        scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        scaling |= {"original_max_position_embeddings": 64}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_scaling": scaling}))
    outputs = generate(new_engine(tmp_path), *greedy(PROMPTS, 16))
    assert tokens_of(outputs) == reference_tokens(tmp_path, PROMPTS, 16)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_close(model, drafters, dtype):
    exact, half = (
        generate(
            new_engine(model, dtype=each, **drafters["eagle"]), *greedy(PROMPTS, 4, logprobs=0)
        )
        for each in ("float32", dtype)
    )
    for left, right in zip(exact, half, strict=True):
        assert right.logprobs[0].chosen == pytest.approx(left.logprobs[0].chosen, abs=0.15)


def test_weights_kept_in_16_bits_lose_nothing():
    torch.manual_seed(0)
    weight = (torch.randn(48, 32) * torch.logspace(-4, 1, 32)).bfloat16()
    multiply = linear(weight, None, torch.float32, torch.device("cpu"))
    assert torch.equal(multiply(torch.eye(32)), weight.float().T)


@functools.cache
def _real(name):
    """The model's folder, two chat prompts that start alike, and transformers' tokens for them."""
    try:
        folder = locate(name)
    except ConfigError as error:
        pytest.skip(str(error))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = [
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
        for text in ("Say: one two three four five six", "What is an id?")
    ]
    prompts = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        for chat in chats
    ]
    return folder, chats, prompts, reference_tokens(folder, prompts, 14)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (SMALL, {}),
        pytest.param(
            SMALL,
            {"speculative_method": "ngram", "async_scheduling": False},
            marks=pytest.mark.wide,
        ),
        pytest.param(LARGER, DRAFTED, marks=pytest.mark.wide),
        pytest.param(LARGER, DRAFTED | {"async_scheduling": False}, marks=pytest.mark.wide),
    ],
    ids=["135M", "135M-ngram-plain", "360M-drafted", "360M-drafted-plain"],
)
def test_smollm2_matches(name, options):
    folder, chats, prompts, expected = _real(name)
    engine = new_engine(folder, **CRAMPED | {"max_model_len": 44, "num_blocks": 14}, **options)
    assert [engine.tokenizer.encode_chat(chat) for chat in chats] == prompts
    generate(engine, *greedy([prompts[0][:9]], 1))
    outputs = generate(engine, *greedy(prompts, 14))
    assert tokens_of(outputs) == expected
    assert engine.scheduler.num_preemptions
    assert any(output.request.num_cached for output in outputs)
    assert any(output.request.num_accepted for output in outputs) == bool(options)
