"""The scheduler's half of the KV audit: begins one as a request ends, and acts on its result."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tokensan.probes import Call, Probe, contained, dispensable
from tokensan.probes.adapters.vllm import ranks
from tokensan.probes.adapters.vllm.kv.orders import Copy
from tokensan.probes.adapters.vllm.kv.quarantine import Quarantine
from tokensan.probes.adapters.vllm.messages import Answer
from tokensan.probes.adapters.vllm.recomputing import hidden_requests, second_tries
from tokensan.probes.adapters.vllm.recomputing.held_replies import HeldReplies
from tokensan.probes.adapters.vllm.recomputing.provenance import Provenance
from tokensan.probes.adapters.vllm.recomputing.recomputations import Recomputations
from tokensan.probes.adapters.vllm.recomputing.stop_strings import StopStrings
from tokensan.probes.adapters.vllm.requests import client_id, is_internal
from tokensan.probes.diagnosis.audit.audits import REASON, WHAT, Audited, Audits, Fate
from tokensan.probes.diagnosis.audit.comparison import Mismatch, Result, worst
from tokensan.tracer.records import Action, Outcome

_ATTRIBUTE = "tokensan_auditor"
_FINISHED = ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")
_CHANGE_WEIGHTS = ("reload_weights", "update_weights", "finish_weight_update")
_STOP_REASONS = {Fate.SENT: None, Fate.FAILED: REASON, Fate.COMPUTED_AGAIN: second_tries.SIGNAL}


@dataclass
class _Audit:
    request: Any
    order: Copy
    results: list[Result] = field(default_factory=list)  # of each rank


class Auditor:
    def __init__(
        self, scheduler: Any, quarantine: Quarantine, recomputations: Recomputations
    ) -> None:
        self.provenance = Provenance(scheduler, quarantine.in_flight)
        self._scheduler, self._cache = scheduler, scheduler.kv_cache_manager
        self._quarantine, self._recomputations = quarantine, recomputations
        self._audits, self._replies = Audits(), HeldReplies()
        self._open: dict[str, _Audit] = {}  # by the id of the recomputation
        self._numbers = itertools.count()
        self._to_start_over: list[Any] = []
        setattr(scheduler, _ATTRIBUTE, self)
        quarantine.in_flight.on_release = contained(WHAT, self.provenance.note_holder)
        self._watch_the_scheduler()

    def note_step(self, output: Any) -> dict[str, Any]:
        """Return the blocks of the recomputations whose last token this step computes."""
        self.provenance.note_hits(output)
        return {
            name: self._cache.get_block_ids(name)
            for name in self._open.keys() & output.num_scheduled_tokens.keys()
            if self._scheduler.requests[name].num_computed_tokens >= self._open[name].order.length
        }

    def conclude(self, answers: Iterable[Answer]) -> None:
        by_number = {each.order.number: each for each in self._open.values()}
        for number, result in (each for answer in answers for each in answer.comparisons):
            if (audit := by_number.get(number)) is not None:
                audit.results.append(result)
                if len(audit.results) == ranks.count(self._scheduler.vllm_config):
                    self._act(self._open.pop(audit.order.request_id).request, worst(audit.results))

    def after_delivery(self, outputs: dict[int, Any]) -> None:
        self._replies.edit(outputs)
        self._recomputations.has_held_outputs = bool(self._replies)
        while self._to_start_over:
            second_tries.start(self._to_start_over.pop())

    def note_aborts(self, request_ids: Iterable[str]) -> None:
        """vLLM passes over the abort of a request that has ended, though its reply is held."""
        for request_id in request_ids:
            self._replies.let_go(request_id, None)

    def _watch_the_scheduler(self) -> None:
        """Wrap two methods of this scheduler alone, so that no other server pays for them."""
        scheduler = self._scheduler
        take_tokens, free = scheduler._update_request_with_output, scheduler._free_request
        ends_on_a_string = contained(WHAT, StopStrings(scheduler).end)
        note_end = contained(WHAT, self._note_end)

        def take_tokens_and_read_them(request: Any, *args: Any, **kwargs: Any) -> Any:
            tokens, has_stopped = take_tokens(request, *args, **kwargs)
            if not has_stopped and self._audits.must_wait(request, request.request_id):
                has_stopped = bool(ends_on_a_string(request))
            return tokens, has_stopped

        # Not where its blocks are freed: a connector may put that off until the reply has gone.
        def audit_and_free(request: Any, *args: Any, **kwargs: Any) -> Any:
            note_end(request)
            return free(request, *args, **kwargs)

        scheduler._update_request_with_output = take_tokens_and_read_them
        scheduler._free_request = audit_and_free

    def _note_end(self, request: Any) -> None:
        """Begin an audit, if this request is chosen. One that was aborted may have had output."""
        length, status = request.num_tokens - 1, request.status.name
        if status not in _FINISHED:
            outcome = Outcome.CONTINUED if status == "FINISHED_ABORTED" else Outcome.REQUEST_FAILED
            self._audits.end_second_try(_named(request), outcome)
        has_ended_well = status in (*_FINISHED, "FINISHED_ABORTED")
        if not has_ended_well or is_internal(request) or not request.num_output_tokens:
            return
        is_at_risk = self.provenance.is_at_risk(request)
        waiting = (each.order.length for each in self._open.values())
        if not (
            self._audits.is_suspect(request, request.request_id)
            or self._audits.chooses(is_at_risk=is_at_risk, waiting=waiting)
        ):
            return
        has_its_kv = request.num_computed_tokens >= length and not request.resumable
        if not has_its_kv or hidden_requests.obstacle(self._scheduler, request, length):
            if status in _FINISHED and request in self._audits.suspects:
                self._replies.wanted.add(request.request_id)
            self._act(request, None)
            return
        hidden = hidden_requests.recomputation_of(self._scheduler, request, length)
        blocks = self._cache.get_block_ids(request.request_id)
        order = Copy(next(self._numbers), hidden.request_id, length, blocks)
        self._quarantine.orders.copy(order)
        self.provenance.stands_for[hidden] = request
        self._open[hidden.request_id] = _Audit(request, order)
        self._recomputations.add(hidden, functools.partial(self._give_up, hidden.request_id))
        if status in _FINISHED and self._audits.must_wait(request, request.request_id):
            self._replies.wanted.add(request.request_id)

    def _act(self, request: Any, result: Result) -> None:
        request_id, named, known = request.request_id, _named(request), {}
        is_held = self._replies.is_awaited(request_id)
        can_start_over = second_tries.is_possible(request, self._scheduler)
        fate = self._audits.fate(named, result, is_held=is_held, can_start_over=can_start_over)
        # First, so that no error of ours can leave a client waiting.
        self._replies.let_go(request_id, _STOP_REASONS[fate])
        if fate is Fate.COMPUTED_AGAIN:
            self._to_start_over.append(request)
        if isinstance(result, Mismatch):
            with dispensable("the description of a KV mismatch"):
                known = self.provenance.known_of(request, result)
            if self._audits.action is Action.FAILED:
                self._isolate(request, result.position)
        self._audits.record(named, result, fate, **known)

    def _give_up(self, hidden_id: str, why: str) -> None:
        if (audit := self._open.pop(hidden_id, None)) is not None:
            self._act(audit.request, None)

    def _isolate(self, request: Any, position: int) -> None:
        """Whatever was computed on top of the wrong block is wrong too, whoever has cached it."""
        self._quarantine.forget_everything(request, position)
        index = position // self._cache.block_pool.hash_block_size
        prefix = request.block_hashes[index : index + 1]
        for other in self._scheduler.running if prefix else ():
            if other.block_hashes[index : index + 1] == prefix:
                self._audits.suspects.add(other)


def _named(request: Any) -> Audited:
    return Audited(client_id(request.request_id), request.request_id, request)


def _auditor_of(core: Any) -> Auditor | None:
    return getattr(getattr(core, "scheduler", None), _ATTRIBUTE, None)


def _note_call(call: Call) -> None:
    if (auditor := _auditor_of(call["self"])) and call["method"] in _CHANGE_WEIGHTS:
        auditor.provenance.note_new_weights()


def _note_aborts(call: Call) -> None:
    if auditor := _auditor_of(call["self"]):
        auditor.note_aborts(call["request_ids"])


_CORE = "vllm.v1.engine.core"
PROBES = [
    Probe("weight updates", _CORE, "EngineCore.collective_rpc", after=_note_call, optional=True),
    Probe("aborts", _CORE, "EngineCore.abort_requests", after=_note_aborts, optional=True),
    *second_tries.CORE_PROBES,
]
