"""`make faults`: prints the scoreboard as Markdown, and exits 1 if it has a miss."""

import argparse
import collections
import contextlib
import functools
import os
import re
import sys
import tempfile

from tests.differential.origins import BRACKETED, EXPLAINED, NAMED, WRONG
from tests.faults import on_engine, on_sglang, on_transformers, on_vllm
from tests.faults.score import CHECKS
from tests.real_sglang import origin_sweep as sglang_sweep
from tests.real_sglang.servers import forking
from tests.real_vllm import origin_sweep as vllm_sweep
from tests.real_vllm.engines import Engine, ForkServer
from tests.real_vllm.rig import V2_36


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument(
        "--no-vllm", "--no-rigs", action="store_true", help="leave out the rows that need a rig"
    )
    parser.add_argument("--reports", action="store_true", help="also print what `explain` says")
    options = parser.parse_args()
    silence_children()

    scores = [
        module.score_kind(kind) for module in (on_engine, on_transformers) for kind in module.KINDS
    ]
    look_alikes = list(map(on_engine.score_look_alike, on_engine.LOOK_ALIKES))
    origins = []
    if not options.no_vllm:
        with rigs() as run:
            scores += [run(on_vllm.score_kind, kind) for kind in on_vllm.KINDS]
            look_alikes += [run(on_vllm.score_look_alike, name) for name in on_vllm.LOOK_ALIKES]
            origins += [row for name in vllm_sweep.FAMILIES for row in run(origins_on_vllm, name)]
        with tempfile.TemporaryDirectory() as folder, forking(folder) as start:
            scores += [on_sglang.score_kind(kind, start) for kind in on_sglang.KINDS]
            origins += [
                ("SGLang", name, result) for name, *_, result in sglang_sweep.results(start)
            ]
    scores.sort(key=lambda score: score.kind.number)

    for score in scores if options.reports else ():
        print(f"== {score.kind.number}. {score.kind.name}, {score.where}\n{score.report}")
    tables = table_of_kinds(scores), table_of_look_alikes(look_alikes), table_of_engines(scores)
    print(*tables, *([table_of_origins(origins)] if origins else []), sep="\n\n")
    print(f"\n{totals(scores, look_alikes)}")
    unsound = [each for each in look_alikes if each.false_alarms or not each.occurrences]
    has_wrong_origin = any(result == WRONG for *_, result in origins)
    return int(any(score.misses for score in scores) or bool(unsound) or has_wrong_origin)


def origins_on_vllm(name, start):
    family = vllm_sweep.FAMILIES[name]
    engine = start(V2_36, "drop", environment=vllm_sweep.environment_of(family), **family.options())
    return [("vLLM", name, result) for *_, result in vllm_sweep.sweep(engine, family, 6, 6)]


def silence_children():
    """Their progress bars and warnings would bury the table. Their errors come back to us."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


@contextlib.contextmanager
def rigs():
    """Yields `run(function, case)`, which calls `function(case, start)` and stops its engines."""
    with contextlib.ExitStack() as parents:

        @functools.cache
        def parent(rig, wrapped):
            folder = parents.enter_context(tempfile.TemporaryDirectory())
            return parents.enter_context(contextlib.closing(ForkServer(rig, folder, wrapped)))

        def run(function, case):
            def start(runner, policy=None, **options):
                engine = Engine(parent(runner.rig, bool(policy)), policy, **options)
                return engines.enter_context(contextlib.closing(engine))

            with contextlib.ExitStack() as engines:
                return function(case, start)

        yield run


def table_of_kinds(scores):
    def cells(score):
        kind = score.kind
        *marks, contained = ("yes" if score.checks[name] else "MISS" for name in CHECKS)
        contained = kind.fate if score.checks["contained"] else contained
        unguarded = score.unguarded or "NOT PROVOKED"
        return kind.number, kind.name, score.where, unguarded, *marks, contained

    heading = ("#", "Kind", "Where", "Unguarded", *map(str.capitalize, CHECKS))
    return _markdown(heading, map(cells, scores))


def table_of_engines(scores):
    """A column for each engine: what a kind does to it unguarded, if the guard got all right."""
    cells = collections.defaultdict(dict)
    for score in scores:
        row, engine = cells[score.kind.number], re.sub(r" [\d.]+$", "", score.where)
        if score.misses or engine not in row:
            planted = " (planted)" * score.kind.name.endswith("planted")
            row[engine] = "MISS" if score.misses else score.unguarded.partition(":")[0] + planted
    engines = list(dict.fromkeys(engine for row in cells.values() for engine in row))
    rows = ([number, *(row.get(each, "") for each in engines)] for number, row in cells.items())
    return _markdown(("#", *engines), rows)


def table_of_look_alikes(look_alikes):
    rows = ((each.name, each.where, each.occurrences, each.false_alarms) for each in look_alikes)
    return _markdown(("Look-alike", "Where", "Occurred", "False alarms"), rows)


def table_of_origins(origins):
    """Counts the rows of the origin sweeps, which are (engine, family, judgement)."""
    counts, results = collections.Counter(origins), (NAMED, BRACKETED, EXPLAINED, WRONG)
    families = dict.fromkeys(row[:2] for row in origins)
    rows = (
        [engine, name, *(counts[engine, name, each] for each in results)]
        for engine, name in families
    )
    return _markdown(("Engine", "Family", *map(str.capitalize, results)), rows)


def totals(scores, look_alikes):
    kinds = {score.kind.number for score in scores}
    undetected = {score.kind.number for score in scores if not score.checks["detected"]}
    imperfect = {score.kind.number for score in scores if score.misses}
    return (
        f"{len(kinds - undetected)} of {len(kinds)} kinds detected, "
        f"{len(kinds - imperfect)} right in every column; "
        f"{sum(each.false_alarms for each in look_alikes)} false alarms."
    )


def _markdown(heading, rows):
    rows = [heading, *(list(map(str, row)) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
