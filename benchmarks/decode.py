"""Decode throughput of a whole engine: unchecked, with each baseline at its embedding, and wrapped.

python -m benchmarks.decode [--device cuda] [--model random]

Each variant is a process of its own that stays up, and they take turns.
"""

import argparse
import contextlib
import functools
import operator
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks.baselines import CHECKS
from benchmarks.timing import hardware, interleave, paired, print_table, spread

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCHES = (1, 8)
VARIANTS = ("no check", *CHECKS, "tokensan")

Ask = Callable[[int], float]


@contextlib.contextmanager
def contestant(variant: str, options: argparse.Namespace, folder: Path) -> Iterator[Ask]:
    command = [sys.executable, "-m", "benchmarks.decode_process"]
    command += [options.device, options.model, variant]
    if variant == "tokensan":
        wrapper = [sys.executable, "-m", "tokensan.cli", "run", "--trace-dir", str(folder)]
        command = [*wrapper, "--", *command]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True) as process,
    ):

        def ask(batch: int) -> float:
            assert process.stdin and process.stdout
            print(batch, file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                log.seek(0)
                raise SystemExit(f"{variant} ended:\n{log.read()[-4000:]}")
            return float(answer)

        yield ask


def rows(contestants: dict[str, Ask], rounds: int) -> Iterator[list[str]]:
    for batch in BATCHES:
        variants = {name: functools.partial(ask, batch) for name, ask in contestants.items()}
        plain, *checked = interleave(variants, rounds).values()
        shares = [spread(paired(operator.truediv, each, plain), 3) for each in checked]
        yield [str(batch), spread(plain), *shares]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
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
        print(hardware(torch.device(options.device)))
        print_table(
            f"The built-in engine, {shown}: tokens a second, and each check's share of that. "
            f"The median of {options.rounds} interleaved rounds (and the quartiles)",
            ["Batch", *VARIANTS],
            rows(contestants, options.rounds),
        )


if __name__ == "__main__":
    main()
