"""Tiny random checkpoints of other kinds: LoRA, GPT-2, BERT, vision, experts, MLA and more."""

import hashlib
import json
from pathlib import Path

import numpy as np
from safetensors import numpy as safetensors

from tests.real_vllm import checkpoints
from tests.real_vllm.checkpoints import EOS, HEAD_SIZE, HEADS, HIDDEN, INTERMEDIATE, SMALL_VOCAB

POSITIONS = 32  # Rows of a learned position table.
WINDOW = 16
LAYERS, EXPERTS = 3, 4  # of `llama`, `experts` and `latent`
IMAGE_MARKER = SMALL_VOCAB  # In the vision model's tokenizer, but not in its embedding.
_IMAGE_SIZE, _PATCH_SIZE, _LORA_RANK = 16, 8, 8
_REVISION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]


class _Weights(dict):
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def table(self, name, *shape, scale=0.3):
        self[name] = scale * self.random.standard_normal(shape, dtype=np.float32)

    def linear(self, name, outputs=HIDDEN, inputs=HIDDEN, transposed=False):
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        self.table(f"{name}.weight", *shape, scale=inputs**-0.5)
        self[f"{name}.bias"] = np.zeros(outputs, np.float32)

    def norms(self, *names):
        for name in names:
            self[f"{name}.weight"] = np.ones(HIDDEN, np.float32)
            self[f"{name}.bias"] = np.zeros(HIDDEN, np.float32)


def lora(number, first_value=None):
    """Adapter `number` of the target, as (name, id, path). It adapts the embedding too."""
    weights, model = _Weights(number), "base_model.model.model"
    weights.table(f"{model}.embed_tokens.lora_embedding_A", _LORA_RANK, SMALL_VOCAB)
    weights.table(f"{model}.embed_tokens.lora_embedding_B", HIDDEN, _LORA_RANK)
    weights.table(f"{model}.layers.0.self_attn.o_proj.lora_A.weight", _LORA_RANK, HIDDEN)
    weights.table(f"{model}.layers.0.self_attn.o_proj.lora_B.weight", HIDDEN, _LORA_RANK)
    if first_value is not None:
        weights[f"{model}.layers.0.self_attn.o_proj.lora_B.weight"][0] = first_value
    config = {"r": _LORA_RANK, "lora_alpha": 8, "target_modules": ["embed_tokens", "o_proj"]}
    files = {"adapter_config.json": config, "adapter_model.safetensors": safetensors.save(weights)}
    return f"adapter-{number}", number, _save(f"lora-{number}-{first_value}", {}, {}, files)


def gpt2():
    weights = _Weights(0)
    weights.table("wte.weight", SMALL_VOCAB, HIDDEN)
    weights["wte.weight"][: EOS + 1] = 0  # The output layer is tied to it: never end early.
    weights.table("wpe.weight", POSITIONS, HIDDEN, scale=1)
    weights.norms("h.0.ln_1", "h.0.ln_2", "ln_f")
    weights.linear("h.0.attn.c_attn", 3 * HIDDEN, transposed=True)
    weights.linear("h.0.attn.c_proj", transposed=True)
    weights.linear("h.0.mlp.c_fc", INTERMEDIATE, transposed=True)
    weights.linear("h.0.mlp.c_proj", HIDDEN, INTERMEDIATE, transposed=True)
    config = {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "vocab_size": SMALL_VOCAB,
        "n_positions": POSITIONS,
        "n_embd": HIDDEN,
        "n_inner": INTERMEDIATE,
        "n_head": HEADS,
        "n_layer": 1,
        "bos_token_id": 1,
        "eos_token_id": EOS,
    }
    return _save("gpt2", config, weights)


def bert():
    weights, layer = _Weights(0), "encoder.layer.0"
    for table, rows in (("word", SMALL_VOCAB), ("position", POSITIONS), ("token_type", 2)):
        weights.table(f"embeddings.{table}_embeddings.weight", rows, HIDDEN)
    for name in ("self.query", "self.key", "self.value", "output.dense"):
        weights.linear(f"{layer}.attention.{name}")
    weights.linear(f"{layer}.intermediate.dense", INTERMEDIATE)
    weights.linear(f"{layer}.output.dense", HIDDEN, INTERMEDIATE)
    weights.norms(
        "embeddings.LayerNorm", f"{layer}.attention.output.LayerNorm", f"{layer}.output.LayerNorm"
    )
    config = _one_layer_encoder("bert") | {
        "architectures": ["BertModel"],
        "vocab_size": SMALL_VOCAB,
        "max_position_embeddings": POSITIONS,
    }
    return _save("bert", config, weights)


def llava():
    """The target behind a CLIP tower. LLaVA-NeXT's processor needs no torchvision."""
    weights, tower = _Weights(0), "vision_tower.vision_model"
    layer = f"{tower}.encoder.layers.0"
    for name, weight in _target_weights().items():
        weights[f"language_model.{name}"] = weight
    weights.table(f"{tower}.embeddings.class_embedding", HIDDEN)
    weights.table(f"{tower}.embeddings.patch_embedding.weight", HIDDEN, 3, *[_PATCH_SIZE] * 2)
    weights.table(f"{tower}.embeddings.position_embedding.weight", 5, HIDDEN)
    weights.norms(f"{tower}.pre_layrnorm", f"{layer}.layer_norm1", f"{layer}.layer_norm2")
    for name in ("q", "k", "v", "out"):
        weights.linear(f"{layer}.self_attn.{name}_proj")
    weights.linear(f"{layer}.mlp.fc1", INTERMEDIATE)
    weights.linear(f"{layer}.mlp.fc2", HIDDEN, INTERMEDIATE)
    weights.linear("multi_modal_projector.linear_1")
    weights.linear("multi_modal_projector.linear_2")
    weights.table("image_newline", HIDDEN)

    grid = {"image_grid_pinpoints": [[_IMAGE_SIZE, _IMAGE_SIZE]]}
    sizes = {"image_size": _IMAGE_SIZE, "patch_size": _PATCH_SIZE}
    config = grid | {
        "architectures": ["LlavaNextForConditionalGeneration"],
        "model_type": "llava_next",
        "image_token_index": IMAGE_MARKER,
        "vision_feature_layer": -1,
        "tie_word_embeddings": False,
        "text_config": checkpoints.config("Qwen3", SMALL_VOCAB, layers=2),
        "vision_config": _one_layer_encoder("clip_vision_model") | sizes,
    }
    tokenizer = checkpoints.tokenizer()
    tokenizer.add_special_tokens(["<image>"])
    files = {
        "tokenizer.json": tokenizer.to_str().encode(),
        "preprocessor_config.json": {
            "image_processor_type": "LlavaNextImageProcessor",
            "size": {"shortest_edge": _IMAGE_SIZE},
            "crop_size": {"height": _IMAGE_SIZE, "width": _IMAGE_SIZE},
            **grid,
        },
        "processor_config.json": {
            "processor_class": "LlavaNextProcessor",
            "patch_size": _PATCH_SIZE,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
    }
    return _save("llava", config, weights, files)


def windowed():
    """The target with a sliding window in its second layer, which makes two KV cache groups."""
    config = checkpoints.config("Qwen3", SMALL_VOCAB, layers=2) | {
        "layer_types": ["full_attention", "sliding_attention"],
        "use_sliding_window": True,
        "sliding_window": WINDOW,
    }
    return _save("windowed", config, _target_weights())


def hybrid():
    """Qwen3.5, with a recurrent layer, two attention layers and an MTP module."""
    weights, size = _Weights(0), 16
    target = _target_weights()
    weights |= {name: target[name] for name in ("lm_head.weight", "model.embed_tokens.weight")}
    norms = ["model.norm", "mtp.norm", "mtp.pre_fc_norm_hidden", "mtp.pre_fc_norm_embedding"]
    weights.table("mtp.fc.weight", HIDDEN, 2 * HIDDEN, scale=0.1)
    for prefix in (*(f"model.layers.{index}" for index in range(3)), "mtp.layers.0"):
        layer = checkpoints.layer(weights.random, prefix)
        weights |= {name: weight for name, weight in layer.items() if ".mlp." in name}
        norms += [f"{prefix}.input_layernorm", f"{prefix}.post_attention_layernorm"]
        if prefix != "model.layers.1":
            weights |= {name: weight for name, weight in layer.items() if "self_attn" in name}
            weights.table(f"{prefix}.self_attn.q_proj.weight", 2 * HIDDEN, HIDDEN, scale=0.1)
            for name in "qk":
                weights[f"{prefix}.self_attn.{name}_norm.weight"] = np.zeros(HEAD_SIZE, np.float32)
            continue
        for name, rows in (("qkv", 3 * size), ("z", size), ("b", 1), ("a", 1)):
            weights.table(f"{prefix}.linear_attn.in_proj_{name}.weight", rows, HIDDEN, scale=0.1)
        weights.table(f"{prefix}.linear_attn.conv1d.weight", 3 * size, 1, 4)
        weights.table(f"{prefix}.linear_attn.out_proj.weight", HIDDEN, size)
        weights[f"{prefix}.linear_attn.norm.weight"] = np.ones(size, np.float32)
        for name in ("A_log", "dt_bias"):  # A slow decay, so that the state matters.
            weights[f"{prefix}.linear_attn.{name}"] = np.full(1, -2, np.float32)
    weights |= {f"{name}.weight": np.zeros(HIDDEN, np.float32) for name in norms}  # offsets from 1
    config = checkpoints.config("Qwen3_5", SMALL_VOCAB, layers=3) | {
        "model_type": "qwen3_5_text",
        "layer_types": ["full_attention", "linear_attention", "full_attention"],
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": size,
        "linear_value_head_dim": size,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "mtp_num_hidden_layers": 1,
    }
    return _save("hybrid", config, weights)


def llama():
    weights = {name: each for name, each in _deep_weights().items() if "_norm" not in name}
    return _save("llama", checkpoints.config("Llama", SMALL_VOCAB, LAYERS), weights)


def experts():
    """Qwen3-MoE, with two of four experts for each token."""
    weights = _Weights(0)
    weights |= {name: each for name, each in _deep_weights().items() if ".mlp." not in name}
    for layer in range(LAYERS):
        weights.table(f"model.layers.{layer}.mlp.gate.weight", EXPERTS, HIDDEN)
        for expert in range(EXPERTS):
            prefix = f"model.layers.{layer}.mlp.experts.{expert}"
            for name in ("gate", "up", "down"):
                weights.table(f"{prefix}.{name}_proj.weight", HIDDEN, HIDDEN, scale=0.1)
    config = checkpoints.config("Qwen3Moe", SMALL_VOCAB, LAYERS) | {
        "model_type": "qwen3_moe",
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": HIDDEN,
        "norm_topk_prob": True,
    }
    return _save("experts", config, weights)


def latent():
    """DeepSeek-V2's attention, with dense MLPs."""
    weights, rank, rotated = _Weights(0), 32, 16
    weights |= {name: each for name, each in _deep_weights().items() if "self_attn" not in name}
    for prefix in (f"model.layers.{layer}.self_attn" for layer in range(LAYERS)):
        weights[f"{prefix}.kv_a_layernorm.weight"] = np.ones(rank, np.float32)
        for name, *shape in (
            ("q_proj", HEADS * (HEAD_SIZE + rotated), HIDDEN),
            ("kv_a_proj_with_mqa", rank + rotated, HIDDEN),
            ("kv_b_proj", HEADS * 2 * HEAD_SIZE, rank),
            ("o_proj", HIDDEN, HEADS * HEAD_SIZE),
        ):
            weights.table(f"{prefix}.{name}.weight", *shape, scale=0.15)
    config = checkpoints.config("DeepseekV2", SMALL_VOCAB, LAYERS) | {
        "model_type": "deepseek_v2",
        "first_k_dense_replace": LAYERS,
        "kv_lora_rank": rank,
        "q_lora_rank": None,
        "qk_nope_head_dim": HEAD_SIZE,
        "qk_rope_head_dim": rotated,
        "v_head_dim": HEAD_SIZE,
    }
    del config["head_dim"]
    return _save("latent", config, weights)


def _deep_weights():
    weights = safetensors.load_file(f"{checkpoints.deep()}/model.safetensors")
    late = tuple(f"model.layers.{layer}." for layer in range(LAYERS, 10))
    return {name: each for name, each in weights.items() if not name.startswith(late)}


def _target_weights():
    return safetensors.load_file(f"{checkpoints.target()}/model.safetensors")


def _one_layer_encoder(model_type):
    return {
        "model_type": model_type,
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_attention_heads": HEADS,
        "num_hidden_layers": 1,
    }


def _save(name, config, weights, files=None):
    encoded = {
        file: contents if isinstance(contents, bytes) else json.dumps(contents).encode()
        for file, contents in (files or {}).items()
    }
    return checkpoints.save(f"{name}-{_REVISION}", config, lambda: weights, encoded)
