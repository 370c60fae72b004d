"""One contestant of `benchmarks.decode`. Answers each line, a batch size, with tokens a second."""

import sys
import time

import torch

from benchmarks.baselines import CHECKS, checked_embedding
from tokensan.engine.config import EngineConfig
from tokensan.engine.core import Engine
from tokensan.engine.sampling.params import SamplingParams
from tokensan.engine.scheduling.request import Origin

PROMPT = list(range(100, 132))
TIMED_STEPS = 16
WARM_STEPS = 3  # the prefill among them


def measure(engine: Engine, batch: int) -> float:
    params = SamplingParams(temperature=0, max_tokens=WARM_STEPS + TIMED_STEPS + 2, ignore_eos=True)
    for number in range(batch):
        origin = Origin(f"{time.monotonic_ns()}-{number}")
        engine.scheduler.add(engine.new_request(PROMPT, params, origin))
    for _ in range(WARM_STEPS):
        engine.step()
    start = time.perf_counter()
    for _ in range(TIMED_STEPS):
        engine.step()
    seconds = time.perf_counter() - start
    while engine.is_busy:
        engine.step()
    return batch * TIMED_STEPS / seconds


def main(device: str, model: str, variant: str) -> None:
    if variant in CHECKS:
        torch.embedding = checked_embedding(CHECKS[variant])
    engine = Engine(EngineConfig(model, device=device, max_model_len=256))
    for line in sys.stdin:
        print(measure(engine, int(line)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
