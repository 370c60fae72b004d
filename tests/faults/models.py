"""Tiny checkpoints whose weights or sizes are wrong in the ways that real ones have been."""

import json

import torch
from safetensors.torch import load_file, save_file

from tokensan.engine.model.tiny import write_tiny_model

VOCAB_SIZE = 1000
# The model never chooses these, so only a request that names one meets it.
ADDED_TOKENS = range(VOCAB_SIZE - 8, VOCAB_SIZE)
OVERFLOWED_TOKEN = ADDED_TOKENS[-1]
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def target(folder):
    """One added token's embedding has overflowed, so all that attends to it is NaN."""

    def edit(weights):
        weights[HEAD][ADDED_TOKENS.start :] = 0
        weights[TABLE][OVERFLOWED_TOKEN] = (1e6 * weights[TABLE][OVERFLOWED_TOKEN]).half()

    return with_edit(write_tiny_model(folder / "target", vocab_size=VOCAB_SIZE), edit)


def is_about_the_overflow(record):
    """Whether the record is the true report of `target`'s embedding, made as the engine starts."""
    parameter = (record.get("weight") or {}).get("parameter")
    return parameter == TABLE.removeprefix("model.") and record["request_id"] is None


def drafter(folder, vocab_size=VOCAB_SIZE):
    """The target's first layer, which agrees with the target some of the time."""

    def edit(weights):
        weights[HEAD][ADDED_TOKENS.start :] = 0
        for name in (TABLE, HEAD):
            weights[name] = weights[name][:vocab_size].clone()

    model = write_tiny_model(folder / "drafter", vocab_size=VOCAB_SIZE, layers=1)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"vocab_size": vocab_size}))
    return with_edit(model, edit)


def padded(folder, stored_rows):
    """Its table and its output layer have rows of zeros past the vocabulary."""

    def edit(weights):
        for name in (TABLE, HEAD):
            weights[name] = torch.nn.functional.pad(
                weights[name], (0, 0, 0, stored_rows - VOCAB_SIZE)
            )

    return with_edit(write_tiny_model(folder / "padded", vocab_size=VOCAB_SIZE), edit)


def with_edit(model, edit):
    file = model / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    edit(weights)
    save_file(weights, file, metadata={"format": "pt"})
    return model
