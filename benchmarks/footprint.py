"""What the guard adds to a process's start, and to its memory as it runs.

python -m benchmarks.footprint
"""

import contextlib
import functools
import io
import operator
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import psutil
import torch

from benchmarks.timing import interleave, paired, print_table, spread
from tokensan.kernels.guard.interface import Rows
from tokensan.probes import Session
from tokensan.probes.guard.sites import Request, Site
from tokensan.tracer.records import Event
from tokensan.tracer.write.writer import flush

VOCAB = 1000
MARKS = (25_000, 50_000, 75_000, 100_000)
INPUTS = Site(Event.MODEL_INPUTS, "benchmark")
SAMPLED = Site(Event.SAMPLER_OUTPUT, "benchmark")


def start_up_row() -> list[str]:
    """Starts children with the environment that `tokensan run` gives its command."""
    script = "import os; print(*map('='.join, os.environ.items()), sep='\\0', end='')"
    command = [sys.executable, "-m", "tokensan.cli", "run", "--", sys.executable, "-c", script]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    wrapped = dict(entry.split("=", 1) for entry in printed.split("\0"))

    def milliseconds(environment: dict[str, str]) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", "pass"], env=environment, check=True)
        return (time.perf_counter() - start) * 1e3

    environments = {"plain": dict(os.environ), "wrapped": wrapped}
    variants = {name: functools.partial(milliseconds, each) for name, each in environments.items()}
    plain, ours = interleave(variants, 40).values()
    return [spread(plain), spread(ours), spread(paired(operator.sub, ours, plain))]


class EndlessRequests:
    """A scheduler whose every request runs until it is failed."""

    def is_running(self, request_id: str) -> bool:
        return True

    def delivered(self, request_id: str) -> int:
        return 1

    def evict(self, request_id: str) -> None: ...

    def fail(self, request_id: str, reason: str) -> None: ...


def resident_megabytes(sampled_id: int) -> Iterator[str]:
    """At each mark of a run of steps, every one of a new request that samples `sampled_id`."""
    session = Session(
        "cpu", max_requests=8, vocab_size=VOCAB, find_request=Request, scheduler=EndlessRequests()
    )
    ids, rows, logits = torch.tensor([1, 2]), Rows(torch.tensor([2])), torch.zeros(1, VOCAB)
    for number in range(1, MARKS[-1] + 1):
        with session.step([f"request-{number}"]) as step:
            step.check_inputs(INPUTS, ids, VOCAB, rows)
            step.scan_logits(logits)
            step.check_sampled(SAMPLED, torch.tensor([sampled_id]), VOCAB)
        with session.delivery():
            pass
        if number in MARKS:
            yield f"{psutil.Process().memory_info().rss / 1e6:.1f}"


def main() -> None:
    print_table(
        "Milliseconds to run a Python child that imports nothing: median (and quartiles) of 40",
        ["Plain", "Wrapped", "Added"],
        [start_up_row()],
    )
    with contextlib.redirect_stderr(io.StringIO()):
        rows = [["Clean steps", *resident_megabytes(1)], ["Faults", *resident_megabytes(VOCAB)]]
    print_table("Resident megabytes", ["After", *(f"{mark:,}" for mark in MARKS)], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TOKENSAN_TRACE_DIR"] = folder
        main()
        flush()  # or its pending counts would bring the folder back at exit
