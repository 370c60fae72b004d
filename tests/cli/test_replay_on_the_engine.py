"""A real fault on the built-in engine, recorded, explained, sent again and shrunk."""

import json

import pytest

from tests.support.engine import TRIGGER, VOCAB_SIZE, defect_flags, server, write_tiny_model
from tests.support.traces import jsonl, tokensan
from tokensan.tracer.read.reader import read_records
from tokensan.tracer.records import Event


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """A guarded server that has met the fault, and its folder."""
    model, folder = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("server")
    write_tiny_model(model, vocab_size=VOCAB_SIZE)
    flags = defect_flags(model, "recovered-tail")
    with server(model, folder, *flags, policy="drop", TOKENSAN_RECORD_IDS="1") as running:
        running.complete(TRIGGER | {"seed": 1, "presence_penalty": 0.5, "top_p": 0.9})
        yield running, folder


def test_the_fault_comes_back_and_shrinks_to_the_constraints_that_clash(faulty):
    running, folder = faulty
    result = tokensan("replay", folder, "--url", running.url, "--shrink", "--check")
    assert result.exit_code == 1, result.output
    assert "the fault came back, and the server is still healthy" in result.stdout
    assert "going without" not in result.stderr
    smallest = json.loads(result.stdout.splitlines()[-1])
    assert smallest.keys() == {"model", "prompt", "min_tokens", "structured_outputs"}
    assert len(smallest["prompt"]) == 1
    report = json.loads(tokensan("explain", folder, "--json").stdout)
    assert len(report["incidents"]) > 1
    assert {incident["cause"] for incident in report["incidents"]} == {"all_masked_logits"}


def test_without_min_tokens_the_fault_does_not_come_back(faulty):
    running, folder = faulty
    records = list(read_records([folder]))
    for record in records:
        if record["event"] == Event.REQUEST:
            del record["parameters"]["min_tokens"]
    result = tokensan("replay", "-", "--url", running.url, "--check", stdin=jsonl(records))
    assert result.exit_code == 0 and "the fault did not come back" in result.stdout
