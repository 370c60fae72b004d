"""Plants faults in a model under continuous batching. As a script, it is `transformers` with them.

The server starts the model's process by importing this script again, so the faults get there too.
"""

import contextlib
import functools
import json
import math
import os
import time
from pathlib import Path
from unittest import mock

import torch
from transformers import LlamaForCausalLM
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor

PLAN_FILE = "PLANTED_PLAN_FILE"
# `together` requests are held until all have come. `fault` strikes at `position`, `times` times.
plan = {}


def _read_plan():
    path = os.environ.get(PLAN_FILE)
    if path and os.path.exists(path):
        plan.clear()
        plan.update(json.loads(Path(path).read_text()))
        os.unlink(path)


def _prepare_together(self, prepare=ContinuousBatchProcessor.prepare_next_batch):
    if self.input_queue.qsize():
        _read_plan()
        deadline, together = time.monotonic() + 60, plan.pop("together", 0)
        while self.input_queue.qsize() < together and time.monotonic() < deadline:
            time.sleep(0.005)
    return prepare(self)


@torch.compiler.disable
def _forward_with_fault(forward, self, batch):
    struck = batch["position_ids"][0] == plan.get("position", -1)
    if "logits_indices" not in batch or not struck.any() or plan["times"] < 1:
        return forward(self, **batch)
    plan["times"] -= 1
    if plan["fault"] in ("keys", "values"):
        layer = getattr(self.model.layers[1].self_attn, f"{plan['fault'][0]}_proj")
        with layer.register_forward_hook(
            lambda _, args, output: output.masked_fill(struck[None, :, None], math.nan)
        ):
            return forward(self, **batch)
    output = forward(self, **batch)
    rows = struck[batch["logits_indices"].long()]
    output.logits[0, rows] = {"masked": -math.inf, "logits": math.nan}[plan["fault"]]
    return output


@contextlib.contextmanager
def faults(kind=LlamaForCausalLM):
    @functools.wraps(forward := kind.forward)
    def faulty(self, **batch):
        return _forward_with_fault(forward, self, batch)

    with (
        mock.patch.object(ContinuousBatchProcessor, "prepare_next_batch", _prepare_together),
        mock.patch.object(kind, "forward", faulty),
    ):
        yield
    plan.clear()


if __name__ == "__mp_main__":
    torch.set_num_threads(1)
    (_for_good := faults()).__enter__()
elif __name__ == "__main__":
    from transformers.cli.transformers import main

    main()
