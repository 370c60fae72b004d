"""Lets the supervisor see when vLLM's scheduler has requests and runs no step."""

from typing import Any

from tokensan.probes import Call, Probe
from tokensan.tracer.write.heartbeat import Progress, start_heartbeat


def _read(scheduler: Any) -> Progress:
    # vLLM's own count of steps includes empty ones, which a stuck queue makes without end.
    computed = {(each.request_id, each.num_computed_tokens) for each in scheduler.running[:]}
    return Progress(scheduler.get_num_unfinished_requests() > 0, computed)


def _start(call: Call) -> None:
    start_heartbeat("vllm", call["self"], _read)


PROBE = Probe("heartbeat", "vllm.v1.core.sched.scheduler", "Scheduler.__init__", after=_start)
