"""Sends one of the soak's calls, and hangs up on it if that is its lot."""

from dataclasses import dataclass, field

from tests.support.client import CUT_OFF, TIMED_OUT, fetch, messages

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
    body = {**call.body, **asked, "request_id": call.name}
    is_stream, patience = call.body["stream"], call.hang_up_after
    is_impatient = patience is not None and not is_stream
    timeout = max(patience / 100, 0.001) if is_impatient else PATIENCE
    try:
        with fetch(port, path, body, timeout=timeout) as response:
            for number, part in enumerate(messages(response)):
                reply.add(part)
                if is_stream and number == patience and reply.end is None:
                    reply.end = "hung up"
                    break
    except CUT_OFF as error:
        has_hung_up = is_impatient and isinstance(error, TIMED_OUT)
        reply.end = "hung up" if has_hung_up else type(error).__name__
    return reply
