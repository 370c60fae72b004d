"""What the guard costs a training step and `generate()` of distilgpt2.

    python -m benchmarks.programs [--device cuda]

One process takes turns with the probes on and off, so that both meet the same machine.
"""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Callable

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from benchmarks.timing import hardware, print_table, spread
from tokensan.probes import activate

ROUNDS = 40


def speeds(work: Callable[[], object], folder: str) -> list[float]:
    """Return each round's guarded speed as a share of its unguarded speed."""
    shares = []
    for number in range(ROUNDS + 1):
        seconds = {}
        for is_guarded in (True, False) if number % 2 else (False, True):
            with activate("drop", folder) if is_guarded else contextlib.nullcontext():
                torch.manual_seed(number)
                started = time.perf_counter()
                work()
                seconds[is_guarded] = time.perf_counter() - started
        shares.append(seconds[False] / seconds[True])
    return shares[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
    ids = torch.randint(model.config.vocab_size, (2, 32))

    def train() -> float:
        (batch,) = (each.to(device) for each in DataLoader(list(ids), len(ids)))
        model.train().zero_grad()
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        return loss.item()

    def generate() -> list[int]:
        options = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": True, "top_p": 0.9}
        return model.eval().generate(ids[:1].to(device), **options).tolist()

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        rows = [[work.__name__, spread(speeds(work, folder), 3)] for work in (train, generate)]
    print(hardware(device))
    print_table(
        "Guarded speed / unguarded: the median (and the quartiles)", ["Work", "Share"], rows
    )


if __name__ == "__main__":
    main()
