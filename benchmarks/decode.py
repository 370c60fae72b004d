"""Decode throughput of a whole engine: unchecked, with each baseline at its embedding, and wrapped.

python -m benchmarks.decode [--device cuda] [--rig 0.17.1]

Each variant is a process of its own that stays up, and they take turns.
"""

import argparse
import contextlib
import functools
import json
import operator
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.baselines import CHECKS
from benchmarks.timing import hardware, interleave, paired, print_table, spread

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCHES = (1, 8)
VARIANTS = ("no check", *CHECKS, "tokensan")
PROFILES = 9

Ask = Callable[[int, bool], Any]


@contextlib.contextmanager
def contestant(variant: str, options: argparse.Namespace, folder: Path) -> Iterator[Ask]:
    python, environment = sys.executable, dict(os.environ)
    if options.rig:
        from tests.real_vllm.rig import Rig

        python = Rig(options.rig).program("python")
        environment = Rig(options.rig).environment(
            tempfile.mkdtemp(dir=folder), VLLM_ENABLE_V1_MULTIPROCESSING="0"
        )
    engine = "vllm" if options.rig else options.device
    command = [python, "-m", "benchmarks.decode_process", engine, options.model, variant]
    if variant == "tokensan":
        command = [python, "-m", "tokensan.cli", "run", "--trace-dir", str(folder), "--", *command]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, env=environment, stdin=pipe, stdout=pipe, stderr=log, text=True
        ) as process,
    ):

        def ask(batch: int, profile: bool) -> Any:
            assert process.stdin and process.stdout
            print(json.dumps([batch, profile]), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                log.seek(0)
                raise SystemExit(f"{variant} ended:\n{log.read()[-4000:]}")
            return json.loads(answer)

        yield ask


def rows(contestants: dict[str, Ask], rounds: int) -> Iterator[list[str]]:
    for batch in BATCHES:
        variants = {name: functools.partial(ask, batch, False) for name, ask in contestants.items()}
        plain, *checked = interleave(variants, rounds).values()
        shares = [spread(paired(operator.truediv, each, plain), 3) for each in checked]
        yield [str(batch), spread(plain), *shares]


def profile_rows(ask: Ask) -> Iterator[list[str]]:
    columns = [[ask(batch, True) for _ in range(PROFILES)] for batch in BATCHES]
    for name in columns[0][0]:
        yield [name, *(f"{statistics.median(run[name] for run in runs):,.0f}" for runs in columns)]
    shares = [[percent_in_probes(**run) for run in runs] for runs in columns]
    yield ["% of a step in tokensan", *(spread(each, 2) for each in shares)]


def percent_in_probes(step: float, **probes: float) -> float:
    return 100 * sum(probes.values()) / step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rig", metavar="VERSION", help="vLLM on its CPU rig, not our own engine")
    parser.add_argument("--model", help=f"default: {MODEL}; `random` needs no download")
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("skipped: PyTorch sees no GPU")
        return
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shown = options.model or MODEL
        if options.model == "random":
            from tokensan.engine.model.tiny import write_tiny_model

            shown = "30 random layers"
            options.model = str(write_tiny_model(folder / "model", vocab_size=49152, layers=30))
        elif options.model is None:
            from huggingface_hub import snapshot_download

            wanted = ["*.json", "*.safetensors", "*.txt"]
            options.model = snapshot_download(MODEL, allow_patterns=wanted)
        contestants = {
            variant: stack.enter_context(contestant(variant, options, folder))
            for variant in VARIANTS
        }
        engine = f"vLLM {options.rig}" if options.rig else "The built-in engine"
        print(hardware(torch.device(options.device)))
        print_table(
            f"{engine}, {shown}, greedy: tokens a second, and each check's share of that. "
            f"The median of {options.rounds} interleaved rounds (and the quartiles)",
            ["Batch", *VARIANTS],
            rows(contestants, options.rounds),
        )
        if not options.rig and options.device == "cpu":
            print_table(
                f"Microseconds a step in each probe: the median of {PROFILES} runs",
                ["Probe", *(f"Batch {batch}" for batch in BATCHES)],
                profile_rows(contestants["tokensan"]),
            )


if __name__ == "__main__":
    main()
