"""Replay's parts, and its dealings with servers that misbehave."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.traces import FIXTURE, call, described, hop, jsonl, tokensan
from tokensan.cli.replay.bodies import rebuild, shrink
from tokensan.cli.replay.client import Result, Server, judge

CHOICE = {"choice": ["yes", "no"]}
REQUEST = described(constraints=["structured_outputs"], min_tokens=10, seed=0, top_p=0.9) | {
    "model": "/models/m",
    "prompt_token_ids": [1, 2, 3, 4],
    "constraint_values": {"structured_outputs": CHOICE},
}


def test_the_request_is_rebuilt_from_sampling_fields_alone():
    odd = {"parameters": {"seed": 0, "kv_transfer_params": 1}, "constraints": ["new_kind"]}
    body, lost = rebuild(REQUEST | odd)
    assert body == {"prompt": [1, 2, 3, 4], "seed": 0, "structured_outputs": CHOICE}
    assert lost == ["kv_transfer_params", "new_kind"]


def test_shrinking_also_removes_what_only_a_removed_field_needed():
    def is_faulty(body):
        valid = "max_tokens" in body or "min_tokens" not in body
        return valid and "bad_words" in body and 6 in body["prompt"]

    body = {"model": "m", "prompt": list(range(9)), "max_tokens": 99, "min_tokens": 50}
    smallest = shrink(body | {"bad_words": ["no"]}, is_faulty)
    assert smallest == {"model": "m", "prompt": [6], "bad_words": ["no"]}


def event(**message):
    return f"data: {json.dumps(message)}\n".encode()


@pytest.mark.parametrize(
    ("status", "lines", "result"),
    [
        (500, [b"Internal Server Error"], Result.FAULT),
        (200, [event(choices=[{}]), event(error={"code": 500}), b"data: [DONE]"], Result.FAULT),
        (200, [event(choices=[{"finish_reason": "error"}])], Result.FAULT),
        (200, [event(choices=[{"finish_reason": "stop"}]), b"data: [DONE]"], Result.CLEAN),
        (200, [b'{"choices":\n', b'[{"finish_reason": "length"}]}'], Result.CLEAN),
        (200, [event(error={"code": 400, "message": "too long"})], Result.REFUSED),
        (400, [b'{"error": {"message": "too long"}}'], Result.REFUSED),
        (502, [b"<html>"], Result.REFUSED),
        (200, [event(choices=[{}])], Result.REFUSED),
    ],
)
def test_an_answer_is_judged(status, lines, result):
    assert judge(status, lines).result is result


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/completions"])
def test_any_of_a_server_s_usual_urls_will_do(ending):
    assert Server(f"http://127.0.0.1:1/llm{ending}").url == "http://127.0.0.1:1/llm"


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(*self.server.script[self.path])

    def do_POST(self):
        self.server.posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.script.update(self.server.afterwards)
        self.do_GET()

    def answer(self, status, body=None):
        if self.headers["Authorization"] != self.server.authorization:
            status = 401
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.script = {
            "/health": (200,),
            "/v1/models": (200, {"data": [{"id": "other"}, {"id": "m", "root": "/models/m"}]}),
            "/v1/completions": (500, {"error": {"message": "\x1b[2J"}}),
        }
        server.posted, server.afterwards, server.authorization = [], {}, None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def replay(server, *flags, records=None):
    url = f"http://127.0.0.1:{server.server_port}"
    return tokensan("replay", "-", "--url", url, *flags, stdin=jsonl(records or [REQUEST, hop()]))


def test_the_served_name_and_the_key_are_used_and_the_answer_stays_text(server):
    server.authorization = "Bearer key"
    assert "give its key with --api-key" in replay(server).stderr
    result = replay(server, "--api-key", "key", "--check")
    assert result.exit_code == 1 and r"still healthy (status 500: \x1b[2J)" in result.stdout
    assert [body["model"] for body in server.posted] == ["m"]


def test_a_server_that_goes_down_is_sent_nothing_more(server):
    server.afterwards = {"/health": (503,)}
    result = replay(server, "--shrink")
    assert result.exit_code == 2 and "the server went down" in result.stdout
    assert "is not healthy; nothing was sent" in replay(server).stderr
    assert len(server.posted) == 1


def test_a_redirect_is_not_followed(server):
    server.script["/v1/completions"] = (307,)
    result = replay(server)
    assert result.exit_code == 2 and "did not run the request (status 307)" in result.stderr


def test_a_server_that_is_gone_is_named(server):
    server.shutdown()
    server.server_close()
    assert "cannot reach http://127.0.0.1:" in replay(server).stderr


@pytest.mark.parametrize(
    ("records", "flags", "message"),
    [
        ([described(), hop()], (), "TOKENSAN_RECORD_IDS=1"),
        ([call()], (), "belong to no request"),
        (None, ("--request", "x"), "no incident for request x"),
    ],
)
def test_a_trace_with_nothing_to_send_says_why(server, records, flags, message):
    result = replay(server, *flags, records=records)
    assert (result.exit_code, server.posted) == (2, []) and message in result.stderr


@pytest.mark.parametrize("flags", [(), ("--url", "127.0.0.1:8000")])
def test_there_is_no_default_address_or_scheme(flags):
    result = tokensan("replay", FIXTURE, *flags)
    assert result.exit_code == 2 and "--url" in result.stderr
