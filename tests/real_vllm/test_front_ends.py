"""Servers as users start them: by the README's words, and with vLLM's Rust front end."""

import json
import re
import shlex

import pytest
from huggingface_hub import snapshot_download

from tests.real_vllm import checks
from tests.real_vllm.checkpoints import SMALL_VOCAB
from tests.real_vllm.rig import V2_36
from tests.real_vllm.servers import Server
from tests.real_vllm.traffic import bystander, planted
from tests.support.rigs import CHECKOUT

README = (CHECKOUT / "README.md").read_text()
COMMAND = shlex.split(re.search(r"^tokensan run -- vllm serve .*", README, re.MULTILINE)[0], True)
ROUTE, BODY = re.search(
    r"^curl \S+:8000(\S+).*?-d '(.*?)'", README, re.MULTILINE | re.DOTALL
).groups()
NEIGHBOUR = {"prompt": "One, two,", "temperature": 0, "max_tokens": 6, "logprobs": 1}


class ReadmeServer(Server):
    """With a free port, and uncompiled: the rig would take many minutes to capture its graphs."""

    def __init__(self, folder, guarded):
        self.words = COMMAND if guarded else COMMAND[COMMAND.index("vllm") :]
        model = COMMAND[COMMAND.index("serve") + 1]
        snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        super().__init__(V2_36, folder, environment={"CPU_RIG_KV_CACHE_BYTES": str(256 << 20)})
        self.trace.folder = folder / "tokensan-traces"

    def command(self, options):
        program, *words = self.words
        words = [self.rig.program(word) if word == "vllm" else word for word in words]
        return [self.rig.program(program), *words, "--port", str(self.port), "--enforce-eager"]


def test_the_readmes_request_faults_and_its_neighbour_keeps_its_logprobs(tmp_path):
    assert f"vLLM {V2_36.rig.version}" in README
    with ReadmeServer(tmp_path, guarded=True) as server:
        expected = server.complete(NEIGHBOUR)
        faulty = json.loads(BODY)
        neighbour, failed = server.complete_beside(NEIGHBOUR, faulty, ROUTE)
    assert (neighbour.error, neighbour.token_ids) == (None, expected.token_ids)
    assert neighbour.logprobs == pytest.approx(expected.logprobs, abs=0.1)
    assert (failed.status, failed.ended_at < neighbour.ended_at) == (400, True)
    (incident,) = server.trace.incidents()
    assert (incident["cause"], incident["outcome"]) == ("all_masked_logits", "request_failed")


@pytest.mark.wide
def test_stock_vllm_answers_the_readmes_request_with_a_token_that_it_forbids(tmp_path):
    with ReadmeServer(tmp_path, guarded=False) as server:
        reply = server.complete(faulty := json.loads(BODY), ROUTE)
    assert reply.status == 200 and reply.token_ids[0] not in faulty["allowed_token_ids"]


@pytest.mark.parametrize("policy", [pytest.param(None, marks=pytest.mark.wide), "drop"])
def test_the_rust_front_end_tells_a_caller_of_its_mistake(tmp_path, alone, policy):
    environment = {"VLLM_USE_RUST_FRONTEND": "1"}
    overflow = bystander(
        prompt="abcdefghijklmnopqrstuvwxyz", temperature=1, repetition_penalty=1e-45
    )
    with Server(V2_36, tmp_path, policy, environment=environment) as server:
        mistake = server.complete(overflow)
        if policy is None:
            assert mistake.status == 200
            return
        failed = server.complete(planted("sampled", SMALL_VOCAB))
        streamed = server.complete(planted("sampled", SMALL_VOCAB, stream=True))
        assert server.complete(bystander()).token_ids == alone(V2_36, bystander())
    assert (mistake.status, failed.status) == (400, 500)
    assert "by its repetition_penalty" in mistake.error["message"]
    assert failed.error["message"] == "Internal server error"  # as the start-up line says
    assert streamed.error
    assert any("Rust front end" in line for line in checks.unguarded(server.trace))
    assert "Rust front end" in server.log.read_text()
