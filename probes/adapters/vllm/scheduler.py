"""The half of both vLLM adapters that runs in the scheduler: stamps steps, acts on verdicts."""

import sys
from typing import Any

from tokensan.probes import Call, Coverage, Ledger, Probe, announce, coverage
from tokensan.probes.adapters.vllm import messages
from tokensan.probes.adapters.vllm.delivery import NEEDED_TO_EVICT, NEEDED_TO_FAIL, Delivery
from tokensan.probes.adapters.vllm.nan import orders
from tokensan.probes.adapters.vllm.requests import client_id
from tokensan.probes.adapters.vllm.sharers import Sharers

MODULE = "vllm.v1.core.sched.scheduler"
_NAME = "vLLM's scheduler"
_ATTRIBUTE = "tokensan_state"
_NO_ANSWER = (
    "vLLM's worker does not answer, so no request is guarded: its runner is not one that tokensan "
    "knows, or tokensan is not installed on its host"
)


class _State:
    def __init__(self, scheduler: Any) -> None:
        config = scheduler.vllm_config
        parallel = config.parallel_config
        # Under an external launcher every rank has a scheduler of its own.
        has_other_ranks = (
            parallel.world_size > 1 and parallel.distributed_executor_backend != "external_launcher"
        )
        self.awaits_answer = True
        self.ledger = Ledger(other_ranks=has_other_ranks)
        self.sharers = Sharers()
        self.orders = orders.OrderBook(scheduler)
        tokenizer: Any = getattr(scheduler.structured_output_manager, "tokenizer", None)
        self.tokenizer_size = len(tokenizer) if hasattr(tokenizer, "__len__") else sys.maxsize


def start(call: Call) -> None:
    scheduler = call["self"]
    found = coverage(PROBES)
    can_repair = found.can_repair
    if type(scheduler).update_from_output is not sys.modules[MODULE].Scheduler.update_from_output:
        found.missing["request failure"] = f"{type(scheduler).__name__} overrides the function"
        can_repair = False
    if can_repair:
        setattr(scheduler, _ATTRIBUTE, _State(scheduler))
    if found.missing:
        announce(_NAME, Coverage([], found.missing, can_repair))


def stamp(call: Call) -> None:
    scheduler = call["self"]
    if (state := getattr(scheduler, _ATTRIBUTE, None)) is None:
        return
    traceparents = {}
    for new in call.result.scheduled_new_reqs:
        headers = scheduler.requests[new.req_id].trace_headers
        if headers and "traceparent" in headers:
            traceparents[new.req_id] = headers["traceparent"]
    stamp, for_workers = state.ledger.stamp(), state.orders.take()
    messages.put_envelope(call.result, stamp, traceparents, state.tokenizer_size, for_workers)
    # Blocks enter the prefix cache as they are scheduled.
    for request_id in state.ledger.tainted():
        Delivery(scheduler, state).evict(request_id)


def before_delivery(call: Call) -> None:
    scheduler, output = call["self"], call["model_runner_output"]
    state = getattr(scheduler, _ATTRIBUTE, None)
    stamp = messages.read_envelope(call["scheduler_output"]).stamp
    if state is None or stamp is None:
        return
    answer, delivery = messages.take_verdicts(output), Delivery(scheduler, state)
    if state.awaits_answer and output.req_ids:
        state.awaits_answer = False
        if answer is None:
            announce(_NAME, Coverage([], {"model runner": _NO_ANSWER}, can_repair=False))
    verdicts = state.ledger.gather(answer or [], stamp, delivery)
    if verdicts or not state.ledger.is_idle:
        call.memo = delivery
        try:
            # A block's writer goes before its sharers, as it was admitted before them.
            places = {each.request_id: place for place, each in enumerate(scheduler.running)}
            verdicts = sorted(verdicts, key=lambda each: places.get(each.request_id, -1))
            state.sharers.recompute(verdicts, scheduler, state.ledger.steps)
        finally:  # whatever went wrong there, a repaired request must not go on
            state.ledger.before_delivery(verdicts, delivery)
    state.sharers.hide_stale_rows(call["scheduler_output"], stamp.number)


def after_delivery(call: Call) -> None:
    if (delivery := call.memo) is not None:
        delivery.outputs = call.result
        try:
            getattr(call["self"], _ATTRIBUTE).ledger.after_delivery(delivery)
        finally:
            delivery.finish()


def crashed(call: Call) -> None:
    if (state := getattr(call["self"], _ATTRIBUTE, None)) is not None:
        running = [client_id(request.request_id) for request in call["self"].running]
        state.ledger.crashed(call.result, state.ledger.steps, running)


PROBES = [
    Probe("scheduler start-up", MODULE, "Scheduler.__init__", after=start, essential=True),
    Probe("step stamp", MODULE, "Scheduler.schedule", after=stamp, failed=crashed, essential=True),
    Probe(
        "request failure",
        MODULE,
        "Scheduler.update_from_output",
        ("scheduler_output", "model_runner_output"),
        before=before_delivery,
        after=after_delivery,
        failed=crashed,
        essential=True,
        needs=NEEDED_TO_FAIL,
    ),
    Probe("cache eviction", MODULE, "Scheduler._preempt_request", needs=NEEDED_TO_EVICT),
    orders.PROBE,
]
