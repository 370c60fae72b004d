"""Tiny random checkpoints, for trying the engine with no download."""

import itertools
import json
import string
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, MLP = 64, 4, 2, 16, 128
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tiny_model(
    folder: Path,
    architecture: str = "qwen3",
    *,
    vocab_size: int = 1000,
    layers: int = 2,
    seed: int = 0,
    head: bool = False,
) -> Path:
    """Write a model, or an EAGLE head for one. Models of one seed share their first layers."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": architecture,
        "vocab_size": vocab_size,
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    weights = _weights(architecture, vocab_size, layers, seed)
    if head:
        # Mostly the token's own embedding, so that the head is right some of the time.
        weights["fc.weight"] = torch.cat([torch.eye(HIDDEN), 0.1 * torch.eye(HIDDEN)], dim=1)
        del weights["lm_head.weight"], weights["model.embed_tokens.weight"]
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    _tokenizer(vocab_size).save(str(folder / "tokenizer.json"))
    settings = {"eos_token": SPECIAL_TOKENS[2], "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    return folder


def _weights(architecture: str, vocab_size: int, layers: int, seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)

    def random(*shape: int, scale: float = 0.1) -> torch.Tensor:
        return scale * torch.randn(shape, generator=generator)

    weights = {
        "model.embed_tokens.weight": random(vocab_size, HIDDEN, scale=1),
        "model.norm.weight": 1 + random(HIDDEN),
        "lm_head.weight": random(vocab_size, HIDDEN, scale=0.3),
    }
    for index in range(layers):
        layer = {
            "input_layernorm.weight": 1 + random(HIDDEN),
            "post_attention_layernorm.weight": 1 + random(HIDDEN),
            "self_attn.o_proj.weight": random(HIDDEN, HEADS * HEAD_SIZE),
            "mlp.gate_proj.weight": random(MLP, HIDDEN),
            "mlp.up_proj.weight": random(MLP, HIDDEN),
            "mlp.down_proj.weight": random(HIDDEN, MLP),
        }
        for part, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
            layer[f"self_attn.{part}_proj.weight"] = random(heads * HEAD_SIZE, HIDDEN, scale=0.15)
            if architecture == "qwen2":
                layer[f"self_attn.{part}_proj.bias"] = random(heads * HEAD_SIZE)
            if architecture == "qwen3" and part != "v":
                layer[f"self_attn.{part}_norm.weight"] = 1 + random(HEAD_SIZE)
        weights |= {f"model.layers.{index}.{name}": value for name, value in layer.items()}
    return weights


def _tokenizer(vocab_size: int) -> Tokenizer:
    """Make a tokenizer of every byte, and as many pairs of letters as there is room for."""
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pairs = itertools.product(string.ascii_letters, string.ascii_lowercase)
    merges = list(itertools.islice(pairs, vocab_size - len(tokens)))
    tokens += map("".join, merges)
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer
