"""Runs in a rig: changes the weights of an offline `LLM`, as an RL trainer does."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.real_vllm.inside.offline import model_runner


def sleep(llm, level):
    llm.sleep(level=level)


def wake_up(llm, tags=None):
    llm.wake_up(tags)


def reload(llm, path):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": path})


def write(llm, path):
    """Loads a checkpoint into the model itself, through no call of vLLM's engine."""
    with torch.inference_mode():
        weights = load_file(Path(path) / "model.safetensors")
        model_runner(llm).get_model().load_weights(weights.items())


def generate_and_write(llm, prompt, path):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=2)
    llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    write(llm, path)
