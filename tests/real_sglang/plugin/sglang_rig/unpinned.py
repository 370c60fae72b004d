"""Gives LoRA ordinary memory where it asks for pinned memory, which a CPU does not have."""

import torch

from sglang_rig.faults import around


def install():
    from sglang.srt.model_executor.model_runner import ModelRunner

    def unpinned(make, *args, pin_memory=False, **kwargs):
        return make(*args, **kwargs)

    @around(ModelRunner, "init_lora_manager")
    def unpin(init, runner):
        for name in ("tensor", "zeros", "empty", "ones", "arange", "full"):
            around(torch, name)(unpinned)
        torch.Tensor.pin_memory = lambda self: self
        return init(runner)
