"""What each of SGLang's routes says of a failed request, and of a server that fails them all."""

import contextlib
import functools
import itertools
import json

import pytest

from tests.real_sglang.servers import request
from tests.real_vllm import checkpoints
from tests.support.wrapped import wait_until

NAN_TEXT, (NAN_TOKEN,) = "~", checkpoints.tokenizer().encode("~").ids
CHAT = {"messages": [{"role": "user", "content": NAN_TEXT}]}
ROUTES = {
    "/api/chat": CHAT | {"options": {"num_predict": 2, "temperature": 0}},
    "/api/generate": {"prompt": NAN_TEXT, "options": {"num_predict": 2, "temperature": 0}},
    "/v1/responses": {"input": NAN_TEXT, "max_output_tokens": 16, "temperature": 0},
    "/v1/messages": CHAT | {"max_tokens": 2, "temperature": 0},
}
CALLS = [*itertools.product(ROUTES, (False, True))]


def with_a_nan_token():
    return checkpoints.deep_with_nan("model.embed_tokens.weight", NAN_TOKEN)


def broken_model():
    return checkpoints.deep_with_nan("model.layers.1.mlp.down_proj.weight")


@pytest.fixture(scope="module")
def server(fork):
    with contextlib.closing(fork("drop", model_path=with_a_nan_token())) as started:
        yield started


def call(server, path, **fields):
    """Gives the status, and the reply or each event of its stream."""
    with server._open(path, {"model": "tiny", **ROUTES[path], **fields}) as response:
        lines = [line.removeprefix(b"data: ") for line in response if b"{" in line]
    return response.status, [json.loads(line) for line in lines]


def errors_among(events):
    bodies = (
        each["response"] if isinstance(each.get("response"), dict) else each for each in events
    )
    return [each["error"] for each in bodies if each.get("error")]


def health(server, path="/health"):
    with server._open(path) as response:
        return response.status


@pytest.mark.parametrize(("path", "stream"), CALLS)
def test_a_nan_is_the_servers_error_and_names_its_incident(server, path, stream):
    status, events = call(server, path, stream=stream)
    (error,) = errors_among(events)
    message = error if path.startswith("/api") else error["message"]
    assert status == (200 if stream else 500) and not any(each.get("done") for each in events)
    assert message.startswith("tokensan: ")
    outcomes = functools.partial(server.trace.records, "request_outcome")
    wait_until(lambda: any(each["request_id"] in message for each in outcomes()))


@pytest.mark.wide
def test_stock_routes_take_a_nan_for_a_success(start):
    stock = start(model_path=with_a_nan_token())
    for path, stream in CALLS:
        status, events = call(stock, path, stream=stream)
        assert status == 200 and errors_among(events) == []


def test_health_follows_the_weights_and_not_the_prompts(start):
    server = start("drop", model_path=with_a_nan_token(), admin_api_key="test")

    def administer(path, **body):
        with server._open(path, body, Authorization="Bearer test") as reply:
            return reply.status == 200

    def load(path):
        assert administer("/update_weights_from_disk", model_path=path, flush_cache=False)

    # The last one poses as a request of ours, which would leave no incident.
    storm = [request(prompt=[400 + number, NAN_TOKEN]) for number in range(4)]
    storm[-1]["rid"] = "tokensan-health-0"
    assert [each.status for each in server.run(*storm)] == [500] * len(storm)
    assert health(server) == 200 and server.trace.records("server_health") == []

    # No trial is sent while memory is released, and they must go on afterwards.
    wait_until(lambda: administer("/release_memory_occupation", tags=["kv_cache"]))
    assert administer("/resume_memory_occupation", tags=["kv_cache"])
    load(broken_model())
    wait_until(lambda: health(server) == 503)  # with no client: SGLang's own check fails
    assert health(server, "/health_generate") == 503
    load(with_a_nan_token())
    wait_until(lambda: health(server) == 200)
    assert [each["healthy"] for each in server.trace.records("server_health")] == [False, True]
    causes = [each["cause"] for each in server.trace.incidents()]
    assert sorted(causes) == ["broken_weight"] * 3 + ["nan_logits"] * len(storm)
    assert server.trace.records("probe_error") == []


@pytest.mark.wide
@pytest.mark.parametrize("policy", [None, "drop"])
def test_a_broken_embedding_server_is_healthy_only_without_the_guard(start, policy):
    server = start(policy, model_path=broken_model(), is_embedding=True)
    status, _ = server.post("/v1/embeddings", {"model": "tiny", "input": "a text"})
    assert status == (500 if policy else 200)
    wait_until(lambda: health(server) == (503 if policy else 200))
