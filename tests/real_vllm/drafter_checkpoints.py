"""Tiny random checkpoints for the drafters that need a model of their own kind: MTP and DFlash."""

import hashlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from tests.real_vllm import checkpoints
from tests.real_vllm.checkpoints import HEAD_SIZE, HIDDEN, SMALL_VOCAB

_REVISION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]


def mimo(modules=1):
    """A MiMo model, which is Qwen2 with its MTP modules in the same checkpoint."""

    def weights():
        random, found = np.random.default_rng(3), _target_weights()
        for index in range(modules):
            prefix = f"model.mtp_layers.{index}"
            found |= checkpoints.layer(random, prefix)
            found[f"{prefix}.input_proj.weight"] = checkpoints.linear(random, HIDDEN, 2 * HIDDEN)
            found |= _norms(
                f"{prefix}.{n}_layernorm" for n in ("token", "hidden", "input", "final")
            )
        for name in list(found):
            if name.endswith(("q_norm.weight", "k_norm.weight")):
                del found[name]
            elif name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
                found[name.replace("weight", "bias")] = np.zeros(HIDDEN, np.float32)
        return found

    config = checkpoints.config("Qwen2", SMALL_VOCAB, layers=2) | {
        "architectures": ["MiMoForCausalLM"],
        "num_nextn_predict_layers": modules,
    }
    return checkpoints.save(f"mimo-{modules}-{_REVISION}", config, weights)


def dflash():
    """A DFlash head for `checkpoints.target()`, whose embedding and output layer it borrows."""

    def weights():
        random = np.random.default_rng(4)
        return {
            "fc.weight": checkpoints.linear(random, HIDDEN, HIDDEN),
            **checkpoints.layer(random, "layers.0"),
            **_norms(["hidden_norm", "norm", "layers.0.input_layernorm"]),
            **_norms((f"layers.0.self_attn.{name}_norm" for name in "qk"), HEAD_SIZE),
        }

    config = checkpoints.config("Qwen3", SMALL_VOCAB, layers=1) | {
        "architectures": ["DFlashDraftModel"],
        "dflash_config": {"mask_token_id": 0, "target_layer_ids": [0]},
    }
    return checkpoints.save(f"dflash-{_REVISION}", config, weights)


def eagle_with_its_own_table(vocab):
    def weights():
        table = checkpoints.linear(np.random.default_rng(3), vocab, HIDDEN)
        head = load_file(f"{checkpoints.eagle(vocab)}/model.safetensors")
        return head | {"embed_tokens.weight": table}

    config = checkpoints.config("Llama", vocab, layers=1)
    return checkpoints.save(f"eagle-{vocab}-own-table-{_REVISION}", config, weights)


def _target_weights():
    return load_file(f"{checkpoints.target()}/model.safetensors")


def _norms(names, size=HIDDEN):
    return {f"{name}.weight": np.ones(size, np.float32) for name in names}
