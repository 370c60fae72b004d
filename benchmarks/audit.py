"""The KV audit on the built-in engine: the margin around its threshold, and what it costs.

python -m benchmarks.audit [--device cpu] [--model NAME] [--requests 24] [--rounds 50]
"""

import argparse
import contextlib
import functools
import inspect
import io
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

from benchmarks.timing import hardware, interleave, paired, print_table
from tokensan.engine.config import EngineConfig
from tokensan.engine.core import Engine
from tokensan.engine.model.tiny import write_tiny_model
from tokensan.engine.sampling.params import SamplingParams
from tokensan.probes import activate
from tokensan.probes.adapters.builtin import audits
from tokensan.probes.diagnosis.audit import comparison

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 48, 16
SHARES, ROUND = (0, 0.01, 1), 10  # requests that are served together


def prompts(engine: Engine, count: int) -> list[list[int]]:
    """Return pieces of English prose. Every third repeats the one before, for a prefix hit."""
    ids = engine.tokenizer.encode(
        " ".join(inspect.getdoc(each) or "" for each in (argparse, inspect, random))
    )
    starts = [
        random.Random(n - (n % 3 == 2)).randrange(len(ids) - PROMPT_TOKENS) for n in range(count)
    ]
    return [ids[start : start + PROMPT_TOKENS] for start in starts]


def serve(engine: Engine, count: int) -> None:
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    engine.generate([engine.new_request(each, params) for each in prompts(engine, count)])


def margin(config: EngineConfig, folder: str, count: int) -> list[list[str]]:
    """Return the errors of honest positions, and of the same positions given a neighbour's KV."""
    noise, faults, errors_of = [], [], comparison.errors_of

    def note(layer: comparison.Layer) -> torch.Tensor:
        noise.append(errors := errors_of(layer))
        shifted = tuple(each.roll(config.block_size, 0) for each in layer.live)
        faults.append(errors_of(layer._replace(live=shifted)))
        return errors

    with activate("trace", folder, audit=1), mock.patch.object(comparison, "errors_of", note):
        serve(Engine(config), count)
    rows = []
    for name, each in (("The request's own", noise), ("Those of another position", faults)):
        errors = torch.cat(each).float().cpu()
        figures = errors.quantile(torch.tensor([0, 0.01, 0.5, 0.99, 1])).tolist()
        rows.append([name, f"{len(errors):,}", *(f"{figure:.3f}" for figure in figures)])
    return rows


def costs(config: EngineConfig, folder: str, rounds: int) -> list[list[object]]:
    """Return the throughput at each share, over that with no audit. The engines take turns."""
    engines, compare = {}, mock.Mock(wraps=audits.compare)
    audited: Counter[float] = Counter()

    def seconds(share: float) -> float:
        compare.reset_mock()
        clock = time.process_time if config.device == "cpu" else time.perf_counter
        started = clock()
        serve(engines[share], ROUND)
        audited[share] += compare.call_count
        return clock() - started

    for share in SHARES:
        with activate("drop", folder, audit=share):
            engines[share] = Engine(config)
    with activate("drop", folder), mock.patch.object(audits, "compare", compare):
        times = interleave({str(each): functools.partial(seconds, each) for each in SHARES}, rounds)
    rows: list[list[object]] = []
    for share in SHARES[1:]:
        # Not the median: the few rounds with an audit are the cost.
        extra = paired(lambda ours, theirs: ours / theirs, times[str(share)], times["0"])
        mean, error = statistics.fmean(extra), 1.96 * statistics.stdev(extra) / rounds**0.5
        interval = f"{1 / (mean + error):.3f} to {1 / (mean - error):.3f}"
        rows.append(
            [share, f"{audited[share]} of {(rounds + 1) * ROUND}", f"{1 / mean:.3f}", interval]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default=MODEL, help='a name, a folder, or "random"')
    parser.add_argument("--requests", type=int, default=24, help="for the margin")
    parser.add_argument("--rounds", type=int, default=50, help="of ten requests, for the cost")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        is_random = arguments.model == "random"
        model = str(write_tiny_model(Path(folder, "model"))) if is_random else arguments.model
        common = {"device": arguments.device, "max_model_len": 128}
        chunked = EngineConfig(model, dtype="bfloat16", max_num_batched_tokens=40, **common)
        errors = margin(chunked, folder, arguments.requests)
        uncached = EngineConfig(model, enable_prefix_caching=False, **common)
        speeds = costs(uncached, folder, arguments.rounds) if arguments.rounds else None
    print(hardware(torch.device(arguments.device)))
    print_table(
        f"Relative error of one position in one layer, bfloat16 (threshold {comparison.THRESHOLD})",
        ["The cache holds", "Positions x layers", "Least", "1%", "Median", "99%", "Most"],
        errors,
    )
    if speeds:
        header = ["Share", "Requests audited", "Mean", "95% interval"]
        print_table("Throughput, over that with no audit", header, speeds)


if __name__ == "__main__":
    main()
