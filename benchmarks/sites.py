"""What one site costs on clean ids, beside the checks that people write instead.

python -m benchmarks.sites [--device cuda]
"""

import argparse
import functools
import operator
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping

import torch

from benchmarks.baselines import CHECKS, checked_embedding
from benchmarks.timing import hardware, interleave, microseconds, paired, print_table, spread
from tokensan.kernels.guard.interface import Rows
from tokensan.probes import Session, Stamp
from tokensan.probes.guard.sites import Site
from tokensan.probes.guard.workers.step import Step
from tokensan.probes.pytorch.embeddings import embedding
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Event

VOCAB = 151936
SIZES = (10, 256, 8192, 81920)
MAX_REQUESTS = 256
ROUNDS = 40
IN_A_GRAPH = 50
SITE = Site(Event.MODEL_INPUTS, "benchmark")

Work = Callable[[], object]


def measure(works: Mapping[str, Work], calls: int, device: torch.device) -> dict[str, list[float]]:
    timed = {name: functools.partial(microseconds, w, calls, device) for name, w in works.items()}
    return interleave(timed, ROUNDS)


def ratio(ours: list[float], theirs: list[float]) -> str:
    return spread(paired(operator.truediv, ours, theirs), 2)


def embedding_rows(device: torch.device) -> Iterator[list[str]]:
    table = torch.zeros(VOCAB, 4, device=device)  # narrow, so that the lookup hides little
    functions = {"none": torch.embedding}
    functions |= {name: checked_embedding(check) for name, check in CHECKS.items()}
    functions["tokensan"] = embedding.embedding
    for size in SIZES:
        ids = torch.randint(VOCAB, (size,), device=device)
        works = {name: functools.partial(each, table, ids) for name, each in functions.items()}
        samples = measure(works, 2000 if size < 1000 else 50, device)
        plain = samples.pop("none")
        added = [paired(operator.sub, each, plain) for each in samples.values()]
        yield [f"{size:,}", spread(plain), *map(spread, added), ratio(added[-1], added[0])]


def id_site_rows(step: Step, device: torch.device, graph: bool) -> Iterator[list[str]]:
    for size in SIZES:
        ids = torch.randint(VOCAB, (size,), device=device, dtype=torch.int32)
        requests = min(size, MAX_REQUESTS)
        rows = Rows(torch.arange(1, requests + 1, device=device) * size // requests)
        works: dict[str, Work] = {
            name: functools.partial(check, ids, VOCAB) for name, check in CHECKS.items()
        }
        works["tokensan"] = functools.partial(step.check_inputs, SITE, ids, VOCAB, rows)
        if graph:  # which a check that syncs cannot be part of
            works = {name: captured(work) for name, work in list(works.items())[1:]}
        samples = measure(works, 20 if graph else 500, device).values()
        times = [[value / (IN_A_GRAPH if graph else 1) for value in each] for each in samples]
        yield [f"{size:,}", *map(spread, times), ratio(times[-1], times[-2])]


def logits_rows(step: Step, device: torch.device) -> Iterator[list[str]]:
    for rows in (1, 8, 256):
        logits = torch.randn(rows, VOCAB, device=device)
        works: dict[str, Work] = {
            "read": logits.sum,
            "tokensan": functools.partial(step.scan_logits, logits),
        }
        scale = 1
        if device.type == "cuda":  # in a graph, so that launches do not hide the reading
            works, scale = {name: captured(work) for name, work in works.items()}, IN_A_GRAPH
        samples = measure(works, 5, device).values()
        read, ours = ([value / scale for value in each] for each in samples)
        yield [str(rows), spread(read), spread(ours), ratio(ours, read)]


def captured(work: Work) -> Work:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(IN_A_GRAPH):
            work()
    return graph.replay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    name = parser.parse_args().device
    if name == "cuda" and not torch.cuda.is_available():
        print("skipped: PyTorch sees no GPU")
        return
    device = torch.empty(0, device=name).device
    print(hardware(device))
    print(f"Microseconds a call: the median of {ROUNDS} interleaved rounds (and the quartiles).")
    print_table(
        "Added to an eager embedding call, with no adapter",
        ["Ids", "The call itself", *CHECKS, "tokensan", "tokensan / by hand"],
        embedding_rows(device),
    )
    session = Session(device, max_requests=MAX_REQUESTS, vocab_size=VOCAB)
    step = session.step(stamp=Stamp(1, Policy.DROP))
    header = ["Ids", *CHECKS, "tokensan", "tokensan / `_assert_async`"]
    print_table("An adapter's id site, eager", header, id_site_rows(step, device, graph=False))
    if device.type == "cuda":
        del header[1]
        print_table("The same in a CUDA graph", header, id_site_rows(step, device, graph=True))
    print_table(
        f"The logits check, rows of {VOCAB:,} float32",
        ["Rows", "A plain read (`sum`)", "tokensan", "tokensan / read"],
        logits_rows(step, device),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TOKENSAN_TRACE_DIR"] = folder
        main()
