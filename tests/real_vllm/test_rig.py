"""The rigs run what they claim to, and tokensan leaves them alone until it is asked."""

import json

import pytest

from tests.real_vllm import checkpoints
from tests.real_vllm.rig import RUNNERS
from tests.real_vllm.traffic import bystander
from tests.support import rigs

RUNNER_MODULES = {1: "vllm.v1.worker.gpu_model_runner", 2: "vllm.v1.worker.gpu.model_runner"}


@pytest.fixture(scope="module")
def transformers_tokens():
    import torch
    from transformers import AutoModelForCausalLM

    request = bystander(max_tokens=24)
    prompt = checkpoints.tokenizer().encode(request["prompt"]).ids
    model = AutoModelForCausalLM.from_pretrained(checkpoints.target())
    output = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)
    return output[0, len(prompt) :].tolist()


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_stock_gpu_runner_gives_the_tokens_of_transformers(start, runner, transformers_tokens):
    engine = start(runner)
    (sample,) = engine.run(bystander(max_tokens=24))
    assert sample.token_ids == transformers_tokens
    assert engine.call("runner_module") == RUNNER_MODULES[runner.generation]


@pytest.mark.parametrize("runner", RUNNERS)
def test_nothing_is_patched_without_a_policy(start, runner):
    assert start(runner).call("tokensan_traces") == []
    assert start(runner, "drop").call("tokensan_traces") != []


@pytest.mark.parametrize("version", rigs.VLLM_RIGS)
def test_installing_tokensan_changes_no_package(version):
    rig = rigs.RIGS / version
    before = json.loads((rig / "packages.json").read_text())
    after = rigs.installed_packages(rig)
    assert before["vllm"] == version
    assert "tokensan" in after.keys() - before.keys()
    assert {name: after.get(name) for name in before} == before
