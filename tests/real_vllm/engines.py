"""Offline engines in a rig, forked from a process that has already imported vLLM."""

import contextlib
import os
import signal
import socket
import tempfile
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from tests.real_vllm.rig import PATIENCE, Trace, engine_options, importable_from_checkout, stop

OFFLINE = "tests.real_vllm.inside.offline"


class EngineDied(Exception):
    """`kind` is the name of the exception that ended it, or "signal"."""

    def __init__(self, kind, traceback):
        super().__init__(traceback)
        self.kind = kind


@dataclass
class Sample:
    token_ids: list[int]
    finish_reason: str | None  # None if the request never ended
    stop_reason: str | int | None = None
    text: str = ""
    logprobs: list[dict[int, float]] = field(default_factory=list)
    cached_tokens: int = 0
    prompt_logprobs: list[float] = field(default_factory=list)
    embedding: list[float] = field(default_factory=list)


class ForkServer:
    """The parent of a rig's engines: under `tokensan run` if `wrapped`, else stock vLLM."""

    def __init__(self, rig, folder, wrapped):
        self.rig = rig
        self.folder = Path(folder)
        self.log = self.folder / "fork-server.log"
        command = [rig.program("python")]
        command += importable_from_checkout("tests.real_vllm.inside.fork_server")
        if wrapped:
            command = [rig.program("tokensan"), "run", "--", *command]
        self.process = rig.start(command, self.folder, self.log, VLLM_ENABLE_V1_MULTIPROCESSING="0")

    def connect(self):
        deadline = time.monotonic() + PATIENCE
        folder = os.open(self.folder, os.O_RDONLY)  # A socket's path must be short.
        try:
            while self.process.poll() is None and time.monotonic() < deadline:
                with socket.socket(socket.AF_UNIX) as client:
                    if client.connect_ex(f"/proc/self/fd/{folder}/socket") == 0:
                        return Connection(client.detach())
                time.sleep(0.2)
        finally:
            os.close(folder)
        raise RuntimeError(f"the fork server did not start:\n{self.log.read_text()}")

    def close(self):
        stop(self.process)


class Engine:
    """One `LLM`, guarded if it has a policy. Other keywords go to `engine_options`."""

    def __init__(self, parent, policy=None, environment=None, **options):
        self.folder = Path(tempfile.mkdtemp(prefix="engine-", dir=parent.folder))
        self.log = self.folder / "engine.log"
        self.log.touch()
        self.trace = Trace(parent.rig, self.folder / "trace")
        self.options = engine_options(**options)
        self.alive = True
        environment = {"CPU_RIG_SCRATCH": str(self.folder), **(environment or {})}
        if policy:
            environment |= {"TOKENSAN_POLICY": policy, "TOKENSAN_TRACE_DIR": str(self.trace.folder)}
        self.connection = parent.connect()
        try:
            self.connection.send((str(self.log), environment, self.options))
            self.pid = self.connection.recv()
        except (EOFError, OSError):
            raise RuntimeError(f"the fork server ended:\n{parent.log.read_text()}") from None
        self._answer()

    def call(self, function, **arguments):
        """Calls "module:function", or a function of inside/offline.py, with the `LLM`."""
        self.connection.send((function if ":" in function else f"{OFFLINE}:{function}", arguments))
        return self._answer()

    def run(self, *requests, using="run", **arguments):
        """Runs requests in one batch. Gives each one's sample, or its samples if it sets `n`."""
        results = self.call(using, requests=requests, **arguments)
        samples = [[Sample(**one) for one in results[asked["request_id"]]] for asked in requests]
        return [
            got if "n" in asked else got[0] for asked, got in zip(requests, samples, strict=True)
        ]

    def close(self):
        if self.alive:
            self.alive = False
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.connection.close()

    def _answer(self):
        try:
            if not self.connection.poll(PATIENCE):
                raise TimeoutError(f"the engine does not answer:\n{self.log.read_text()}")
            error, result = self.connection.recv()
            if error:
                raise EngineDied(error, f"{result}\nlog: {self.log}")
        except EOFError:
            self.close()
            raise EngineDied("signal", self.log.read_text()[-4000:]) from None
        except BaseException:
            self.close()
            raise
        return result
