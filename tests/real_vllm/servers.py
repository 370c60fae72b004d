"""Real vLLM server processes in a rig, and clients for them."""

import contextlib
import json
import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

import psutil

from tests.real_vllm.rig import (
    PATIENCE,
    Trace,
    as_flags,
    engine_options,
    importable_from_checkout,
    stop,
)
from tests.support.client import fetch, free_port, messages, page


@dataclass
class Reply:
    status: int
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    error: dict | None = None  # the body of an HTTP error, or a stream's error event
    ended_at: float = 0.0
    logprobs: list[float] = field(default_factory=list)

    def take(self, message):
        self.error = message.get("error") or self.error
        for choice in message.get("choices", ()):
            self.token_ids += choice.get("token_ids") or []
            self.logprobs += (choice.get("logprobs") or {}).get("token_logprobs") or []
            self.finish_reason = choice.get("finish_reason") or self.finish_reason


class Server:
    """`vllm serve`. With a policy it runs under `tokensan run`, or if not `wrapped` by the plugin.

    Other keywords go to `engine_options`. Use it as a context manager.
    """

    def __init__(self, runner, folder, policy=None, /, wrapped=True, environment=None, **options):
        self.rig = runner.rig
        self.folder = Path(folder)
        self.log = self.folder / "server.log"
        self.trace = Trace(self.rig, self.folder / "trace")
        self.port = free_port()
        environment = runner.environment | (environment or {})
        options = engine_options(**options) | {"host": "127.0.0.1", "port": self.port}
        command = self.command(options)
        if policy and wrapped:
            flags = ["--policy", policy, "--trace-dir", str(self.trace.folder)]
            command = [self.rig.program("tokensan"), "run", *flags, "--", *command]
        elif policy:
            environment |= {"TOKENSAN_POLICY": policy, "TOKENSAN_TRACE_DIR": str(self.trace.folder)}
        self.process = self.rig.start(command, self.folder, self.log, **environment)

    def command(self, options):
        return [self.rig.program("vllm"), "serve", options.pop("model"), *as_flags(options)]

    def __enter__(self):
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            if self.healthy() or "so /health answers 503" in self.log.read_text():
                return self
            time.sleep(0.3)
        stop(self.process)
        raise RuntimeError(f"the server did not start:\n{self.log.read_text()[-6000:]}")

    def __exit__(self, *_):
        stop(self.process)

    def exit_status(self):
        return self.process.wait(PATIENCE)

    def health(self):
        with contextlib.suppress(OSError), self._open("/health") as response:
            return response.status
        return None

    def healthy(self):
        return self.health() == 200

    def listening_addresses(self):
        processes = psutil.Process(self.process.pid).children(recursive=True)
        sockets = [each for process in processes for each in process.net_connections("tcp")]
        return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}

    def complete(self, body, path="/v1/completions", first_token=None, replica=None):
        headers = {} if replica is None else {"X-data-parallel-rank": str(replica)}
        with self._open(path, {**body, "return_token_ids": True}, **headers) as response:
            reply = Reply(response.status)
            for message in messages(response):
                reply.take(message)
                if first_token:
                    first_token.set()
        reply.ended_at = time.monotonic()
        return reply

    def complete_beside(self, bystander, body, path="/v1/completions"):
        """Sends `body` once the bystander's stream has begun. Gives both replies."""
        begun = Event()
        with ThreadPoolExecutor() as pool:
            streaming = pool.submit(self.complete, {**bystander, "stream": True}, first_token=begun)
            streaming.add_done_callback(lambda _: begun.set())
            begun.wait(PATIENCE)
            reply = self.complete(body, path)
            return streaming.result(), reply

    def post(self, path, body):
        with self._open(path, body) as response:
            return response.status, json.load(response)

    def metric(self, name, label=""):
        """The sum of a Prometheus metric's series, or of those that have the label."""
        series = re.findall(rf"^{name}{{(.*)}} (\S+)$", page(self.port, "/metrics"), re.MULTILINE)
        assert series, f"the server has no metric {name}"
        return sum(float(value) for labels, value in series if label in labels)

    def wait_for_metric(self, name, value):
        """A gauge is updated after the reply that changed it has been sent."""
        deadline = time.monotonic() + 30
        while (now := self.metric(name)) != value:
            assert time.monotonic() < deadline, f"{name} stays at {now}, not {value}"
            time.sleep(0.1)

    def _open(self, path, body=None, **headers):
        return fetch(self.port, path, body, **headers)


class GrpcServer(Server):
    """The gRPC server of vLLM 0.17.1."""

    def command(self, options):
        return [
            self.rig.program("python"),
            "-m",
            "vllm.entrypoints.grpc_server",
            *as_flags(options),
        ]

    def healthy(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def overlap(self, **requests):
        """Runs inside/grpc_client.py, in the rig because the protocol's stubs are in the wheel."""
        client = importable_from_checkout("tests.real_vllm.inside.grpc_client")
        done = subprocess.run(
            [self.rig.program("python"), *client, str(self.port), json.dumps(requests)],
            cwd=self.folder,
            env=self.rig.environment(self.folder),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])
