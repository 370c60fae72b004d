"""`tokensan serve` and `tokensan demo` as a user runs them."""

import json
import socket
import sys

import pytest
from click.testing import CliRunner

from tests.support.engine import BYSTANDER, TRIGGER, defect_flags, server, write_tiny_model
from tests.support.wrapped import stored
from tokensan.cli.main import main

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
ARTEFACTS = {
    "request_payloads.json",
    "repro_config.json",
    "server_command.json",
    "timeline.json",
    "responses.json",
    "post_crash_probe.json",
    "error.txt",
    "server.stdout.log",
    "server.stderr.log",
}


def tokensan(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--defect recovered-tail", "add --draft-model"),
        ("--defect async-output --speculative-method ngram --no-async-scheduling", "needs async"),
        ("--defect async-output --speculative-method ngram --recovery-tile 8", "tile 16"),
        ("--speculative-method eagle", "needs --draft-model"),
        ("--recovery-tile 100", "power of two"),
        ("--max-model-len 513", "512 positions"),
        ("--num-gpu-blocks-override 2", "needs 32 blocks"),
        ("--draft-model {other}", "vocab_size is 1024, and the model's is 1000"),
        ("--draft-model {empty}", "config.json"),
        ("--draft-model {head}", "use it with --speculative-method eagle"),
        ("--port {taken}", "cannot listen on 127.0.0.1"),
    ],
)
def test_serve_says_why_it_cannot_start(model, drafters, tmp_path, flags, cause):
    other = write_tiny_model(tmp_path / "other", vocab_size=1024)
    folders = {"other": other, "empty": tmp_path, "head": drafters["eagle"]["draft_model"]}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = flags.format(taken=taken.getsockname()[1], **folders)
        result = tokensan("serve", model, "--port", 0, *flags.split())
    assert result.exit_code == 1
    assert cause in result.output


@pytest.mark.parametrize("command", [["serve", "model"], ["demo"]])
def test_a_missing_extra_is_named(monkeypatch, command):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert "needs the extra `engine` (llguidance not found)" in tokensan(*command).output


@pytest.mark.parametrize(
    "defect", [pytest.param("recovered-tail", marks=pytest.mark.wide), "async-output"]
)
def test_a_wrapped_server_contains_a_defect_when_findings_come_late(model, tmp_path, defect):
    flags = defect_flags(model, defect)
    with server(model, tmp_path, *flags, policy="drop", TOKENSAN_BACKEND="triton") as running:
        faulty = running.complete(TRIGGER | {"request_id": "7"}, {"traceparent": TRACEPARENT})
        later = running.complete(BYSTANDER | {"max_tokens": 4})
    assert (faulty.status, later.status, running.process.returncode) == (400, 200, 0)
    assert "cause all_masked_logits" in faulty.error
    (request,) = stored(tmp_path, "faulty_request")
    assert (request["request_id"], request["traceparent"]) == ("cmpl-7", TRACEPARENT)
    assert not stored(tmp_path, "probe_error")


def test_the_demo_shows_the_crash_its_chain_and_its_containment(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "no-models"))
    policies = ["--policy", "unguarded", "--policy", "trace", "--policy", "drop"]
    result = tokensan("demo", *policies, "--output", tmp_path)
    assert result.exit_code == 0, result.output
    assert "Using a tiny random model" in result.output
    table = {" ".join(line.split()) for line in result.output.splitlines()}
    for defect, bad_id in (("recovered-tail", -1), ("async-output", 1000)):
        dead = "no (exit 70) 0 of 2 500, the engine has stopped (IndexError)"
        assert {f"{defect} unguarded {dead}", f"{defect} trace {dead}"} <= table
        assert f"{defect} drop yes 2 of 2 400, failed alone" in table
        unguarded, traced, dropped = (tmp_path / defect / name for name in policies[1::2])
        assert {path.name for path in unguarded.iterdir()} == ARTEFACTS
        assert "IndexError: index out of range in self" in (unguarded / "error.txt").read_text()
        (lookup,) = stored(traced, "embed_input_ids_out_of_range")
        assert (lookup["request_id"], lookup["value"]) == ("cmpl-faulty", bad_id)
        probe = json.loads((dropped / "post_crash_probe.json").read_text())
        assert probe["health"] == {"requests": 0, "blocks_in_use": 0, "preemptions": 0}
    assert "token id 1000 is outside the vocabulary" in result.output
    assert "between the input of layer 1 and the KV of layer 1 (position 2" in result.output
    assert "computed again from its valid tokens, and went on" in result.output
