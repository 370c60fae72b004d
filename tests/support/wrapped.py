"""Small Python programs run as real processes, with or without `tokensan run`."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil

from tests.support.live_files import records_so_far
from tokensan.cli.run import STARTUP_FOLDER

TOKENSAN = [sys.executable, "-m", "tokensan.cli"]
TIMEOUT = 120

# Gives a program `fault(request)`, which records an incident as a probe would.
FAULTS = """
from tokensan.tracer.records import Event, Severity
from tokensan.tracer.write.writer import emit

def fault(request, cause="nan_logits", **fields):
    common = dict(request_id=request, engine_request_id=request, cause=cause, bound=100)
    emit(Event.SAMPLER_OUTPUT, Severity.FAULT, value=100, action="failed", **common, **fields)
    emit(Event.OUTCOME, Severity.FAULT, outcome="request_failed", **common)
"""


def environment(**variables):
    """The caller's PYTHONPATH stays: on a GPU host, tokensan and its libraries come from there."""
    dropped = ("TOKENSAN_", "OTEL_", "VLLM_", "TRITON_INTERPRET", "PYTHONPATH")
    clean = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if kept := [os.path.abspath(each) for each in folders if each != str(STARTUP_FOLDER)]:
        clean["PYTHONPATH"] = os.pathsep.join(kept)
    return clean | {name: str(value) for name, value in variables.items()}


def python(*sources, executable=sys.executable):
    return [str(executable), "-c", "\n".join(map(textwrap.dedent, sources))]


def wrapped(command, *flags):
    return [*TOKENSAN, "run", *map(str, flags), "--", *command]


def finish(command, cwd, **variables):
    return subprocess.run(
        command,
        cwd=cwd,
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )


@contextlib.contextmanager
def running(command, cwd, **variables):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = environment(**variables)
    command = ["env", "--default-signal", *command]  # a shell's background job ignores SIGINT
    with subprocess.Popen(
        command, cwd=cwd, env=env, text=True, start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stored(folder, event=None):
    """The records under `folder`, parsed strictly."""
    paths = sorted(folder.rglob("recovered_chain_trace*.jsonl"))
    records = [record for path in paths for record in records_so_far(path)]
    return [record for record in records if event in (None, record["event"])]


def install_adapter(folder, target, source):
    """Lays out in `folder` a distribution whose `attach(module)` watches `target`."""
    metadata = folder / "their_adapter-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: their-adapter\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        f"[tokensan.adapters]\n{target} = their_adapter:attach\n\n[other]\nos = missing:function\n"
    )
    (folder / "their_adapter.py").write_text(textwrap.dedent(source))
