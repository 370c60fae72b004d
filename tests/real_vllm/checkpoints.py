"""Tiny random checkpoints, written without transformers so that every version can read them."""

import hashlib
import itertools
import json
import shutil
import string
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.rigs import RIGS

# All three are multiples of 64, so that id V is past the embedding's last row, and none is a
# multiple of 8192, so that the recovery kernel's last tile has padding lanes.
SMALL_VOCAB = 1024
ADVISORY_VOCAB = 151936
ASYNC_PATH_VOCAB = 248320

HIDDEN, HEADS, HEAD_SIZE, INTERMEDIATE = 64, 2, 32, 128
SPECIAL_TOKENS = ["<pad>", "<s>", "</s>"]
EOS = 2
FOLDER = RIGS / "checkpoints" / hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]


def tokenizer():
    """Byte-level BPE with SMALL_VOCAB tokens: bytes, then runs of lowercase letters."""
    letters = string.ascii_lowercase
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = itertools.product(letters, letters)
    triples = itertools.product(["ye", "th", "an", "in"], letters)
    merges = [*pairs, *triples][: SMALL_VOCAB - len(tokens)]
    tokens += ["".join(merge) for merge in merges]
    built = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    built.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    built.decoder = decoders.ByteLevel()
    built.add_special_tokens(SPECIAL_TOKENS)
    return built


def target(vocab=SMALL_VOCAB):
    return save(f"target-{vocab}", config("Qwen3", vocab, layers=2), lambda: _qwen3(vocab))


def deep(layers=6):
    return save("deep", config("Qwen3", SMALL_VOCAB, layers), lambda: _qwen3(SMALL_VOCAB, layers))


def draft(vocab=SMALL_VOCAB):
    """The target with a little noise, so that some drafts are accepted and some are not."""

    def weights():
        random = np.random.default_rng(1)
        return {
            name: weight * (1 + _normal(random, 0.1, *weight.shape)) if "proj" in name else weight
            for name, weight in _qwen3(vocab).items()
        }

    return save(f"draft-{vocab}", config("Qwen3", vocab, layers=2), weights)


def eagle(vocab=SMALL_VOCAB):
    """An EAGLE head, which borrows the target's embedding and output layer."""

    def weights():
        random = np.random.default_rng(2)
        return {"fc.weight": linear(random, HIDDEN, 2 * HIDDEN), **layer(random, "layers.0")}

    return save(f"eagle-{vocab}", config("Llama", vocab, layers=1), weights)


def config(family, vocab, layers):
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "vocab_size": vocab,
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
        "bos_token_id": 1,
        "eos_token_id": EOS,
    }


def save(name, model_config, make_weights, files=None):
    """The checkpoint's path. It is written on first use, and appears whole or not at all.

    `files` maps the names of further files, or of those to be replaced, to their bytes.
    """
    folder = FOLDER / name
    if not folder.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(dir=FOLDER))
        (staging / "config.json").write_text(json.dumps(model_config))
        save_file(make_weights(), staging / "model.safetensors", metadata={"format": "pt"})
        tokenizer().save(str(staging / "tokenizer.json"))
        tokenizer_config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": SPECIAL_TOKENS[EOS],
            "chat_template": "{% for turn in messages %}{{ turn.content }}\n{% endfor %}",
        }
        (staging / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
        for file, contents in (files or {}).items():
            (staging / file).write_bytes(contents)
        try:
            staging.rename(folder)
        except OSError:  # Another process wrote it meanwhile.
            shutil.rmtree(staging)
    return str(folder)


def _qwen3(vocab, layers=2):
    random = np.random.default_rng(0)
    # Special tokens and ids past the tokenizer get logit 0, far below the best of the others.
    head = np.zeros((vocab, HIDDEN), np.float32)
    head[EOS + 1 : SMALL_VOCAB] = _normal(random, 0.5, SMALL_VOCAB - EOS - 1, HIDDEN)
    weights = {"lm_head.weight": head, "model.norm.weight": np.ones(HIDDEN, np.float32)}
    for index in range(layers):
        prefix = f"model.layers.{index}"
        weights |= layer(random, prefix)
        weights[f"{prefix}.input_layernorm.weight"] = np.ones(HIDDEN, np.float32)
        weights[f"{prefix}.self_attn.q_norm.weight"] = np.ones(HEAD_SIZE, np.float32)
        weights[f"{prefix}.self_attn.k_norm.weight"] = np.ones(HEAD_SIZE, np.float32)
    # Small beside what the layers add, so that the next token depends on the whole context.
    weights["model.embed_tokens.weight"] = _normal(random, 0.3, vocab, HIDDEN)
    return weights


def layer(random, prefix):
    weights = {f"self_attn.{name}_proj": linear(random, HIDDEN, HIDDEN) for name in "qkvo"}
    weights["mlp.gate_proj"] = linear(random, INTERMEDIATE, HIDDEN)
    weights["mlp.up_proj"] = linear(random, INTERMEDIATE, HIDDEN)
    weights["mlp.down_proj"] = linear(random, HIDDEN, INTERMEDIATE)
    weights["post_attention_layernorm"] = np.ones(HIDDEN, np.float32)
    return {f"{prefix}.{name}.weight": weight for name, weight in weights.items()}


def linear(random, outputs, inputs):
    return _normal(random, inputs**-0.5, outputs, inputs)


def _normal(random, scale, *shape):
    return scale * random.standard_normal(shape, dtype=np.float32)


def deep_with(name, change):
    """The deep model, after `change(weights)`."""
    sound = Path(deep())

    def weights():
        change(loaded := load_file(sound / "model.safetensors"))
        return loaded

    return save(f"deep-{name}", json.loads((sound / "config.json").read_text()), weights)


def deep_with_nan(weight, index=3):
    return deep_with(f"nan-{weight}-{index}", lambda each: each[weight].__setitem__(index, "nan"))
