"""The built-in engine for tests: tiny checkpoints, engines in this process, and real servers."""

import contextlib
import importlib
import os
from types import SimpleNamespace
from unittest import mock

from tokensan.cli.demo.server import TRIGGER, command_for, running
from tokensan.engine import hooks
from tokensan.engine.config import DEFECTS, EngineConfig
from tokensan.engine.core import Engine
from tokensan.engine.model.tiny import write_tiny_model
from tokensan.engine.sampling.params import SamplingParams
from tokensan.engine.scheduling.request import Origin
from tokensan.probes.sessions import session
from tokensan.tracer.settings import settings

__all__ = ["BYSTANDER", "DEFECTS", "TRIGGER", "VOCAB_SIZE", "write_tiny_model"]

VOCAB_SIZE = 1000
BYSTANDER = {"prompt": "Once upon a time", "temperature": 0, "max_tokens": 24, "ignore_eos": True}


def defect_flags(model, defect):
    """With these, `TRIGGER` kills an unguarded server."""
    return ["--draft-model", str(model), "--defect", defect]


def server(model, folder, *flags, policy=None, **variables):
    """A context manager for a server process. With a `policy` it is wrapped.

    Its logs and its trace go to `folder`. It has `url`, `grpc_port`, `process`, `log`,
    `health()` and `complete(body, headers)`.
    """
    command = command_for([str(model), *map(str, flags)], policy, folder)
    return running(command, folder, **{"OMP_NUM_THREADS": "1", **variables})


def new_engine(model, parts=None, **options):
    if options.get("draft_model"):
        options["draft_model"] = str(options["draft_model"])
    return Engine(EngineConfig(str(model), **options), parts)


def new_request(engine, body, name="request"):
    params = {key: value for key, value in body.items() if key != "prompt"}
    return engine.new_request(body["prompt"], SamplingParams(**params), Origin(name))


def generate(engine, *bodies):
    """One whole output for each body, which is as for /v1/completions. Ids are r0, r1..."""
    return engine.generate(new_request(engine, body, f"r{i}") for i, body in enumerate(bodies))


def listen(engine, **points):
    engine.hooks.listen(SimpleNamespace(**points))


@contextlib.contextmanager
def guarded(trace_dir, policy, backend="torch", **variables):
    """Yields `guard(engine)`, which gives an engine of this process its adapter.

    Listeners added before that call run first, so they can plant faults. The embedding probe is
    not attached: it would stay for the rest of the test session.
    """
    adapter = importlib.import_module("tokensan.probes.adapters.builtin.adapter")

    def guard(engine):
        adapter.ADAPTER.hooks = hooks
        engine.hooks.listen(adapter.ADAPTER.new_listener(engine))
        return engine

    chosen = {"POLICY": policy, "BACKEND": backend, "TRACE_DIR": str(trace_dir)}
    variables |= {f"TOKENSAN_{name}": value for name, value in chosen.items()}
    try:
        with mock.patch.dict(os.environ, variables):
            settings.cache_clear()
            yield guard
            session.drain_all()
    finally:
        settings.cache_clear()
        session.sessions.clear()
