"""Lets the supervisor see when SGLang's scheduler has requests and runs no step."""

from typing import Any

from tokensan.probes import Call, Probe
from tokensan.tracer.write.heartbeat import Progress, start_heartbeat


def _read(scheduler: Any) -> Progress:
    has_requests = scheduler.cur_batch_for_debug is not None or len(scheduler.waiting_queue) > 0
    return Progress(has_requests and not scheduler.pause_state.paused, {scheduler.forward_ct})


def _start(call: Call) -> None:
    start_heartbeat("sglang", call["self"], _read)


PROBE = Probe(
    "heartbeat", "sglang.srt.managers.scheduler", "Scheduler.run_event_loop", before=_start
)
