"""Runs a function in a process of its own, forked from one that has already imported torch.

It guards as `tokensan run` does, and leaves the process that runs the tests untouched.
"""

import multiprocessing
import os
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.wrapped import TIMEOUT, stored
from tokensan.probes.attaching.activation import activate
from tokensan.tracer.records import is_hop
from tokensan.tracer.settings import settings

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "pytest",
        "structlog",
        "tokensan.engine.core",
        "torch._dynamo",
        "torch._inductor.compile_fx",
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.llama.modeling_llama",
    ]
)


@dataclass
class Run:
    value: Any
    error: Exception | None
    traceback: str | None
    records: list

    @property
    def result(self):
        assert self.error is None, self.traceback
        return self.value

    @property
    def hops(self):
        return [record for record in self.records if is_hop(record)]

    def events(self, event):
        return [record for record in self.records if record["event"] == event]


def forked(function, *args, policy=None, path=(), **variables):
    """Calls a module's `function(*args)`, guarded if there is a policy."""
    with tempfile.TemporaryDirectory() as folder:
        if policy:
            variables |= {"TOKENSAN_POLICY": policy, "TOKENSAN_TRACE_DIR": folder}
        ours, theirs = _context.Pipe()
        process = _context.Process(target=_child, args=(theirs, function, args, path, variables))
        process.start()
        theirs.close()
        try:
            assert ours.poll(3 * TIMEOUT), "timed out"
            return Run(*ours.recv(), stored(Path(folder)))
        finally:
            process.kill()
            process.join()


def _child(connection, function, args, path, variables):
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    sys.path += path
    os.environ.update({name: str(value) for name, value in variables.items()})
    if "TOKENSAN_POLICY" in variables:
        settings.cache_clear()
        activate()
    try:
        connection.send((function(*args), None, None))
    except Exception as error:
        connection.send((None, error, traceback.format_exc()))
