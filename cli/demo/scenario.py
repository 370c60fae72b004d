"""One scenario: a server with a defect, ordinary traffic, and the request that finds the defect."""

import contextlib
import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tokensan.cli.demo.server import TIMEOUT, TRIGGER, Answer, Server, command_for, running

BYSTANDERS = {
    "bystander-1": "The three primary colours are",
    "bystander-2": "To make a cup of tea, first",
}
PROBE = {"prompt": "Hello, my name is", "temperature": 0, "max_tokens": 4}


@dataclass(frozen=True)
class Setup:
    """What all scenarios share."""

    model: str
    recovery_tile: int
    bystander_tokens: int
    threads: int


@dataclass
class Scenario:
    setup: Setup
    defect: str
    policy: str | None
    folder: Path
    alone: dict[str, Answer] = field(default_factory=dict)  # the bystanders, before any fault
    answers: dict[str, Answer] = field(default_factory=dict)
    probe: Answer = field(default_factory=Answer)
    exit_status: int | None = None  # if the server stopped by itself
    _payloads: dict[str, Any] = field(default_factory=dict)
    _timeline: list[dict[str, Any]] = field(default_factory=list)
    _started: float = 0.0

    @property
    def is_alive(self) -> bool:
        return self.probe.status == 200

    @property
    def intact_bystanders(self) -> int:
        return sum(
            self.answers[name].error is None and self.answers[name].token_ids == alone.token_ids
            for name, alone in self.alone.items()
        )

    def play(self) -> "Scenario":
        setup = self.setup
        flags = [
            *(setup.model, "--draft-model", setup.model, "--num-speculative-tokens", "2"),
            *("--dtype", "float32", "--max-model-len", "512", "--defect", self.defect),
            *("--recovery-tile", str(setup.recovery_tile)),
        ]
        command = command_for(flags, self.policy, self.folder)
        self._started = time.monotonic()
        with running(command, self.folder, OMP_NUM_THREADS=str(setup.threads)) as server:
            self._mark("server", "listening")
            self._send_traffic(server)
            self.probe = self._send(server, "probe", PROBE)
            if not self.is_alive:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.exit_status = server.process.wait(60)
            health = server.health()
        self._mark("server", "gone")
        self._write_artefacts(command, health, server.log.read_text(errors="replace"))
        return self

    def _send_traffic(self, server: Server) -> None:
        common = {"temperature": 0, "ignore_eos": True, "max_tokens": self.setup.bystander_tokens}
        bodies = {name: {"prompt": prompt, **common} for name, prompt in BYSTANDERS.items()}
        with ThreadPoolExecutor(len(bodies) + 1) as pool:
            # The first grammar is slow to compile, which would let the bystanders finish early.
            pool.submit(self._send, server, "without-min-tokens", TRIGGER | {"min_tokens": 0})
            alone = {
                name: pool.submit(self._send, server, f"{name}-alone", body)
                for name, body in bodies.items()
            }
        self.alone = {name: future.result() for name, future in alone.items()}

        bodies["aborted"] = {"prompt": "Once upon a time", **common}
        under_way = {name: threading.Event() for name in bodies}
        with ThreadPoolExecutor(len(bodies)) as pool:
            for name, body in bodies.items():
                pool.submit(self._send, server, name, body | {"stream": True}, under_way[name])
            for event in under_way.values():
                event.wait(TIMEOUT)
            self._send(server, "faulty", TRIGGER)

    def _send(
        self, server: Server, name: str, body: Any, under_way: threading.Event | None = None
    ) -> Answer:
        def keep_going(answer: Answer) -> bool:
            if under_way is not None and not under_way.is_set():
                self._mark(name, "first token")
                under_way.set()
            return name != "aborted"

        self._payloads[name] = body = {**body, "request_id": name}
        self._mark(name, "sent")
        answer = self.answers[name] = server.complete(body, keep_going=keep_going)
        self._mark(name, "failed" if answer.error else answer.finish_reason or "hung up")
        if under_way is not None:
            under_way.set()
        return answer

    def _mark(self, who: str, event: str) -> None:
        seconds = round(time.monotonic() - self._started, 3)
        self._timeline.append({"seconds": seconds, "who": who, "event": event})

    def _write_artefacts(self, command: list[str], health: Any, log: str) -> None:
        probe = {"health": health, "response": asdict(self.probe), "exit_status": self.exit_status}
        for name, content in {
            "request_payloads": self._payloads,
            "repro_config": asdict(self.setup) | {"defect": self.defect, "policy": self.policy},
            "server_command": command,
            "timeline": self._timeline,
            "responses": {name: asdict(answer) for name, answer in self.answers.items()},
            "post_crash_probe": probe,
        }.items():
            (self.folder / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n")
        errors = [f"{name}: {each.error}\n" for name, each in self.answers.items() if each.error]
        _, heading, traceback = log.partition("Traceback (most recent call last):")
        text = "".join(errors) + heading + traceback
        (self.folder / "error.txt").write_text(text or "No request failed.\n", "utf-8")
