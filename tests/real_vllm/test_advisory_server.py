"""PYSEC-2026-3542 against real vLLM 0.17.1 servers: stock, traced and guarded."""

import subprocess

import pytest

from tests.real_vllm import checks
from tests.real_vllm.checkpoints import ADVISORY_VOCAB
from tests.real_vllm.rig import V1_17
from tests.real_vllm.servers import GrpcServer, Server
from tests.real_vllm.traffic import bystander, long_bystander, trigger_a, trigger_b
from tests.support.rigs import CHECKOUT

ADVISORY = {"drafter": "draft_model", "vocab": ADVISORY_VOCAB}
CHAIN = [
    ("sample_recovered_tokens_return", 151936),
    ("prepare_next_token_ids_padded", -1),
    ("set_inputs_first_pass", -1),
    ("embed_input_ids_out_of_range", -1),
]


@pytest.mark.wide
def test_one_request_stops_a_stock_server_with_exit_status_0(tmp_path):
    with Server(V1_17, tmp_path, **ADVISORY) as server:
        streamed, faulty = server.complete_beside(long_bystander(), trigger_a())
        assert (faulty.status, streamed.error["code"]) == (500, 500)
        assert server.exit_status() == 0
    assert "IndexError" in server.log.read_text()


def test_trace_records_the_advisory_chain_and_run_exits_70(tmp_path):
    faulty = trigger_a()
    spawn = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # what `vllm serve` does by default
    with Server(V1_17, tmp_path, "trace", environment=spawn, **ADVISORY) as server:
        assert server.complete(faulty).status == 500
        assert server.exit_status() == 70

    (incident,) = server.trace.incidents()
    # The next step was already queued, and follows the -1 into the target as the engine goes down.
    step = incident["hops"][0]["step"]
    hops = [(hop["event"], hop["value"]) for hop in incident["hops"] if hop["step"] == step]
    assert hops == [("logits_row_broken", None), *CHAIN]
    assert faulty["request_id"] in incident["request_id"]
    assert (incident["value"], incident["origin"]) == (151936, "sample_recovered_tokens_return")
    assert (incident["cause"], incident["outcome"]) == ("all_masked_logits", "engine_stopped")
    assert "token id 151936" in server.log.read_text(), "`run` ends without its report"


def assert_contained(server, faulty, path="/v1/completions"):
    """Gives the bystander's tokens."""
    streamed, failed = server.complete_beside(long_bystander(), faulty, path)

    assert failed.status == (200 if faulty.get("stream") else 400)
    assert failed.error["code"] == 400
    assert (streamed.error, streamed.finish_reason) == (None, "length")
    assert failed.ended_at < streamed.ended_at, "the two requests did not overlap"
    assert server.complete(bystander()).finish_reason == "length"
    server.wait_for_metric("vllm:kv_cache_usage_perc", 0)
    incidents = server.trace.incidents(faulty["request_id"])
    assert {incident["cause"] for incident in incidents} == {"all_masked_logits"}
    assert server.trace.incidents("bystander") == []
    checks.assert_guard_is_sound(server.trace)
    return streamed.token_ids


class TestDropOverHttp:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("server")
        with Server(V1_17, folder, "drop", drafter="draft_model") as server:
            yield server

    @pytest.mark.parametrize("fields", [{}, {"stream": True}, {"n": 2}, {"logprobs": 1}], ids=str)
    def test_trigger_a_fails_alone(self, server, alone, fields):
        faulty = trigger_a(**fields)
        assert assert_contained(server, faulty) == alone(V1_17, long_bystander())
        assert faulty["request_id"] in server.trace.explain()

    def test_trigger_b_fails_alone_in_a_chat(self, server, alone):
        faulty = trigger_b()
        faulty["messages"] = [{"role": "user", "content": faulty.pop("prompt")}]
        tokens = assert_contained(server, faulty, "/v1/chat/completions")
        assert tokens == alone(V1_17, long_bystander())


@pytest.mark.wide  # test_packaging.py installs from a git URL too.
def test_an_install_from_a_git_url_guards_a_bfloat16_server(tmp_path):
    installed = tmp_path / "installed"
    pip = [V1_17.rig.program("python"), "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", installed, f"git+{CHECKOUT.as_uri()}"], check=True)
    # First on the path, so it hides the rig's own tokensan.
    environment = {"PYTHONPATH": str(installed)}
    options = {"drafter": "draft_model", "dtype": "bfloat16"}
    with Server(V1_17, tmp_path, "drop", environment=environment, **options) as server:
        assert_contained(server, trigger_a())
        assert_contained(server, trigger_a(stream=True))
    assert list(installed.glob("tokensan/probes/adapters/vllm/__pycache__/*")), (
        "another copy was imported"
    )


def overlapping_requests():
    return {
        "bystander": long_bystander(),
        "aborted": long_bystander(prompt="never mind"),
        "faulty": trigger_a(),
        "later": bystander(),
    }


@pytest.mark.wide
def test_one_request_stops_a_stock_grpc_server(tmp_path):
    with GrpcServer(V1_17, tmp_path, drafter="draft_model") as server:
        replies = server.overlap(**overlapping_requests())
    assert {replies[name]["status"] for name in ("bystander", "faulty", "later")} == {"INTERNAL"}


def test_drop_contains_it_over_grpc_beside_an_abort(tmp_path, alone):
    # This server has no metrics, so the last request needs every block: one leaked, and it waits
    # for ever. A digit is one token, a block holds 16, and vLLM keeps one block for itself.
    requests = overlapping_requests() | {"filling": bystander(prompt="7" * 250, max_tokens=2)}
    options = {"drafter": "draft_model", "num_gpu_blocks_override": 16 + 1}
    with GrpcServer(V1_17, tmp_path, "drop", **options) as server:
        replies = server.overlap(**requests)

    reasons = {name: reply["finish_reason"] for name, reply in replies.items()}
    assert reasons == {
        "bystander": "length",
        "aborted": "abort",
        "faulty": "error",
        "later": "length",
        "filling": "length",
    }
    assert replies["faulty"]["ended_at"] < replies["bystander"]["ended_at"]
    for name in ("bystander", "later"):
        assert replies[name]["token_ids"] == alone(V1_17, requests[name])
    assert checks.only_incident(server.trace, requests["faulty"])["cause"] == "all_masked_logits"
