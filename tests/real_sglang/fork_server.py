"""Runs in the rig: imports SGLang once, then forks an HTTP server for each line of its input.

A line is the JSON of [log path, environment, flags], and its answer is the server's process id.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import signal
import sys
import traceback
from types import SimpleNamespace


def serve(log, environment, flags):
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(environment)
    if settings := sys.modules.get("tokensan.tracer.settings"):
        settings.settings.cache_clear()
    if "CPU_RIG_LOG_HOST_READS" in environment:
        log_host_reads()
    run_server(prepare_server_args(flags))


def log_host_reads():
    from sglang.srt.managers.scheduler import Scheduler

    from tests.support.host_reads import HostReads

    run = Scheduler.run_event_loop

    def run_watched(scheduler):
        with HostReads() as reads:
            reads.places = SimpleNamespace(append=lambda place: print("host read:", place))
            run(scheduler)

    Scheduler.run_event_loop = run_watched


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    from sglang.srt.plugins import load_plugins

    load_plugins()
    for module in ("entrypoints.http_server", "models.registry", "speculative.eagle_worker_v2"):
        __import__(f"sglang.srt.{module}")
    # SGLang asks for `spawn`, with which each of its processes would import it again.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if pid := os.fork():
            print(pid, file=answers)
            continue
        try:
            serve(*json.loads(line))
        except BaseException:
            traceback.print_exc()
        with contextlib.suppress(OSError):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)


if __name__ == "__main__":
    main()
