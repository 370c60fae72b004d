"""A `tokensan serve` process on this machine, and a client for it."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

TOKENSAN = (sys.executable, "-m", "tokensan.cli")
TIMEOUT = 300

# An ordinary request. Once the grammar has its word it allows only EOS, which min_tokens forbids.
TRIGGER: dict[str, Any] = {
    "prompt": "Is the sky blue? Answer yes or no:",
    "temperature": 1.0,
    "seed": 0,
    "min_tokens": 10,
    "max_tokens": 16,
    "structured_outputs": {"choice": ["yes", "no"]},
}


@dataclass
class Answer:
    status: int | None = None  # of the response, or of an error event in its stream
    id: str | None = None
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None

    def add(self, part: dict[str, Any]) -> None:
        if "error" in part:
            self.status, self.error = part["error"]["code"], part["error"]["message"]
        else:
            (choice,) = part["choices"]
            self.id, self.finish_reason = part["id"], choice["finish_reason"]
            self.text += choice["text"]
            self.token_ids += choice["token_ids"]


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    log: Path
    port: int
    grpc_port: int | None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def complete(
        self,
        body: Mapping[str, Any],
        headers: Mapping[str, str] | None = None,
        keep_going: Callable[[Answer], bool] = lambda answer: True,
    ) -> Answer:
        """Never raises. A stream hangs up after the event for which `keep_going` is false."""
        answer = Answer()
        payload = json.dumps({**body, "return_token_ids": True})
        headers = {"Content-Type": "application/json", **(headers or {})}
        try:
            with self._connect() as connection:
                connection.request("POST", "/v1/completions", payload, headers)
                with connection.getresponse() as response:
                    answer.status = response.status
                    for line in response:
                        if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                            answer.add(json.loads(data))
                            if not keep_going(answer):
                                break
        except (OSError, http.client.HTTPException) as error:
            answer.error = f"{type(error).__name__}: {error}"
        return answer

    def health(self) -> dict[str, int] | None:
        """Return the server's health, or None unless it is up and well."""
        with contextlib.suppress(OSError, http.client.HTTPException), self._connect() as connection:
            connection.request("GET", "/health")
            with connection.getresponse() as response:
                return json.load(response) if response.status == 200 else None
        return None

    def _connect(self) -> contextlib.closing[http.client.HTTPConnection]:
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, TIMEOUT))


def command_for(flags: Sequence[str], policy: str | None, folder: Path) -> list[str]:
    """Serves on a free port; with a `policy`, wrapped, and with its trace in `folder`."""
    serve = [*TOKENSAN, "serve", *flags, "--port", "0"]
    wrapper = [*TOKENSAN, "run", "--policy", str(policy), "--trace-dir", str(folder), "--"]
    return serve if policy is None else [*wrapper, *serve]


def without_our_settings() -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if not key.startswith("TOKENSAN_")}


@contextlib.contextmanager
def running(command: Sequence[str], folder: Path, **variables: str) -> Iterator[Server]:
    """Logs go to `folder`. The caller's own tokensan settings do not apply."""
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "server.stderr.log"
    with open(folder / "server.stdout.log", "wb") as stdout, open(log, "wb") as stderr:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            env=without_our_settings() | variables,
        )
    try:
        yield _once_listening(process, log)
    finally:
        process.send_signal(signal.SIGTERM)
        try:
            process.wait(60)
        finally:
            process.kill()


def _once_listening(process: subprocess.Popen[bytes], log: Path) -> Server:
    deadline = time.monotonic() + TIMEOUT
    while True:
        has_failed = process.poll() is not None or time.monotonic() > deadline
        text = log.read_text(errors="replace")
        if ready := re.search(r"serving .* on http://127\.0\.0\.1:(\d+)\n", text):
            grpc = re.search(r"gRPC on 127\.0\.0\.1:(\d+)\n", text)
            return Server(process, log, int(ready[1]), int(grpc[1]) if grpc else None)
        if has_failed:
            raise click.ClickException(f"the server did not start. {log} ends:\n{text[-2000:]}")
        time.sleep(0.1)
