"""Runs in a rig: vLLM's dummy run, over what an earlier step may have left in its buffers."""

import torch

from tests.real_vllm.inside.offline import model_runner

TOKENS = 4


@torch.inference_mode()
def dummy_run_over_stale_ids(llm):
    runner = model_runner(llm)
    runner.input_ids.gpu[:TOKENS] = -1
    runner._dummy_run(TOKENS)


def spoil_logits_while_warming_up():
    """Before the engine starts. Real warm-ups attend to unwritten memory, which may hold NaN."""
    from cpu_rig.worker import RigWorker
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    compute, warm_up = LogitsProcessor.forward, RigWorker.compile_or_warm_up_model

    def warm_up_then_recover(self):
        times = warm_up(self)
        LogitsProcessor.forward = compute
        return times

    def compute_nan(*args, **kwargs):
        print("warming up with NaN logits", flush=True)
        return compute(*args, **kwargs).fill_(torch.nan)

    LogitsProcessor.forward = compute_nan
    RigWorker.compile_or_warm_up_model = warm_up_then_recover
