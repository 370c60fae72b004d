"""The half of both vLLM adapters that runs in the scheduler: stamps steps, acts on verdicts."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from tokensan.probes import Call, Ledger, Probe, Stamp, Verdict, contained, dispensable
from tokensan.probes.adapters.vllm import failing, messages, ranks
from tokensan.probes.adapters.vllm.delivery import Delivery
from tokensan.probes.adapters.vllm.kv import in_flight, orders
from tokensan.probes.adapters.vllm.kv.quarantine import Quarantine
from tokensan.probes.adapters.vllm.ranks import Route
from tokensan.probes.adapters.vllm.recomputing import audits, recomputations
from tokensan.probes.adapters.vllm.recomputing.origins import Origins
from tokensan.probes.adapters.vllm.recomputing.recomputations import Recomputations
from tokensan.probes.adapters.vllm.requests import client_id
from tokensan.probes.attaching.patching import Coverage, announce, coverage
from tokensan.probes.diagnosis.audit.audits import WHAT
from tokensan.tracer.settings import settings

MODULE = "vllm.v1.core.sched.scheduler"
_NAME = "vLLM's scheduler"
_ATTRIBUTE = "tokensan_state"
_NO_ANSWER = (
    "vLLM's worker does not answer, so no request is guarded: its runner is not one that tokensan "
    "knows, or tokensan is not installed on its host"
)
_FEW_ANSWERS = "only {} of {} ranks answer: install tokensan on every host"
_UNKNOWN_EXECUTOR = (
    "tokensan does not know this executor, so a bad id that only some ranks see may fail its "
    "request late or, from another host, not at all"
)
_NEEDED_TO_EVICT = ("KVCacheManager.get_block_ids", "KVCacheManager.evict_blocks")


class _State:
    def __init__(self, scheduler: Any) -> None:
        self.route = ranks.route_of(scheduler.vllm_config)
        self.awaits_answer = True
        self.is_busy = False  # with what a fault has left, so that a clean step has work too
        self.has_every_answer = self.route not in (Route.PEERS, Route.SOCKET)
        self.ledger = Ledger(other_ranks=self.route == Route.SOCKET)
        self.failures = failing.Failures(scheduler)
        self.quarantine = Quarantine(scheduler, self.ledger)
        ours = self.recomputations = Recomputations(scheduler, self.quarantine, self.failures)
        self.origins = Origins(scheduler, self.quarantine.orders, ours, self.route)
        self.auditor: audits.Auditor | None = None
        if settings().audit and self.route != Route.SOCKET:
            self.auditor = audits.Auditor(scheduler, self.quarantine, ours)
        tokenizer: Any = getattr(scheduler.structured_output_manager, "tokenizer", None)
        self.tokenizer_size = len(tokenizer) if hasattr(tokenizer, "__len__") else sys.maxsize

    def note_what_is_left(self) -> None:
        has_work = (
            self.failures.due or self.recomputations.running or self.quarantine.preemptions.stale
        )
        self.is_busy = bool(has_work) or not (self.ledger.is_idle and self.quarantine.is_idle)


def start(call: Call) -> None:
    scheduler = call["self"]
    found, unguarded = coverage(PROBES), []
    can_repair = found.can_repair
    if type(scheduler).update_from_output is not sys.modules[MODULE].Scheduler.update_from_output:
        found.missing["request failure"] = f"{type(scheduler).__name__} overrides the function"
        can_repair = False
    if can_repair:
        setattr(scheduler, _ATTRIBUTE, state := _State(scheduler))
        if state.route == Route.SOCKET:
            unguarded = [
                _UNKNOWN_EXECUTOR,
                *["no request's KV is audited"] * bool(settings().audit),
            ]
    if found.missing or unguarded:
        announce(_NAME, Coverage([], found.missing, can_repair), unguarded)


def stamp(call: Call) -> None:
    scheduler, output = call.args[0], call.result
    if (state := getattr(scheduler, _ATTRIBUTE, None)) is None:
        return
    traceparents = {}
    for new in output.scheduled_new_reqs:
        headers = scheduler.requests[new.req_id].trace_headers
        if headers and "traceparent" in headers:
            traceparents[new.req_id] = headers["traceparent"]
    stamp, quarantine = state.ledger.stamp(), state.quarantine
    orders = quarantine.orders.take() if quarantine.orders.has_work else ()
    to_compare = contained(WHAT, state.auditor.note_step, {})(output) if state.auditor else {}
    rest = state.tokenizer_size, orders, state.route, to_compare
    messages.put_envelope(output, stamp, traceparents, *rest)
    quarantine.note_step(stamp.number, output)
    if state.is_busy:  # blocks enter the prefix cache as they are scheduled
        for request_id in (*state.ledger.tainted(), *state.failures.due):
            quarantine.evict(quarantine.in_flight.blocks(request_id))


def delivering(call: Call) -> contextlib.AbstractContextManager[None] | None:
    """Return what acts on a step's verdicts, or None if the step is clean."""
    output, state = call["model_runner_output"], getattr(call.args[0], _ATTRIBUTE, None)
    stamp = messages.read_stamp(call["scheduler_output"])
    if state is None or stamp is None:
        return None
    state.quarantine.in_flight.forget_before(stamp.number - 1)
    answers = messages.take_answers(output) if output.num_nans_in_logits else []
    if not (answers or state.is_busy or state.awaits_answer) and state.has_every_answer:
        return None if state.auditor is None else _ending_recomputations(call, state)
    return _delivering(call, state, answers, stamp)


def crashed(call: Call) -> None:
    if (state := getattr(call["self"], _ATTRIBUTE, None)) is not None:
        running = [client_id(request.request_id) for request in call["self"].running]
        state.ledger.crashed(call.result, state.ledger.steps, running)


def _delivering(
    call: Call, state: _State, answers: list[messages.Answer], stamp: Stamp
) -> contextlib.AbstractContextManager[None] | None:
    scheduler, delivery = call["self"], Delivery(call["self"], state)
    if state.route == Route.PEERS:
        answers = ranks.of_all_peers(answers, scheduler)
    verdicts = _verdicts(answers, scheduler, state, call["model_runner_output"], stamp, delivery)
    if state.recomputations.running:
        contained("the search for a NaN's origin", state.origins.conclude)(answers, verdicts)
        if state.auditor is not None:
            contained(WHAT, state.auditor.conclude)(answers)
        with dispensable("the end of recomputations"):
            verdicts = state.recomputations.before_delivery(verdicts)
    if verdicts or state.is_busy:
        return _acting(call, state, verdicts, stamp.number, delivery)
    return None if state.auditor is None else _ending_recomputations(call, state)


def _verdicts(
    answers: list[messages.Answer],
    scheduler: Any,
    state: _State,
    output: Any,
    stamp: Stamp,
    delivery: Delivery,
) -> list[Verdict]:
    config = scheduler.vllm_config
    if state.awaits_answer and output.req_ids:
        state.awaits_answer = False
        _warn_of_silent_ranks(len(answers), state.route, config)
    if state.route == Route.SOCKET:
        own = [verdict for answer in answers for verdict in answer.verdicts]
        return state.ledger.gather(own, stamp, delivery)
    return state.ledger.join(ranks.by_stage(answers, config)) if answers else []


def _warn_of_silent_ranks(answers: int, route: str, config: Any) -> None:
    expected = 1 if route == Route.SOCKET else ranks.count(config)
    if not answers:
        announce(_NAME, Coverage([], {"model runner": _NO_ANSWER}, can_repair=False))
    elif answers < expected:
        missing = {"other ranks": _FEW_ANSWERS.format(answers, expected)}
        announce(_NAME, Coverage([], missing, can_repair=True))


@contextlib.contextmanager
def _acting(
    call: Call, state: _State, verdicts: list[Verdict], step: int, delivery: Delivery
) -> Iterator[None]:
    """Act on a step's verdicts around vLLM's own `update_from_output`."""
    quarantine, drafts = state.quarantine, call["scheduler_output"].scheduled_spec_decode_tokens
    state.is_busy = True
    # A block's writer goes before its sharers, as it was admitted before them.
    places = {each.request_id: place for place, each in enumerate(call["self"].running)}
    verdicts = sorted(verdicts, key=lambda each: places.get(each.request_id, -1))
    spoilt = [each for each in verdicts if each.spoils_step and not quarantine.is_settled(each)]
    _isolate(quarantine, verdicts, [each for each in spoilt if each.request_id in drafts], step)
    of_clients = [each for each in verdicts if each.request_id not in state.recomputations.running]
    contained("the ledger", state.ledger.before_delivery)(of_clients, delivery)
    with dispensable("the rows of preempted requests"):
        quarantine.preemptions.hide_stale_rows(call["scheduler_output"], step)
    with state.failures.ending(call["model_runner_output"]):
        yield
    delivery.outputs = call.result
    try:
        state.ledger.after_delivery(delivery)
        for verdict in spoilt:  # a step that only made the drafts keeps its token
            quarantine.recompute(verdict.request_id or "", step + 1)
    finally:
        state.failures.note_outputs(call.result)
        quarantine.after_delivery()
        _after_delivery(call, state)


@contextlib.contextmanager
def _ending_recomputations(call: Call, state: _State) -> Iterator[None]:
    yield
    _after_delivery(call, state)


def _after_delivery(call: Call, state: _State) -> None:
    with dispensable("the end of recomputations"):
        state.recomputations.after_delivery(call.result)
    if state.auditor is not None:
        state.auditor.after_delivery(call.result)
    state.note_what_is_left()


def _isolate_blocks(
    quarantine: Quarantine, verdicts: list[Verdict], spoilt: list[Verdict], step: int
) -> None:
    quarantine.before_delivery(verdicts)
    for verdict in spoilt:
        quarantine.recompute(verdict.request_id or "", step)


# Whatever goes wrong there, a repaired request must not go on.
_isolate = contained("the quarantine of a fault's blocks", _isolate_blocks)

PROBES = [
    Probe("scheduler start-up", MODULE, "Scheduler.__init__", after=start, essential=True),
    Probe("step stamp", MODULE, "Scheduler.schedule", after=stamp, failed=crashed, essential=True),
    Probe(
        "request failure",
        MODULE,
        "Scheduler.update_from_output",
        ("scheduler_output", "model_runner_output"),
        around=delivering,
        failed=crashed,
        essential=True,
        needs=failing.NEEDED,
    ),
    Probe("cache eviction", MODULE, "Scheduler._preempt_request", needs=_NEEDED_TO_EVICT),
    orders.PROBE,
    *in_flight.PROBES,
    *ranks.PROBES,
    *recomputations.PROBES,
    *audits.PROBES,
]
