"""`/health` fails while a server is broken for everyone, and for nothing that a client can send."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.real_vllm import checkpoints, checks
from tests.real_vllm.rig import PATIENCE, V1_17, V2_36
from tests.real_vllm.servers import Server
from tests.real_vllm.traffic import bystander, victim

NAN_TOKEN = 307
WITH_RPC = {"VLLM_SERVER_DEV_MODE": "1", "CPU_RIG_WHOLE_PAGES": "1"}


def broken_model():
    return checkpoints.deep_with_nan("model.layers.1.mlp.down_proj.weight")


def load_weights(server, path):
    body = {"method": "reload_weights", "kwargs": {"weights_path": path}}
    with server._open("/collective_rpc", body) as response:
        assert response.status == 200, response.read()


def wait_for_health(server, is_healthy):
    deadline = time.monotonic() + PATIENCE
    while server.healthy() != is_healthy:
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize("runner", [pytest.param(V1_17, marks=pytest.mark.wide), V2_36])
def test_health_follows_the_weights_and_not_the_prompts(tmp_path, runner):
    sound = checkpoints.deep_with_nan("model.embed_tokens.weight", NAN_TOKEN)
    with Server(runner, tmp_path, "drop", environment=WITH_RPC, model=sound) as server:
        with ThreadPoolExecutor() as pool:
            storm = [victim(prompt=[400 + n, NAN_TOKEN]) for n in range(10)]
            replies = [pool.submit(server.complete, each) for each in storm]
            while not all(each.done() for each in replies):
                assert server.healthy()
        assert [each.result().status for each in replies] == [500] * len(storm)
        assert all(server.healthy() for _ in range(5))
        expected = server.complete(bystander(max_tokens=2)).token_ids
        assert server.trace.records("server_health") == []

        load_weights(server, broken_model())
        assert server.health() == 503  # before any client has met them
        assert server.complete(bystander(max_tokens=2)).status == 500

        load_weights(server, sound)
        wait_for_health(server, True)
        assert server.complete(bystander(max_tokens=2)).token_ids == expected
        # Our own prompts are no requests and no incidents.
        server.wait_for_metric("vllm:request_success_total", len(storm) + 3)
    causes = [each["cause"] for each in server.trace.incidents()]
    assert sorted(causes) == ["broken_weight"] * 3 + ["nan_logits"] * (len(storm) + 1)
    assert [each["healthy"] for each in server.trace.records("server_health")] == [False, True]
    assert "/health answered 503" in server.trace.explain()
    checks.assert_guard_is_sound(server.trace)


@pytest.mark.wide
@pytest.mark.parametrize("policy", [None, "drop"])
def test_a_broken_embedding_server_is_healthy_only_without_the_guard(tmp_path, policy):
    options = {"model": broken_model(), "runner": "pooling", "convert": "embed"}
    with Server(V2_36, tmp_path, policy, **options) as server:
        with server._open("/v1/embeddings", {"input": "a text"}) as response:
            assert b"nan_logits" in response.read() or not policy
        wait_for_health(server, not policy)


@pytest.mark.wide
@pytest.mark.parametrize(("policy", "status"), [(None, 200), ("assert", 200), ("drop", 503)])
def test_a_server_that_loads_a_broken_checkpoint_is_never_ready(tmp_path, policy, status):
    """The first call of `/health` ends its start. Our prompts must not stop it under `assert`."""
    with Server(V2_36, tmp_path, policy, model=broken_model()) as server:
        assert len(server.trace.records("server_health")) == (status == 503)
        assert server.health() == status
