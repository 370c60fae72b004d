"""Runs a function in a process of its own, forked from one that has already imported torch.

It guards as `tokensan run` does, and leaves the process that runs the tests untouched.
"""

import atexit
import functools
import os
import pickle
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.fork_server import ForkServer, kill_group
from tests.support.wrapped import TIMEOUT, stored
from tokensan.probes.attaching.activation import activate
from tokensan.tracer.records import is_hop

PRELOADED = [
    "pytest",
    "structlog",
    "tokensan.engine.core",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
]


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
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if policy:
            variables |= {"TOKENSAN_POLICY": policy, "TOKENSAN_TRACE_DIR": folder}
        variables = {name: str(value) for name, value in variables.items()}
        call = (function, args, os.getcwd(), path, "TOKENSAN_POLICY" in variables)
        pid, child = _parent().fork(None, variables, *call)
        try:
            assert child.poll(3 * TIMEOUT), "timed out"
            return Run(*child.recv(), stored(Path(folder)))
        finally:
            kill_group(pid)
            child.close()


@functools.cache
def _parent():
    parent = ForkServer([sys.executable], __name__)
    atexit.register(parent.close)
    return parent


def preload():
    for name in PRELOADED:
        __import__(name)


def main(connection, function, args, folder, path, is_guarded):
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    os.chdir(folder)
    sys.path += path
    if is_guarded:
        activate()
    try:  # `send` would share a tensor's memory with a process that is about to end.
        connection.send_bytes(pickle.dumps((function(*args), None, None)))
    except Exception as error:
        connection.send_bytes(pickle.dumps((None, error, traceback.format_exc())))
