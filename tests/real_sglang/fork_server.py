"""Runs in the rig, under a `ForkServer`: one HTTP server."""

import multiprocessing
import os
from types import SimpleNamespace


def main(_connection, flags):
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    if "CPU_RIG_LOG_HOST_READS" in os.environ:
        log_host_reads()
    if "CPU_RIG_FAST_BFLOAT16" in os.environ:
        from tests.differential import fast_bfloat16

        fast_bfloat16.install()
    if "CPU_RIG_AS_IF_WITH_IMAGES" in os.environ:
        refuse_to_recompute(os.environ["CPU_RIG_AS_IF_WITH_IMAGES"])
    run_server(prepare_server_args(flags))


def refuse_to_recompute(part_of_id):
    """The rig loads no model that takes images, so the guard is told that a request has some."""
    from tokensan.probes.adapters.sglang import hidden_requests

    hidden_requests.has_plain_prompt = lambda req: part_of_id not in req.rid


def log_host_reads():
    from sglang.srt.managers.scheduler import Scheduler

    from tests.support.host_reads import HostReads

    run = Scheduler.run_event_loop

    def run_watched(scheduler):
        with HostReads() as reads:
            reads.places = SimpleNamespace(append=lambda place: print("host read:", place))
            run(scheduler)

    Scheduler.run_event_loop = run_watched


def preload():
    from sglang.srt.plugins import load_plugins

    load_plugins()
    for module in ("entrypoints.http_server", "models.registry", "speculative.eagle_worker_v2"):
        __import__(f"sglang.srt.{module}")
    # SGLang asks for `spawn`, with which each of its processes would import it again.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None
