"""What the guard costs a clean training step and `generate()`, beside other ways to find a NaN.

    python -m benchmarks.programs [--device cuda] [--model tiny --steps 5] [--rounds 40]

One process takes turns with each tool and with none, so that all meet the same machine. On a CPU
it counts the process's CPU time, which other processes disturb less than they do the clock. Page
faults and spinning threads are most of the noise there: docs/performance.md says how to avoid them.
"""

import argparse
import contextlib
import functools
import io
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, GPT2Config
from transformers.debug_utils import DebugUnderflowOverflow

from benchmarks.timing import hardware, interleave, paired, print_table, spread
from tokensan.probes import activate

Tool = Callable[[], AbstractContextManager[Any]]
Work = Callable[[], Callable[[], object]]  # sets up, and returns the step to time

# A model so small that Python takes most of its step: the worst case for a cost per module.
TINY = GPT2Config(vocab_size=512, n_embd=64, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0)


@contextlib.contextmanager
def underflow_overflow(model: nn.Module) -> Iterator[None]:
    DebugUnderflowOverflow(model)
    yield
    for module in model.modules():
        module._forward_hooks.clear()


def seconds(tool: Tool, work: Work, steps: int, device: torch.device) -> float:
    """Time `steps` steps. One goes before them, since the guard learns a model at its first."""
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    with tool():
        torch.manual_seed(0)
        step = work()
        step()
        started = clock()
        for _ in range(steps):
            step()
        return clock() - started


def interval(shares: list[float]) -> str:
    """Return a 95% confidence interval of the median, from the order of the rounds' shares."""
    ordered, middle = sorted(shares), (len(shares) - 1) / 2
    low = max(0, int(middle - 0.98 * len(shares) ** 0.5))
    return f"{ordered[low]:.3f} to {ordered[-1 - low]:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or `tiny`")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--steps", type=int, default=1, help="that are timed in each round")
    parser.add_argument("--only", choices=("train", "generate"))
    parser.add_argument("--alone", action="store_true", help="leave the other tools out")
    options = parser.parse_args()
    device = options.device
    if options.model == "tiny":
        model = AutoModelForCausalLM.from_config(TINY).to(device)
    else:
        model = AutoModelForCausalLM.from_pretrained(options.model).to(device)
    ids = torch.randint(model.config.vocab_size, (2, 32))

    def train() -> Callable[[], float]:
        # The cheapest optimizer, so that it hides none of our cost. The weights stay as they are.
        optimizer = torch.optim.SGD(model.train().parameters(), lr=0.0)

        def step() -> float:
            (batch,) = (each.to(device) for each in DataLoader(list(ids), len(ids)))
            optimizer.zero_grad()
            loss = model(input_ids=batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    def generate() -> Callable[[], list[int]]:
        search = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": True, "top_p": 0.9}
        return lambda: model.eval().generate(ids[:1].to(device), **search).tolist()

    warnings.simplefilter("ignore")
    rows = []
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        for work in (each for each in (train, generate) if options.only in (None, each.__name__)):
            tools: dict[str, Tool] = {"none": contextlib.nullcontext}
            tools["tokensan"] = functools.partial(activate, "drop", folder)
            if work is train and not options.alone:
                tools["detect_anomaly"] = torch.autograd.detect_anomaly
                tools["DebugUnderflowOverflow"] = functools.partial(underflow_overflow, model)
            variants = {
                name: functools.partial(seconds, tool, work, options.steps, device)
                for name, tool in tools.items()
            }
            times = interleave(variants, options.rounds)
            plain = times.pop("none")
            step_ms = f"{statistics.median(plain) / options.steps * 1000:.1f}"
            for name, taken in times.items():
                shares = paired(lambda ours, theirs: theirs / ours, taken, plain)
                rows.append([work.__name__, step_ms, name, spread(shares, 3), interval(shares)])
    print(hardware(device))
    print_table(
        f"Speed with a tool / without, for {options.model}, over {options.rounds} rounds",
        ["Work", "ms without", "Tool", "Median (quartiles)", "95% interval of the median"],
        rows,
    )


if __name__ == "__main__":
    main()
