"""What the search for a NaN's origin costs on the built-in engine, alone and in a storm.

    python -m benchmarks.nan [--context 8000]

The NaN is planted in the logits, so every layer is scanned and watched. Healing is off, which
leaves the search as the only cost.
"""

import argparse
import contextlib
import io
import tempfile
import time
from types import SimpleNamespace

import torch

from benchmarks.timing import hardware, print_table
from tokensan.engine import hooks
from tokensan.engine.config import EngineConfig
from tokensan.engine.core import Engine
from tokensan.engine.sampling.params import SamplingParams
from tokensan.engine.scheduling.request import Origin, Request
from tokensan.probes import activate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORM_STEPS = 100
broken: set[str] = set()  # the requests whose logits are to be NaN


def planter(engine: Engine) -> object:
    rows: list[int] = []

    def step_begin(number: int, request_ids: list[str]) -> None:
        rows[:] = [row for row, each in enumerate(request_ids) if each in broken]

    def logits(logits: torch.Tensor, last: bool) -> None:
        logits[rows] = torch.nan

    return SimpleNamespace(step_begin=step_begin, logits=logits)


def add(engine: Engine, length: int, max_tokens: int) -> Request:
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    prompt = torch.randint(100, engine.vocab_size, (length,)).tolist()
    request = engine.new_request(prompt, params, Origin("benchmark"))
    engine.scheduler.add(request)
    return request


def seconds_of_a_step(engine: Engine) -> float:
    started = time.perf_counter()
    engine.step()
    return time.perf_counter() - started


def one_diagnosis(engine: Engine, context: int) -> list[str]:
    request, prefill, search = add(engine, context, 20), 0.0, 0.0
    while not request.num_generated:
        prefill += seconds_of_a_step(engine)
    broken.add(request.id)
    while engine.is_busy:
        search += seconds_of_a_step(engine)
    return [f"{context:,}", f"{prefill:.2f}", f"{search:.2f}", f"{search / prefill:.2f}"]


def storm(engine: Engine) -> float:
    """Return a bystander's speed beside a NaN request in each step, over that beside a clean one.

    The two kinds of step alternate in runs of ten, since the machine's speed drifts. A search
    that a run's last step begins is counted against the storm.
    """
    add(engine, 8, 2 * STORM_STEPS)
    seconds, counts = [0.0, 0.0], [0, 0]
    for number in range(2 * STORM_STEPS):
        has_nan = number // 10 % 2
        is_searching = any(each.is_hidden for each in engine.scheduler.requests.values())
        request = add(engine, 4, 1)
        broken.update([request.id] * has_nan)
        seconds[has_nan or is_searching] += seconds_of_a_step(engine)
        counts[has_nan or is_searching] += 1
    return (seconds[0] / counts[0]) / (seconds[1] / counts[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=8000)
    contexts = (100, parser.parse_args().context)
    hooks.register(planter)  # before the guard's listener, so that it runs first
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stderr(io.StringIO()),
        activate("drop", folder, recover=False),
    ):
        engine = Engine(EngineConfig(MODEL, async_scheduling=False))
        costs = [one_diagnosis(engine, context) for context in contexts]
        shares = [f"{storm(engine):.2f}" for _ in range(2)]
    print(hardware(engine.device))
    print_table(
        "One diagnosis", ["Context", "Its prefill, s", "Diagnosis, s", "In prefills"], costs
    )
    print_table(
        "A bystander's share of its speed", ["In a storm's start", "As it goes on"], [shares]
    )


if __name__ == "__main__":
    main()
