"""One contestant of `benchmarks.decode`. Answers each line `[batch, profile]` in JSON."""

import contextlib
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks.baselines import CHECKS, checked_embedding

PROMPT = list(range(100, 132))
TIMED_STEPS = 16
WARM_STEPS = 3  # the prefill among them
TOKENS = WARM_STEPS + TIMED_STEPS + 2


class BuiltIn:
    def __init__(self, model: str, device: str) -> None:
        from tokensan.engine.config import EngineConfig
        from tokensan.engine.core import Engine

        self.engine = Engine(EngineConfig(model, device=device, max_model_len=256))
        self.step = self.engine.step

    def add(self, name: str) -> None:
        from tokensan.engine.params import SamplingParams
        from tokensan.engine.request import Origin

        params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
        self.engine.scheduler.add(self.engine.new_request(PROMPT, params, Origin(name)))

    def is_busy(self) -> bool:
        return self.engine.is_busy


class Vllm:
    def __init__(self, model: str) -> None:
        import vllm

        from tests.real_vllm.rig import engine_options

        self.params = vllm.SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
        self.engine = vllm.LLM(**engine_options(model=model)).llm_engine
        self.step, self.is_busy = self.engine.step, self.engine.has_unfinished_requests

    def add(self, name: str) -> None:
        self.engine.add_request(name, {"prompt_token_ids": PROMPT}, self.params)


@contextlib.contextmanager
def timing_probes(engine: BuiltIn, spent: dict[str, float]) -> Iterator[None]:
    """Times every hook that has a listener, and the embedding probe less the lookup inside it."""
    from tokensan.probes import embedding

    def timed(name: str, function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            seconds = time.perf_counter() - start
            spent[name] += sign * seconds
            return result

        return call

    listeners = vars(engine.engine.hooks)
    with (
        mock.patch.dict(listeners, {name: timed(name, each) for name, each in listeners.items()}),
        mock.patch.object(torch, "embedding", timed("embedding", torch.embedding)),
        mock.patch.object(embedding, "_embedding", timed("embedding", embedding._embedding, -1)),
    ):
        yield


def measure(engine: Any, batch: int, profile: bool) -> float | dict[str, float]:
    """Tokens a second while decoding, or the microseconds of a step and of each probe in it."""
    for number in range(batch):
        engine.add(f"{time.monotonic_ns()}-{number}")
    for _ in range(WARM_STEPS):
        engine.step()
    spent: dict[str, float] = defaultdict(float)
    with timing_probes(engine, spent) if profile else contextlib.nullcontext():
        start = time.perf_counter()
        for _ in range(TIMED_STEPS):
            engine.step()
        seconds = time.perf_counter() - start
    while engine.is_busy():
        engine.step()
    if not profile:
        return batch * TIMED_STEPS / seconds
    return {name: each / TIMED_STEPS * 1e6 for name, each in {**spent, "step": seconds}.items()}


def main(kind: str, model: str, variant: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output
    if variant in CHECKS:
        torch.embedding = checked_embedding(CHECKS[variant])
    engine = Vllm(model) if kind == "vllm" else BuiltIn(model, kind)
    for line in sys.stdin:
        print(json.dumps(measure(engine, *json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
