"""The half of both vLLM adapters that runs in the scheduler: stamps steps, acts on verdicts."""

import sys
from typing import Any

from tokensan.probes.adapters.vllm import messages
from tokensan.probes.adapters.vllm.delivery import Delivery
from tokensan.probes.adapters.vllm.requests import client_id
from tokensan.probes.adapters.vllm.sharers import Sharers
from tokensan.probes.attaching import patching
from tokensan.probes.attaching.patching import Call, Probe
from tokensan.probes.guard.ledger import Ledger
from tokensan.probes.guard.ranks.other_ranks import OtherRanks
from tokensan.tracer.write.switch import current_policy

MODULE = "vllm.v1.core.sched.scheduler"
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
        self.step = 0
        self.awaits_answer = True
        self.ledger = Ledger()
        self.sharers = Sharers()
        self.other_ranks = OtherRanks() if has_other_ranks else None
        tokenizer: Any = getattr(scheduler.structured_output_manager, "tokenizer", None)
        self.tokenizer_size = len(tokenizer) if hasattr(tokenizer, "__len__") else sys.maxsize


def start(call: Call) -> None:
    scheduler = call["self"]
    found = patching.coverage(PROBES)
    stock = sys.modules[MODULE].Scheduler
    if type(scheduler).update_from_output is not stock.update_from_output:
        found.missing["request failure"] = f"{type(scheduler).__name__} overrides the function"
    if found.missing:
        _announce_gap(found.missing)
    else:
        setattr(scheduler, _ATTRIBUTE, _State(scheduler))


def _announce_gap(missing: dict[str, str]) -> None:
    patching.announce("vLLM's scheduler", patching.Coverage([], missing, can_repair=False))


def stamp(call: Call) -> None:
    scheduler = call["self"]
    if (state := getattr(scheduler, _ATTRIBUTE, None)) is None:
        return
    state.step += 1
    traceparents = {}
    for new in call.result.scheduled_new_reqs:
        headers = scheduler.requests[new.req_id].trace_headers
        if headers and "traceparent" in headers:
            traceparents[new.req_id] = headers["traceparent"]
    address = state.other_ranks and state.other_ranks.address
    policy = current_policy().value
    stamp = messages.Stamp(state.step, policy, address, traceparents, state.tokenizer_size)
    messages.put_stamp(call.result, stamp)
    # Blocks enter the prefix cache as they are scheduled.
    for request_id in state.ledger.tainted():
        Delivery(scheduler).evict(request_id)


def before_delivery(call: Call) -> None:
    scheduler, output = call["self"], call["model_runner_output"]
    state = getattr(scheduler, _ATTRIBUTE, None)
    stamp = messages.read_stamp(call["scheduler_output"])
    if state is None or stamp is None:
        return
    answer = messages.take_verdicts(output)
    if state.awaits_answer and output.req_ids:
        state.awaits_answer = False
        if answer is None:
            _announce_gap({"model runner": _NO_ANSWER})
    verdicts = answer or []
    if state.other_ranks is not None:
        verdicts += state.other_ranks.add_to(verdicts, stamp.step, state.ledger, scheduler)
    if verdicts or state.ledger.cases:
        call.memo = Delivery(scheduler)
        try:
            state.sharers.recompute(verdicts, scheduler, state.step)
        finally:  # whatever went wrong there, a repaired request must not go on
            state.ledger.before_delivery(verdicts, call.memo)
    state.sharers.hide_stale_rows(call["scheduler_output"], stamp.step)


def after_delivery(call: Call) -> None:
    if (delivery := call.memo) is not None:
        try:
            getattr(call["self"], _ATTRIBUTE).ledger.after_delivery(delivery)
        finally:
            delivery.finish(call.result)


def crashed(call: Call) -> None:
    if (state := getattr(call["self"], _ATTRIBUTE, None)) is not None:
        running = [client_id(request.request_id) for request in call["self"].running]
        state.ledger.crashed(call.result, state.step, running)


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
    ),
]
