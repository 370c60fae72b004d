"""A tiny random checkpoint with a sliding window, which SGLang's Qwen3 does not have."""

import hashlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from tests.real_vllm import checkpoints
from tests.real_vllm.checkpoints import HIDDEN, SMALL_VOCAB

WINDOW = 8
_REVISION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]


def windowed():
    """OLMo with the window in the last of three layers, so that a NaN can leave it unseen."""
    config = checkpoints.config("Olmo2", SMALL_VOCAB, layers=3) | {
        "layer_types": ["full_attention", "full_attention", "sliding_attention"],
        "sliding_window": WINDOW,
    }

    def weights():
        random, ones = np.random.default_rng(0), np.ones(HIDDEN, np.float32)
        target = load_file(Path(checkpoints.target(), "model.safetensors"))
        found = {name: weight for name, weight in target.items() if ".layers." not in name}
        for prefix in (f"model.layers.{index}" for index in range(3)):
            found |= checkpoints.layer(random, prefix)
            for norm in ("self_attn.q_norm", "self_attn.k_norm", "post_feedforward_layernorm"):
                found[f"{prefix}.{norm}.weight"] = ones
        return found

    return checkpoints.save(f"sglang-windowed-{_REVISION}", config, weights)
