"""`tokensan doctor --self-test`: runs the guard's device path on this machine, with no model."""

import functools
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import triton

from tokensan.kernels.guard import trials
from tokensan.kernels.guard.board import Board, Repair
from tokensan.kernels.guard.interface import Pass, Rows, Sampled
from tokensan.kernels.guard.triton_kernels import TritonKernels

_VOCAB = 151936
_BATCHES = (1, 256)
_TIMED_STEPS, _TIMED_ROUNDS = 20, 9
_NO_GPU = "not run: no GPU"

Work = Callable[[], None]


class Result(NamedTuple):
    check: str
    text: str
    is_problem: bool = False


def describe(device: torch.device) -> str:
    """Return the hardware and the versions that the results hold for."""
    where = "No GPU: the kernels run in Triton's interpreter, which shows only their logic"
    if device.type == "cuda":
        where = f"{torch.cuda.get_device_name(device)} ({device})"
    versions = f"torch {torch.__version__}, triton {triton.__version__}"
    return f"{where}. Python {platform.python_version()}, {versions}."


def results(device: torch.device) -> Iterator[Result]:
    for trial in trials.trials():
        yield _compare(trial.name, trial, device, trials.run_eagerly)
    if device.type != "cuda":
        for check in ("the same in a replayed graph", "a step adds no sync", "time for a step"):
            yield Result(check, _NO_GPU)
        return
    for trial in trials.trials():
        yield _compare(f"{trial.name}, replayed", trial, device, _replay)
    yield _attempt("a step adds no sync", lambda: _forbid_syncs(_clean_step(device, 8)[0]))
    for batch in _BATCHES:
        yield _attempt(f"time for a step, batch {batch}", functools.partial(_times, device, batch))


def _compare(check: str, trial: trials.Trial, device: torch.device, run: trials.Runner) -> Result:
    for repair in Repair:
        if why := trials.failure(trial, device, repair, run):
            return Result(check, f"FAILED with repair {repair.name.lower()}: {why}", True)
    return Result(check, "ok")


def _attempt(check: str, run: Callable[[], str]) -> Result:
    try:
        return Result(check, run())
    except Exception as error:
        return Result(check, f"FAILED: {trials.summary(error)}", True)


def _replay(launch: Work, begin: Work) -> None:
    """Set the repair and the buffer only after the capture, as a server's steps do."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    begin()
    graph.replay()
    torch.cuda.synchronize()


def _clean_step(device: torch.device, batch: int) -> tuple[Work, Work]:
    """Return the launches of a plain decode step, and one read of its logits to compare with."""
    kernels = TritonKernels(Board(1, batch + 1, pinned=device.type == "cuda"), device)
    ids = torch.zeros(batch, dtype=torch.int32, device=device)
    rows = Rows(torch.arange(1, batch + 1, dtype=torch.int32, device=device))
    logits = torch.zeros(batch, _VOCAB, device=device)

    def step() -> None:
        kernels.begin(Repair.REPLACE, 0)
        kernels.check_ids(0, ids, _VOCAB, rows, layout_role=Pass.TARGET)
        kernels.check_lookup(1, ids, _VOCAB, owned=True)
        kernels.scan_logits(logits, last=True)
        kernels.check_sampled(3, ids[:, None], _VOCAB, Sampled())
        if not kernels.board.is_clean():
            raise RuntimeError("a clean step gave a finding")

    def read() -> None:
        logits.sum(dim=1)

    return step, read


def _forbid_syncs(step: Work) -> str:
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return "ok"


def _times(device: torch.device, batch: int) -> str:
    step, read = _clean_step(device, batch)
    host = _microseconds(step, wait=False)
    ours, plain = (_microseconds(_captured(work), wait=True) for work in (step, read))
    return (
        f"{host:.0f} us to launch; {ours / _TIMED_STEPS:.0f} us on the GPU, "
        f"{ours / plain:.2f} times one read of the logits"
    )


def _captured(work: Work) -> Work:
    """Return a replay of many runs of `work`, so that launching hides none of the GPU's time."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_TIMED_STEPS):
            work()
    return graph.replay


def _microseconds(work: Work, *, wait: bool) -> float:
    samples = []
    for _ in range(_TIMED_ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        if wait:
            torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) * 1e6)
    torch.cuda.synchronize()
    return statistics.median(samples)
