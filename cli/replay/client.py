"""Sends a request to the server that the user named, and tells from the answer how it ended.

It follows no redirect and uses no proxy: a recorded prompt goes to that server alone.
"""

import contextlib
import http.client
import json
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tokensan.cli.replay.bodies import Body
from tokensan.tracer.text import printable

_PATIENCE_SECONDS = 300  # between two pieces of an answer
_CONNECTION_ERRORS = (OSError, http.client.HTTPException)


class ServerError(Exception):
    """The server cannot be used for a replay. The message is safe to print."""


class Result(Enum):
    FAULT = auto()  # and the server is still healthy
    CLEAN = auto()
    REFUSED = auto()
    SERVER_DOWN = auto()


class Answer(NamedTuple):
    result: Result
    detail: str  # safe to print


class Server:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        """Raises ValueError. `url` is the server's root, or ends in /v1 or /v1/completions."""
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("expected http://HOST:PORT or https://HOST")
        if parts.username:
            raise ValueError("it holds credentials; give the server's key with --api-key")
        secure = parts.scheme == "https"
        self._connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        self._address = (parts.hostname, parts.port or (443 if secure else 80))
        self._root = parts.path.rstrip("/").removesuffix("/v1/completions").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key.strip()}"
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"

    def models(self) -> dict[str, str | None]:
        """Return the served names, each with the model it stands for."""
        try:
            with self._request("/v1/models") as response:
                status, listing = response.status, _parse(response.read())
        except (*_CONNECTION_ERRORS, ValueError) as error:
            raise ServerError(printable(f"cannot reach {self.url}: {error}", 400)) from None
        if status in (401, 403):
            raise ServerError(f"{self.url} answered {status}; give its key with --api-key")
        cards = _objects(listing.get("data"))
        if status != 200 or not cards:
            raise ServerError(f"{self.url}/v1/models answered {status} and listed no model")
        return {str(card.get("id")): card.get("root") for card in cards}

    def is_healthy(self) -> bool:
        """Ask /health or, if a gateway hides that, for the list of models."""
        with contextlib.suppress(*_CONNECTION_ERRORS):
            for path in ("/health", "/v1/models"):
                with self._request(path) as response:
                    if response.status != 404:
                        return response.status == 200
        return False

    def send(self, body: Body) -> Answer:
        # A stream tells a long answer from a stall. vLLM streams no logprobs of a prompt.
        streamed = {**body, "stream": "prompt_logprobs" not in body}
        try:
            with self._request("/v1/completions", streamed) as response:
                answer = judge(response.status, response)
        except TimeoutError:
            answer = Answer(Result.FAULT, f"no answer for {_PATIENCE_SECONDS} s: it stalled")
        except _CONNECTION_ERRORS as error:
            answer = Answer(Result.REFUSED, printable(f"the connection broke: {error}"))
        if answer.result is not Result.CLEAN and not self.is_healthy():
            return Answer(Result.SERVER_DOWN, answer.detail)
        return answer

    @contextlib.contextmanager
    def _request(self, path: str, body: Body | None = None) -> Iterator[http.client.HTTPResponse]:
        connection = self._connect(*self._address, timeout=_PATIENCE_SECONDS)
        with contextlib.closing(connection):
            method, payload = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, self._root + path, payload, self._headers)
            yield connection.getresponse()


def judge(status: int, lines: Iterable[bytes]) -> Answer:
    """Tell from an answer of /v1/completions, streamed or not, how its request ended."""
    finished = None
    for message in _messages(lines):
        error = message.get("error")
        if error or status != 200:
            fields = error if isinstance(error, dict) else message
            code = fields.get("code") if status == 200 else status
            kind = "an error event" if status == 200 else f"status {status}"
            text = fields.get("message") or error
            # Another 4xx is a refusal, and a 502 or 503 is the gateway's.
            is_ours = "request_id" in fields or str(text).startswith("tokensan: ")
            is_fault = code == 500 or not isinstance(code, int) or is_ours
            detail = f"{kind}: {printable(text, 400)}" if text else kind
            return Answer(Result.FAULT if is_fault else Result.REFUSED, detail)
        for choice in _objects(message.get("choices")):
            finished = choice.get("finish_reason") or finished
            if finished == "error":
                return Answer(Result.FAULT, "finish reason error")
    if finished is None:
        return Answer(Result.REFUSED, "the answer ended with no finish reason")
    return Answer(Result.CLEAN, f"finish reason {printable(finished)}")


def _messages(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    plain = bytearray()
    for line in lines:
        if line.startswith(b"data:"):
            yield _parse(line[5:])
        else:
            plain += line
    yield _parse(plain)


def _parse(text: bytes | bytearray) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
