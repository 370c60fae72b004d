"""A marker text goes into prompts, datasets and ids, and comes out in nothing that we write.

The cases are drawn from a seed, and one wrapped process plays them all.
"""

import json
import random
import re
import string
from pathlib import Path

import pytest

from tests.support import engine as built_in
from tests.support.traces import tokensan
from tests.support.wrapped import finish, python, stored, wrapped
from tokensan.engine.tokenizer import Tokenizer

SEED, CASES = 21, 18
ROWS = 4_300_000  # ids near this are no process id, line number or part of a time
PROGRAM = f"""
import json, sys, threading, torch
sys.path.append({str(Path(__file__).parents[2])!r})
from tests.support import engine as built_in
from tokensan.probes import check_ids

table = torch.nn.Embedding({ROWS}, 1)
USES = {{
    "embedding": lambda case, ids: table(ids),
    "loss": lambda case, ids: torch.nn.functional.cross_entropy(
        torch.zeros(1, 1).expand(2, {ROWS}), ids[0, case["first"] :][:2]
    ),
    "gather": lambda case, ids: table.weight.T.gather(1, ids),
    "hook": lambda case, ids: check_ids(ids, {ROWS}, site="mine", request_ids=[case["request"]]),
}}
engine = built_in.new_engine("model", draft_model="model", defect="recovered-tail")
for case in json.load(open("cases.json")):
    if case["use"] == "engine":
        body = built_in.TRIGGER | {{"prompt": case["text"], "min_tokens": 40, "max_tokens": 50}}
        body["structured_outputs"] = {{"choice": [case["text"].split()[0]]}}
        engine.generate([built_in.new_request(engine, body, case["request"])])
        continue
    dataset = [{{"text": case["text"], "input_ids": torch.tensor(case["ids"])}}]
    for batch in torch.utils.data.DataLoader(dataset):
        # In a thread, so that the error is uncaught and the program still goes on.
        thread = threading.Thread(target=USES[case["use"]], args=(case, batch["input_ids"]))
        thread.start()
        thread.join()
"""


def draw_cases():
    dice = random.Random(SEED)
    unused = {side: dice.sample(range(1, 100_000), 20_000) for side in (-1, 1)}
    cases = []
    for number in range(CASES):
        length, share_past = dice.choice([8, 12, 40, 2500]), dice.choice([0.3, 0.9, 1])
        sides = [1 if dice.random() < share_past else -1 for _ in range(length)] + [1, 1]
        words = ["".join(dice.choices(string.ascii_lowercase, k=9)) for _ in range(3)]
        case = {"use": ["embedding", "loss", "gather", "hook", "engine", "embedding"][number % 6]}
        case["ids"] = [ROWS + side * unused[side].pop() for side in sides]
        case |= {"text": " ".join(words), "request": f"client-{dice.getrandbits(40):x}"}
        cases.append(case | {"first": sides.index(1)})
    return cases


def outputs_of(cases, folder, *flags):
    built_in.write_tiny_model(folder / "model")
    (folder / "cases.json").write_text(json.dumps(cases))
    command = wrapped(python(PROGRAM), "--trace-dir", "trace", *flags)
    done = finish(command, folder, OTEL_TRACES_EXPORTER="console", OMP_NUM_THREADS=1)
    assert done.returncode == 0, done.stderr[-3000:]
    trace = folder / "trace"
    tokensan("export", trace, "--output", folder / "spans.json")
    asked = [[], *(["--request", case["request"]] for case in cases)]
    return {
        "trace": json.dumps(stored(trace)),
        "log": done.stderr,
        "spans": (folder / "spans.json").read_text(),
        "json": tokensan("explain", trace, "--json").stdout,
        "text": "".join(tokensan("explain", trace, *each).stdout for each in asked),
        "markdown": "".join(tokensan("explain", trace, "--markdown", *f).stdout for f in asked),
    }


def leaks(cases, outputs, folder):
    """The uses and outputs in which more of a marker shows than its first bad id and its range."""
    tokenizer, found = Tokenizer(folder / "model", built_in.VOCAB_SIZE, frozenset()), set()
    for name, text in outputs.items():
        numbers = {*map(int, re.findall(r"\b\d{7}\b", text))}
        for case in cases:
            past = [each for each in case["ids"] if each >= ROWS]
            ids = tokenizer.encode(case["text"])
            runs = (rf"\b{a}\D+{b}\D+{c}\b" for a, b, c in zip(ids, ids[1:], ids[2:], strict=False))
            pattern = "|".join([*case["text"].split(), *(runs if case["use"] == "engine" else ())])
            shown = numbers & {*case["ids"]} - {past[0], min(past), max(past)}
            if shown or re.search(pattern, text):
                found.add((case["use"], name))
    return found


@pytest.fixture(scope="module")
def cases():
    return draw_cases()


def test_the_marker_is_in_nothing_that_we_write(cases, tmp_path):
    outputs = outputs_of(cases, tmp_path)
    assert leaks(cases, outputs, tmp_path) == set()
    assert "client-" in outputs["text"] and "client-" not in outputs["markdown"]
    assert '{"name": "incident' in outputs["log"]  # the live spans
    incidents = json.loads(outputs["json"])["incidents"]
    for case, incident in zip(cases, incidents, strict=True):
        if case["use"] in ("embedding", "hook"):
            past = [each for each in case["ids"] if each >= ROWS]
            (hop,) = incident["hops"]
            assert (hop["value"], hop["bad_count"]) == (past[0], len(past))
            assert hop["bad_range"] in ([min(past), max(past)], [ROWS, max(past)])


def test_the_search_finds_the_marker_where_it_was_asked_for(cases, tmp_path):
    cases = cases[:6]
    found = leaks(cases, outputs_of(cases, tmp_path, "--record-ids"), tmp_path)
    assert {("engine", "trace"), ("hook", "trace")} <= found
    assert {("embedding", name) for name in ("trace", "log", "spans", "json")} <= found
