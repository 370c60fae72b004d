"""The host's time in the vLLM adapter for each decode step, on the device path.

python -m benchmarks.host_time [VERSION ...]

A real engine runs on a CPU rig, with the guard's Triton launches stubbed. Each probe is timed less
the function that it wraps: in place, and again when the recorded calls are repeated on their own.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.timing import hardware, print_table, spread
from tests.real_vllm.rig import DEVICE_PATH, Rig, engine_options

BATCHES = (1, 256)
SETTLING_STEPS = 12  # the prefill, and the first decode steps, which are watched
TIMED_STEPS = 12
REPEATS = 500
MAX_MODEL_LEN = 64

Function = Callable[..., Any]
Times = dict[str, float]  # microseconds of one step, by probed function
SCHEDULER = "vLLM's scheduler"


@dataclass
class ProbedCall:
    repeat: Callable[[], object]
    inner: list["ProbedCall"] = field(default_factory=list)
    result: Any = None


class Stopwatch:
    """Takes the place of `patching._wrap`, and times and records what it makes."""

    def __init__(self, wrap: Function) -> None:
        self._wrap = wrap
        self._spent: Counter[str] = Counter()
        self._stack: list[ProbedCall] = []
        self._repeating = False

    def __call__(self, probe: Any, patch: Any, original: Function) -> Function:
        def inner(*args: Any, **kwargs: Any) -> Any:
            start, call = time.perf_counter_ns(), self._stack[-1]
            if self._repeating:
                self._repeat(call.inner)
            else:
                call.result = original(*args, **kwargs)
            elapsed = time.perf_counter_ns() - start
            self._spent[probe.path] -= elapsed
            self._spent[SCHEDULER] += elapsed * probe.path.startswith("Scheduler.")
            return call.result

        inner.__wrapped__ = original  # type: ignore[attr-defined]
        outer = self.timed(probe.path, self._wrap(probe, patch, inner))
        outer.__wrapped__ = original  # type: ignore[attr-defined]
        return outer

    def timed(self, path: str, probed: Function) -> Function:
        def outer(*args: Any, **kwargs: Any) -> Any:
            def run() -> Any:
                self._stack.append(call)
                start = time.perf_counter_ns()
                result = probed(*args, **kwargs)
                self._spent[path] += time.perf_counter_ns() - start
                self._stack.pop()
                return result

            call = ProbedCall(run)
            if self._stack:
                self._stack[-1].inner.append(call)
            return run()

        return outer

    def record(self, step: Callable[[], object]) -> tuple[ProbedCall, Times]:
        root = ProbedCall(step)
        self._stack.append(root)
        times = self._time(step)
        return self._stack.pop(), times

    def repeat(self, root: ProbedCall) -> Times:
        self._repeating = True
        times = self._time(lambda: self._repeat(root.inner))
        self._repeating = False
        return times

    def _repeat(self, calls: list[ProbedCall]) -> None:
        for call in calls:
            call.repeat()

    def _time(self, work: Callable[[], object]) -> Times:
        self._spent.clear()
        work()
        return {path: spent / 1000 for path, spent in self._spent.items()}


class NoLaunch:
    def __getitem__(self, grid: object) -> Function:
        return lambda *args: None


class Inline:
    """Takes the place of the thread on which vLLM 0.17.1 waits for a step's output."""

    def submit(self, function: Function, *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*args))
        return future


def record(engine: Any, stopwatch: Stopwatch, batch: int) -> list[tuple[ProbedCall, Times]]:
    """Add requests until `batch` are running, and record some of their decode steps."""
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=MAX_MODEL_LEN - 1, ignore_eos=True)
    for number in range(engine.get_num_unfinished_requests(), batch):
        engine.add_request(str(number), {"prompt_token_ids": [300 + number]}, params)
    for _ in range(SETTLING_STEPS if batch == BATCHES[0] else 3):
        engine.step()
    return [stopwatch.record(engine.step) for _ in range(TIMED_STEPS)]


def measure(engine: Any, stopwatch: Stopwatch) -> list[list[Times]]:
    """Return, for each batch size, its steps' times in place and then repeated."""
    recordings = [record(engine, stopwatch, batch) for batch in BATCHES]
    repeated: list[list[Times]] = [[] for _ in BATCHES]
    with torch.inference_mode():
        for _ in range(REPEATS):
            for times, steps in zip(repeated, recordings, strict=True):
                # The first step of a pass has no earlier one's output to read.
                times += [stopwatch.repeat(step) for step, _ in steps][1:]
    in_place = [[times for _, times in steps] for steps in recordings]
    return [column for pair in zip(in_place, repeated, strict=True) for column in pair]


def total(times: Times) -> float:
    return sum(spent for path, spent in times.items() if path != SCHEDULER)


def rows(columns: list[list[Times]]) -> Iterator[list[str]]:
    for path in (path for path in columns[0][0] if path != SCHEDULER):
        medians = (statistics.median(times.get(path, 0) for times in steps) for steps in columns)
        yield [f"`{path}`", *(f"{median:.1f}" for median in medians)]
    yield ["**All probes**", *(spread(list(map(total, steps)), 0) for steps in columns)]
    cells = [f"All probes / {SCHEDULER}"]
    for in_place in columns[::2]:
        cells += [spread([total(times) / times[SCHEDULER] for times in in_place], 2), ""]
    yield cells


def run_in_rig() -> None:
    from tokensan.kernels.guard import programs
    from tokensan.probes.adapters.vllm.runners.handover import Handover
    from tokensan.probes.attaching import patching
    from tokensan.tracer.write import switch

    switch.LOOK_SECONDS = 3600  # Steps take seconds here, and each would read the policy's file.
    printed = os.dup(1)
    os.dup2(2, 1)  # vLLM logs to standard output
    patching._wrap = stopwatch = Stopwatch(patching._wrap)  # before vLLM's plugin loader attaches
    # This one hooks each step's output, and no class.
    Handover.deliver = stopwatch.timed("get_output", Handover.deliver)
    import vllm

    sizes = {"max_num_seqs": max(BATCHES), "max_model_len": MAX_MODEL_LEN}
    engine = vllm.LLM(**engine_options(**sizes)).llm_engine
    engine.engine_core.engine_core.model_executor.async_output_thread = Inline()
    for name in ("check_ids", "scan_logits", "scan_aligned_logits", "check_sampled"):
        setattr(programs, name, NoLaunch())
    columns = measure(engine, stopwatch)
    os.dup2(printed, 1)
    print_table(
        f"vLLM {vllm.__version__}: microseconds a decode step, the median (and the quartiles)",
        ["Probe", *(f"Batch {n}, {how}" for n in BATCHES for how in ("in place", "repeated"))],
        rows(columns),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", default=["0.36.0", "0.17.1"])
    print(hardware(torch.device("cpu")), flush=True)
    for rig in map(Rig, parser.parse_args().versions):
        with tempfile.TemporaryDirectory() as folder:
            guarded = {"TOKENSAN_POLICY": "drop", "TOKENSAN_TRACE_DIR": folder, **DEVICE_PATH}
            guarded |= {"TOKENSAN_STRICT": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
            program = "from benchmarks.host_time import run_in_rig; run_in_rig()"
            done = subprocess.run(
                [rig.program("python"), "-c", program],
                env=rig.environment(folder, **guarded),
                stderr=subprocess.PIPE,
                text=True,
            )
        if done.returncode:
            sys.exit(f"vLLM {rig.version} ended:\n{done.stderr[-4000:]}")


if __name__ == "__main__":
    main()
