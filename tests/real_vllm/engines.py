"""Offline engines in a rig, forked from a process that has already imported vLLM."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from tests.real_vllm.rig import PATIENCE, Trace, engine_options
from tests.support import fork_server

FORKED = "tests.real_vllm.inside.forked_engine"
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


class ForkServer(fork_server.ForkServer):
    """The parent of a rig's engines: under `tokensan run` if `wrapped`, else stock."""

    def __init__(self, rig, folder, wrapped, module=FORKED, **variables):
        self.rig, self.folder = rig, Path(folder)
        python = [rig.program("tokensan"), "run", "--"] * wrapped + [rig.program("python")]
        variables = rig.environment(folder, VLLM_ENABLE_V1_MULTIPROCESSING="0", **variables)
        super().__init__(python, module, self.folder / "fork-server.log", cwd=folder, env=variables)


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
        self.pid, self.connection = parent.fork(self.log, environment, self.options)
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
            fork_server.kill_group(self.pid)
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
