"""A real server process, through the official `openai` client and the generated gRPC stub."""

import json

import grpc
import openai
import pytest
from smg_grpc_proto import vllm_engine_pb2 as messages
from smg_grpc_proto import vllm_engine_pb2_grpc as service

from tests.support.client import fetch
from tests.support.engine import BYSTANDER, TRIGGER, generate, new_engine, server
from tests.support.wrapped import wait_until

# The client marks plain completions as deprecated; vLLM and this engine serve them.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 24}
CHAT = [{"role": "user", "content": "Hello"}]
LONG = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}
SEQUENCES, QUEUED = 2, 30
IDLE = {"requests": 0, "blocks_in_use": 0, "preemptions": 0}


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    flags = ["--served-model-name", "tiny", "--draft-model", model, "--grpc-port", 0]
    flags += ["--max-num-seqs", SEQUENCES, "--max-queued-requests", QUEUED]
    with server(model, tmp_path_factory.mktemp("server"), *flags) as running:
        yield running
    assert running.process.returncode == 0
    assert "Traceback" not in running.log.read_text()


@pytest.fixture(autouse=True)
def nothing_is_left_behind(served):
    yield
    wait_until(lambda: served.health() == IDLE)


@pytest.fixture(scope="module")
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def stub(served):
    with grpc.insecure_channel(f"127.0.0.1:{served.grpc_port}") as channel:
        yield service.VllmEngineStub(channel)


@pytest.fixture(scope="module")
def expected(model):
    return generate(new_engine(model), BYSTANDER)[0]


def test_the_model_is_listed_by_its_served_name(client):
    assert [model.id for model in client.models.list()] == ["tiny"]


def test_a_completion_is_the_same_whole_and_streamed(client, expected):
    options = {"prompt": BYSTANDER["prompt"], "logprobs": 2, **GREEDY}
    whole = client.completions.create(**options, extra_headers={"X-Request-Id": "mine"})
    *chunks, last = client.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    (choice,) = whole.choices
    assert choice.text == "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    assert (whole.id, choice.finish_reason) == ("cmpl-mine", "length")
    assert len(choice.logprobs.token_logprobs) == last.usage.completion_tokens == 24
    assert whole.usage.completion_tokens_details.accepted_prediction_tokens > 0


def test_a_chat_is_the_same_whole_and_streamed(client):
    options = {"messages": CHAT, "logprobs": True, "top_logprobs": 3, **GREEDY}
    whole = client.chat.completions.create(**options).choices[0]
    with client.chat.completions.stream(**options) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
        role = stream.current_completion_snapshot.choices[0].message.role
    assert (role, "".join(deltas)) == (whole.message.role, whole.message.content)
    assert [len(entry.top_logprobs) for entry in whole.logprobs.content] == [3] * 24


def test_a_response_format_is_kept(client):
    schema = {"name": "answer", "schema": {"enum": [{"ok": True}, {"ok": False}]}}
    reply = client.chat.completions.create(
        model="tiny", messages=CHAT, response_format={"type": "json_schema", "json_schema": schema}
    )
    assert json.loads(reply.choices[0].message.content) in schema["schema"]["enum"]


def test_several_prompts_get_n_choices_each(client):
    reply = client.completions.create(model="tiny", prompt=[[5, 6], [7]], n=2, seed=1)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in reply.choices}) == 4
    assert reply.usage.prompt_tokens == 3


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"prompt": [1, 1000]}, 400, "prompt: token id 1000 is outside the vocabulary [0, 1000)"),
        ({"prompt": [-1]}, 400, "token id -1"),
        ({"prompt": [2**70]}, 400, "outside the vocabulary"),
        ({"prompt": ""}, 400, "the prompt is empty"),
        ({"prompt": []}, 400, "the prompt is empty"),
        ({"prompt": [1.5]}, 400, "prompt: give text"),
        ({"prompt": None}, 400, "prompt: Field required"),
        ({"prompt": "\ud800"}, 400, "not valid Unicode"),
        ({"prompt": [5] * 500}, 400, "context of 512 tokens"),
        ({"model": "other"}, 404, "no model 'other'"),
        ({"prompt": "a" * (2 << 20)}, 413, "the body is over"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"top_p": 0}, 400, "top_p"),
        ({"min_tokens": 17}, 400, "min_tokens (17) exceeds max_tokens (16)"),
        ({"logit_bias": {"1000": 1}}, 400, "logit_bias: token id 1000"),
        ({"allowed_token_ids": [-5]}, 400, "allowed_token_ids: token id -5"),
        ({"stop_token_ids": [1000]}, 400, "stop_token_ids: token id 1000"),
        ({"structured_outputs": {"regex": "("}}, 400, "structured_outputs"),
        ({"structured_outputs": {"json": "{"}}, 400, "structured_outputs"),
        ({"structured_outputs": {"choice": ["\ud800"]}}, 400, "structured_outputs"),
        ({"structured_outputs": {"json": {"$ref": "#"}}}, 400, "structured_outputs"),
        ({"structured_outputs": {"regex": "(a{1000}){1000}"}}, 400, "structured_outputs"),
        ({"structured_outputs": {"choice": [*map(str, range(50_000))]}}, 400, "structured_outputs"),
        ({"structured_outputs": {}}, 400, "exactly one of"),
        ({"echo": True}, 400, "echo: not supported"),
        ({"request_id": "\ud800"}, 400, "request_id"),
        ({"n": SEQUENCES + QUEUED + 1}, 429, "the queue is full"),
    ],
)
def test_bad_input_is_refused_with_its_cause(served, body, status, cause):
    answer = served.complete({"prompt": "a"} | body)
    assert answer.status == status
    assert cause in answer.error


@pytest.mark.parametrize("body", [b"{", b"[]", b"\xff", b"[" * 5000])
def test_a_body_that_is_no_json_object_is_refused(served, body):
    with fetch(served.port, "/v1/chat/completions", body) as refused:
        assert refused.status == 400
        assert "JSON" in json.load(refused)["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_with_no_token_to_sample_gets_an_error(client, stream):
    with pytest.raises(openai.APIError, match="masked every logit"):
        list(client.completions.create(model="tiny", prompt="", stream=stream, extra_body=TRIGGER))


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_its_requests(served, stream):
    with served._connect() as connection:
        body = LONG | {"n": SEQUENCES + QUEUED, "stream": stream}
        connection.request("POST", "/v1/completions", json.dumps(body))
        wait_until(lambda: served.health()["requests"])
        assert served.complete(body).status == 429
    counts = set()
    wait_until(lambda: counts.add(count := served.health()["requests"]) or not count)
    assert len(counts) < 6  # left to run, they would finish two by two


def test_grpc_generates_the_same_tokens(stub, expected):
    params = {"temperature": 0, "max_tokens": 24, "ignore_eos": True, "logprobs": 1}
    tokenized = {"input_ids": expected.request.prompt}
    *chunks, last = stub.Generate(
        messages.GenerateRequest(tokenized=tokenized, sampling_params=params, stream=True)
    )
    (whole,) = stub.Generate(
        messages.GenerateRequest(text=BYSTANDER["prompt"], sampling_params=params)
    )
    assert [token for each in chunks for token in each.chunk.token_ids] == expected.token_ids
    assert list(whole.complete.output_ids) == list(last.complete.output_ids) == expected.token_ids
    assert len(whole.complete.output_logprobs.top_logprobs) == 24
    assert stub.HealthCheck(messages.HealthCheckRequest()).healthy


def test_grpc_abort_ends_a_request(stub):
    params = {"max_tokens": 500, "ignore_eos": True, "n": 16}
    responses = stub.Generate(
        messages.GenerateRequest(request_id="mine", text="a", sampling_params=params, stream=True)
    )
    next(responses)
    stub.Abort(messages.AbortRequest(request_ids=["mine", "unknown"]))
    assert list(responses)[-1].complete.finish_reason == "abort"


def test_grpc_reports_a_failed_request(stub):
    params = {"min_tokens": 10, "max_tokens": 16, "choice": {"choices": ["yes", "no"]}}
    (response,) = stub.Generate(messages.GenerateRequest(text="a", sampling_params=params))
    assert response.complete.finish_reason == "error"
    assert "masked every logit" in response.complete.matched_stop_str


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tokenized": {"input_ids": [1000]}}, "token id 1000 is outside"),
        ({}, "the prompt is empty"),
        ({"text": "a", "sampling_params": {"grammar": "x"}}, "grammar: not supported"),
    ],
)
def test_grpc_refuses_bad_input_with_its_cause(stub, fields, cause):
    with pytest.raises(grpc.RpcError) as refused:
        list(stub.Generate(messages.GenerateRequest(**fields)))
    assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in refused.value.details()
