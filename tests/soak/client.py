"""Sends one of the soak's calls, and hangs up on it if that is its lot."""

import contextlib
import http.client
import json
import select
from dataclasses import dataclass, field

PATIENCE = 120  # seconds of silence that count as a stall


@dataclass
class Reply:
    end: str | None = None  # a finish reason, "failed", "hung up", or what went wrong
    error: str = ""
    token_ids: list[int] = field(default_factory=list)
    usage: dict | None = None

    def add(self, part):
        if "error" in part:
            self.end, self.error = "failed", part["error"]["message"]
            return
        self.usage = part["usage"] or self.usage
        for choice in part["choices"]:
            self.token_ids += choice["token_ids"]
            self.end = choice["finish_reason"]


def send(port, call):
    reply = Reply()
    path = "/v1/chat/completions" if call.is_chat else "/v1/completions"
    asked = {"return_token_ids": True, "stream_options": {"include_usage": True}}
    body = json.dumps({**call.body, **asked, "request_id": call.name})
    connection = http.client.HTTPConnection("127.0.0.1", port, PATIENCE)
    try:
        with contextlib.closing(connection):
            connection.request("POST", path, body, {"Content-Type": "application/json"})
            _read(connection, call, reply)
    except (OSError, http.client.HTTPException) as error:
        reply.end = type(error).__name__
    return reply


def _read(connection, call, reply):
    is_stream, patience = call.body["stream"], call.hang_up_after
    is_impatient = patience is not None and not is_stream
    if is_impatient and not select.select([connection.sock], [], [], patience / 100)[0]:
        reply.end = "hung up"
        return
    with connection.getresponse() as response:
        lines = (line.removeprefix(b"data: ") for line in response)
        for number, line in enumerate(line for line in lines if line.startswith(b"{")):
            reply.add(json.loads(line))
            if is_stream and number == patience and reply.end is None:
                reply.end = "hung up"
                return
