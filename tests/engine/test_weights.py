"""The built-in engine's weights are checked as it starts, and its health checks follow them."""

import grpc
import pytest
import torch
from smg_grpc_proto import vllm_engine_pb2 as messages
from smg_grpc_proto import vllm_engine_pb2_grpc as service

from tests.faults.models import with_edit
from tests.support.client import fetch
from tests.support.engine import BYSTANDER, generate, guarded, new_engine, server, write_tiny_model
from tests.support.wrapped import stored

KEYS = "model.layers.1.self_attn.k_proj.weight"


def filled(folder, name, value, rows=slice(None)):
    model = write_tiny_model(folder / "model")
    return with_edit(model, lambda weights: weights[name][rows].fill_(value))


def broken(folder):
    assert stored(folder, "probe_error") == []
    records = stored(folder, "weight_broken")
    return [each["weight"] for each in records if each["request_id"] is None]


def test_a_nan_in_the_checkpoint_is_named_before_any_request(tmp_path):
    with guarded(tmp_path, "drop") as guard:
        guard(new_engine(filled(tmp_path, KEYS, torch.nan, 3)))
    place = {"parameter": KEYS.removeprefix("model."), "layer": 1}
    assert broken(tmp_path) == [place | {"defect": "non_finite", "count": 1, "after": "load"}]


def test_a_pruned_matrix_is_no_fault(tmp_path):
    with guarded(tmp_path, "drop") as guard:
        (output,) = generate(guard(new_engine(filled(tmp_path, KEYS, 0))), BYSTANDER)
    assert (output.finish_reason, broken(tmp_path)) == ("length", [])


@pytest.mark.parametrize("name", ["lm_head.weight", "model.embed_tokens.weight"])
def test_a_head_or_embedding_of_zeros_gives_junk_only_without_the_guard(tmp_path, loop, name):
    engine = new_engine(filled(tmp_path, name, 0), **loop)
    (junk,) = generate(engine, BYSTANDER)
    assert (junk.finish_reason, set(junk.token_ids)) == ("length", {0})
    with guarded(tmp_path, "drop") as guard:
        (output,) = generate(guard(engine), BYSTANDER)
    assert (output.finish_reason, output.token_ids) == ("error", [])
    assert [each["parameter"] for each in broken(tmp_path)] == [name.removeprefix("model.")]
    assert engine.scheduler.pool.num_free == engine.scheduler.pool.num_blocks


@pytest.mark.parametrize(
    ("policy", "name", "is_healthy"),
    [
        ("drop", KEYS, False),
        pytest.param(None, KEYS, True, marks=pytest.mark.wide),
        ("drop", "model.embed_tokens.weight", True),  # only prompts with this id are harmed
    ],
)
def test_health_fails_only_if_every_request_would(tmp_path, policy, name, is_healthy):
    model = filled(tmp_path, name, torch.nan, 7)
    with server(model, tmp_path, "--grpc-port", 0, policy=policy) as served:
        assert fetch(served.port, "/health").status == (200 if is_healthy else 503)
        assert served.complete(BYSTANDER | {"prompt": [7, 8]}).status == 500
        with grpc.insecure_channel(f"127.0.0.1:{served.grpc_port}") as channel:
            reply = service.VllmEngineStub(channel).HealthCheck(messages.HealthCheckRequest())
        assert reply.healthy == is_healthy
    assert len(stored(tmp_path, "request_outcome")) == bool(policy)  # the trials leave none
