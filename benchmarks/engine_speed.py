"""The built-in engine beside `transformers.generate`, and what speculation gains it.

Contenders take turns, so that a change in the machine's load reaches all of them. Each ratio is
the median over the rounds. Run with `make bench-engine`.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from benchmarks.timing import print_table
from tokensan.engine.config import EngineConfig
from tokensan.engine.core import Engine
from tokensan.engine.sampling.params import SamplingParams

SMALL, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
TOKENS_IN, TOKENS_OUT = 32, 64
PASSAGE = (
    "The lighthouse keeper climbed the stairs at dusk, trimmed the wick, and wrote the weather in "
    "his log. No ship had passed for nine days, but he lit the lamp all the same."
)
TASKS = {
    "explain": "Explain how a rainbow forms.",
    "edit": f"Repeat this text, with 'she' in place of 'he':\n{PASSAGE}",
}

Batch = list[list[int]]
Contender = Callable[[Batch, int], Batch]
Clock = Callable[[], float]


class OurEngine:
    def __init__(self, model: str, **options: Any) -> None:
        # With the prefix cache, later rounds would skip their prompts.
        config = EngineConfig(model, device="cpu", enable_prefix_caching=False, **options)
        self.engine = Engine(config)
        self.acceptance = 0.0

    def __call__(self, prompts: Batch, count: int) -> Batch:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        outputs = self.engine.generate(self.engine.new_request(ids, params) for ids in prompts)
        drafted = sum(output.request.num_drafted for output in outputs)
        self.acceptance = sum(output.request.num_accepted for output in outputs) / max(drafted, 1)
        return [output.token_ids for output in outputs]


class Transformers:
    def __init__(self, model: str) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.model.generation_config.eos_token_id = None

    def __call__(self, prompts: Batch, count: int) -> Batch:
        ids = torch.tensor(prompts)
        with torch.inference_mode():
            output = self.model.generate(
                ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count
            )
        return output[:, ids.shape[1] :].tolist()


def race(
    contenders: Sequence[Contender], prompts: Batch, rounds: int, clock: Clock
) -> list[tuple[float, float, str]]:
    """For each: tokens a second, its speed over the first's, and whether their tokens agree."""
    seconds: list[list[float]] = [[] for _ in contenders]
    tokens: list[Batch] = [[] for _ in contenders]
    for contender in contenders:
        contender(prompts, 2)
    for _ in range(rounds):
        for index, contender in enumerate(contenders):
            start = clock()
            tokens[index] = contender(prompts, TOKENS_OUT)
            seconds[index].append(clock() - start)
    return [
        (
            len(prompts) * TOKENS_OUT / statistics.median(own),
            statistics.median(base / mine for base, mine in zip(seconds[0], own, strict=True)),
            "yes" if ids == tokens[0] else "no",
        )
        for own, ids in zip(seconds, tokens, strict=True)
    ]


def against_transformers(rounds: int, clock: Clock) -> None:
    contenders, rows = [Transformers(SMALL), OurEngine(SMALL)], []
    choices = random.Random(0).choices
    for batch in (1, 8):
        prompts = [choices(range(100, 20000), k=TOKENS_IN) for _ in range(batch)]
        (theirs, _, _), (ours, ratio, same) = race(contenders, prompts, rounds, clock)
        rows.append([batch, f"{theirs:.1f}", f"{ours:.1f}", f"{ratio:.2f}x", same])
    print_table(
        f"{SMALL}, float32, greedy, {TOKENS_IN} tokens in, {TOKENS_OUT} out",
        ["Batch", "transformers, tokens/s", "Engine, tokens/s", "Ratio", "Same tokens"],
        rows,
    )


def speculation(rounds: int, clock: Clock) -> None:
    contenders = {
        "none": OurEngine(LARGER),
        "n-gram, 4 drafts": OurEngine(LARGER, speculative_method="ngram"),
        "135M, 2 drafts": OurEngine(LARGER, draft_model=SMALL, num_speculative_tokens=2),
    }
    tokenizer, rows = contenders["none"].engine.tokenizer, []
    for task, text in TASKS.items():
        prompt = tokenizer.encode_chat([{"role": "user", "content": text}])
        results = race(list(contenders.values()), [prompt], rounds, clock)
        for (name, contender), (speed, gain, same) in zip(contenders.items(), results, strict=True):
            accepted = "" if name == "none" else f"{contender.acceptance:.0%}"
            rows.append([task, name, f"{speed:.1f}", f"{gain:.2f}x", accepted, same])
    print_table(
        f"{LARGER}, float32, greedy, batch 1, {TOKENS_OUT} tokens out",
        ["Task", "Drafter", "Tokens/s", "Gain", "Drafts accepted", "Same tokens"],
        rows,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["transformers", "speculation"])
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine; use it with --threads 1"
    )
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    clock = time.process_time if options.cpu_time else time.perf_counter
    print(
        f"torch {torch.__version__}, transformers {transformers.__version__}, "
        f"threads: {options.threads}, rounds: {options.rounds}, "
        f"{'CPU' if options.cpu_time else 'wall'} time"
    )
    if options.only != "speculation":
        against_transformers(options.rounds, clock)
    if options.only != "transformers":
        speculation(options.rounds, clock)


if __name__ == "__main__":
    main()
