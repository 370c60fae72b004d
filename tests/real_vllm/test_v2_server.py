"""Real servers on the V2 runner: stock, guarded by the plugin alone, and wrapped at two ranks."""

import pytest

from tests.real_vllm import checks
from tests.real_vllm.checkpoints import SMALL_VOCAB, tokenizer
from tests.real_vllm.rig import V2_24, V2_36
from tests.real_vllm.servers import Server
from tests.real_vllm.traffic import bystander, long_bystander, planted

LENGTH = 40  # The interpreter makes a step of this runner several times slower than one of V1.


@pytest.mark.wide
def test_one_bad_id_stops_a_stock_server_with_exit_status_0(tmp_path):
    with Server(V2_36, tmp_path) as server:
        faulty = planted("sampled", SMALL_VOCAB)
        streamed, failed = server.complete_beside(long_bystander(), faulty)
        assert (failed.status, streamed.error["code"]) == (500, 500)
        assert server.exit_status() == 0
    # tokensan is installed here, but TOKENSAN_POLICY is not set.
    assert not list(tmp_path.rglob("*.jsonl"))
    assert "tokensan: " not in server.log.read_text()


@pytest.mark.wide  # test_advisory_server.py shows it on V1.
def test_run_exits_70_when_a_bad_id_stops_the_server(tmp_path):
    faulty = planted("sampled", SMALL_VOCAB)
    with Server(V2_24, tmp_path, "assert") as server:
        assert server.complete(faulty).status == 500
        assert server.exit_status() == 70
    assert "InvalidTokenError" in server.log.read_text()
    (incident,) = server.trace.incidents(faulty["request_id"])
    assert incident["value"] == SMALL_VOCAB


def counts(server):
    return {
        "errors": server.metric("vllm:request_success_total", 'finished_reason="error"'),
        "answers": server.metric("vllm:request_success_total", 'finished_reason="length"'),
        "prompt tokens": server.metric("vllm:prompt_tokens_total"),
        "output tokens": server.metric("vllm:generation_tokens_total"),
    }


def assert_contained(server, alone, faulty):
    neighbour = bystander(max_tokens=LENGTH)
    before = counts(server)
    streamed, failed = server.complete_beside(neighbour, faulty)

    assert failed.status == (200 if faulty.get("stream") else 500)
    assert failed.error["code"] == 500
    assert (streamed.error, streamed.token_ids) == (None, alone(V2_36, neighbour))
    assert failed.ended_at < streamed.ended_at, "the two requests did not overlap"
    (incident,) = server.trace.incidents(faulty["request_id"])
    assert incident["outcome"] == "request_failed"
    checks.assert_guard_is_sound(server.trace)

    server.wait_for_metric("vllm:kv_cache_usage_perc", 0)
    server.wait_for_metric("vllm:num_requests_running", 0)
    assert {name: count - before[name] for name, count in counts(server).items()} == {
        "errors": 1,
        "answers": 1,
        "prompt tokens": sum(len(tokenizer().encode(one["prompt"])) for one in (neighbour, faulty)),
        "output tokens": LENGTH + faulty["vllm_xargs"]["fault_at"],
    }
    # A failure without its scheduling events adds the machine's uptime to these.
    whole = server.metric("vllm:e2e_request_latency_seconds_sum")
    for phase in ("queue", "prefill", "decode", "inference"):
        assert 0 <= server.metric(f"vllm:request_{phase}_time_seconds_sum") <= whole


class TestPluginWithNoWrapper:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("server")
        with Server(V2_36, folder, "drop", wrapped=False, drafter="draft_model") as server:
            yield server

    @pytest.mark.parametrize(
        "faulty",
        [
            pytest.param(planted("sampled", SMALL_VOCAB, at=0), id="V-first-token"),
            pytest.param(
                planted("sampled", -1, stream=True), id="-1-streamed", marks=pytest.mark.wide
            ),
            pytest.param(
                planted("sampled", 2**40, logprobs=1), id="2^40-logprobs", marks=pytest.mark.wide
            ),
            pytest.param(planted("logits", "nan", logprobs=1, stream=True), id="nan-row"),
            pytest.param(planted("logits", "-inf"), id="masked-row", marks=pytest.mark.wide),
        ],
    )
    def test_a_fault_fails_one_request_and_the_metrics_add_up(self, server, alone, faulty):
        assert_contained(server, alone, faulty)


@pytest.mark.wide  # test_planted_faults.py has two ranks offline.
def test_a_wrapped_server_with_two_ranks_has_one_incident_for_one_fault(tmp_path, alone):
    spawn = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # what `vllm serve` does by default
    with Server(V2_36, tmp_path, "drop", environment=spawn, tensor_parallel_size=2) as server:
        assert_contained(server, alone, planted("sampled", SMALL_VOCAB))
        assert_contained(server, alone, planted("logits", "nan", stream=True))
    assert {report["rank"] for report in server.trace.records("probes_attached")} >= {0, 1}
