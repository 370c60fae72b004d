"""How a failed request ends on each of vLLM's routes, as the `openai` client meets it."""

import json
import time

import openai
import pytest

from tests.real_vllm import checkpoints
from tests.real_vllm.checkpoints import tokenizer
from tests.real_vllm.rig import PATIENCE, V1_17, V2_36
from tests.real_vllm.servers import Server
from tests.real_vllm.traffic import planted, victim

OVERFLOW = {"temperature": 1, "repetition_penalty": 1e-45}
PROMPT = (
    "abcdefghijklmnopqrstuvwxyz ABCDEFGHIJKLMNOPQRSTUVWXYZ"  # enough ids that one logit is positive
)
CHAT = [{"role": "user", "content": PROMPT}]
IDS = tokenizer().encode(PROMPT).ids
# A body for each route that samples with the caller's parameters.
SAMPLING = {
    "/v1/completions": {"prompt": PROMPT, **OVERFLOW},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 4, **OVERFLOW},
    "/v1/chat/completions/batch": {"messages": [CHAT, CHAT], "max_tokens": 4, **OVERFLOW},
    "/v1/responses": {"input": PROMPT, "max_output_tokens": 4, **OVERFLOW},
    "/inference/v1/generate": {"token_ids": IDS, "sampling_params": OVERFLOW},
    "/invocations": {"prompt": PROMPT, **OVERFLOW},
}
# The other routes that take a POST. A new one must be put here, or above.
OTHERS = (
    *("/tokenize", "/detokenize", "/render", "/derender", "/cancel", "/count_tokens"),
    *("/ping", "/abort_requests", "scaling_elastic_ep", "scale_elastic_ep"),
    # These run a model, with no such parameter.
    *("/v1/messages", "/generative_scoring", "/v1/decisions", "/v1/systemone"),
)


def with_every_route(runner, folder, policy, **options):
    variables = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    options |= {"enable_scale_out": True} if runner == V2_36 else {}
    return Server(runner, folder, policy, environment=variables, served_model_name="m", **options)


@pytest.fixture(
    scope="module", params=[pytest.param(V1_17, marks=pytest.mark.wide), V2_36], ids=str
)
def server(request, tmp_path_factory):
    with with_every_route(request.param, tmp_path_factory.mktemp("server"), "drop") as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}", api_key="unused") as client:
        yield client


def post(client, path, body, ticket):
    options = {"headers": {"X-Request-Id": ticket}}
    kind = {"stream": True, "stream_cls": openai.Stream[object]} if body.get("stream") else {}
    answer = client.post(path, body={"model": "m", **body}, cast_to=object, options=options, **kind)
    return list(answer) if kind else answer


def incidents(server, name):
    return json.loads(server.trace.explain("--json", "--request", name))["incidents"]


def test_every_route_answers_a_callers_mistake_with_400_and_is_not_retried(server, client):
    routes = client.get("/openapi.json", cast_to=object)["paths"]
    posted = {path for path, methods in routes.items() if "post" in methods}
    assert {path for path in posted - SAMPLING.keys() if not path.endswith(OTHERS)} == set()
    for number, path in enumerate(posted & SAMPLING.keys()):
        with pytest.raises(openai.BadRequestError) as caught:
            post(client, path, SAMPLING[path], f"ticket-{number}")
        assert (path, caught.value.param) == (path, "repetition_penalty")
        name = caught.value.body["request_id"] if "responses" in path else f"ticket-{number}"
        assert len(incidents(server, name)) in ((1, 2) if "batch" in path else (1,)), path


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/responses"])
def test_a_stream_ends_in_an_error_event(server, client, path):
    with pytest.raises(openai.APIError, match="by its repetition_penalty") as caught:
        post(client, path, SAMPLING[path] | {"stream": True}, f"streamed{path.replace('/', '.')}")
    assert caught.value.body["code"] == 400 and incidents(server, caught.value.body["request_id"])


def test_a_background_response_fails_and_its_stream_ends(server, client):
    body = SAMPLING["/v1/responses"] | {"background": True}
    name, deadline = post(client, "/v1/responses", body, "background")["id"], time.time() + PATIENCE
    while (status := client.get(f"/v1/responses/{name}", cast_to=object)["status"]) == "queued":
        assert time.time() < deadline
        time.sleep(0.2)
    assert (status, len(incidents(server, name))) == ("failed", 1)
    with pytest.raises(openai.APIError, match="by its repetition_penalty"):
        post(client, "/v1/responses", body | {"stream": True}, "background-stream")


def test_masks_that_contradict_each_other_are_both_named(client):
    masks = {"allowed_token_ids": [tokenizer().token_to_id("no")], "bad_words": ["no"]}
    with pytest.raises(openai.BadRequestError, match="by its bad_words, allowed_token_ids"):
        post(client, "/v1/chat/completions", {"messages": CHAT, **masks}, "masks")


def test_the_servers_own_fault_is_a_500_with_an_id_and_is_retried(server, client):
    with pytest.raises(openai.InternalServerError) as caught:
        post(client, "/v1/completions", planted("logits", "nan"), "order-42")
    assert caught.value.body["request_id"] == "cmpl-order-42"
    assert (len(incidents(server, "order-42")), incidents(server, "order")) == (3, [])
    assert post(client, "/v1/completions", {"prompt": "a", "max_tokens": 2}, "clean")["choices"]


def test_a_healed_stream_has_each_undisturbed_token_once(server):
    undisturbed = server.complete(victim(stream=True))
    healed = server.complete(faulty := planted("logits", "nan", once=True, stream=True))
    assert (healed.token_ids, healed.error) == (undisturbed.token_ids, None)
    assert [each["outcome"] for each in incidents(server, faulty["request_id"])] == ["recovered"]


@pytest.mark.wide
@pytest.mark.parametrize("runner", [V1_17, V2_36])
def test_stock_vllm_answers_the_same_faults_with_status_200(runner, tmp_path):
    with with_every_route(runner, tmp_path, None) as stock:
        offered = stock.post("/openapi.json", None)[1]["paths"].keys() & SAMPLING.keys()
        assert {stock.post(path, {"model": "m", **SAMPLING[path]})[0] for path in offered} == {200}
        broken = stock.complete(planted("logits", "nan", once=True, stream=True))
        assert broken.error is None and broken.token_ids != stock.complete(victim()).token_ids


@pytest.mark.wide
@pytest.mark.parametrize("runner", [V1_17, V2_36])
@pytest.mark.parametrize("policy", [None, "drop"])
def test_anthropics_route_reports_a_broken_model(runner, policy, tmp_path):
    """No parameter of this route can make a fault."""
    model = checkpoints.deep_with_nan("model.layers.1.mlp.down_proj.weight")
    body = {"model": "m", "messages": CHAT, "max_tokens": 4}
    with with_every_route(runner, tmp_path, policy, model=model) as server:
        status, answer = server.post("/v1/messages", body)
        with server._open("/v1/messages", body | {"stream": True}) as stream:
            last = json.loads([line for line in stream if b"{" in line][-1].removeprefix(b"data: "))
    if policy is None:
        assert (status, last["type"]) == (200, "message_stop")
    else:
        assert (status, answer["type"], last["type"]) == (500, "error", "error")
        assert all("nan_logits" in each["error"]["message"] for each in (answer, last))
