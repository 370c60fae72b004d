"""The scheduler's half of the KV audit: begins one as a request ends, and acts on its result."""

import functools
import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tokensan.probes import Call, Probe, dispensable
from tokensan.probes.adapters.vllm import ranks
from tokensan.probes.adapters.vllm.kv.orders import Copy
from tokensan.probes.adapters.vllm.kv.quarantine import Quarantine
from tokensan.probes.adapters.vllm.messages import Answer
from tokensan.probes.adapters.vllm.recomputing import hidden_requests
from tokensan.probes.adapters.vllm.recomputing.held_replies import HeldReplies
from tokensan.probes.adapters.vllm.recomputing.recomputations import Recomputations
from tokensan.probes.adapters.vllm.requests import client_id, is_internal
from tokensan.probes.diagnosis.audit.audits import Audited, Audits
from tokensan.probes.diagnosis.audit.comparison import Mismatch
from tokensan.probes.diagnosis.audit.holders import Holder, Holders
from tokensan.tracer.records import Action

_ATTRIBUTE = "tokensan_auditor"
_FINISHED = ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")
_WAITING_TOKENS = 1 << 16  # whose copies a worker keeps at once, unless replies wait for them
_CHANGE_WEIGHTS = ("reload_weights", "update_weights", "finish_weight_update")


@dataclass
class _Audit:
    request: Any
    order: Copy
    results: list[Mismatch | str] = field(default_factory=list)  # of each rank


class Auditor:
    def __init__(
        self, scheduler: Any, quarantine: Quarantine, recomputations: Recomputations
    ) -> None:
        self.replies = HeldReplies()
        self._scheduler, self._cache = scheduler, scheduler.kv_cache_manager
        self._quarantine, self._recomputations = quarantine, recomputations
        self._audits, self._holders = Audits(), Holders()
        self._open: dict[str, _Audit] = {}  # by the id of the recomputation
        self._numbers = itertools.count()
        self._suspects: weakref.WeakSet[Any] = weakref.WeakSet()  # they hold blocks found wrong
        # How many of a request's tokens came from the prefix cache, and from any cache.
        self._hits: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._stands_for: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._older_than_weights: set[bytes] = set()  # hashes, of blocks cached at the last update
        setattr(scheduler, _ATTRIBUTE, self)

    def note_step(self, output: Any) -> dict[str, Any]:
        """Return the blocks of the recomputations whose last token this step computes."""
        for new in output.scheduled_new_reqs:
            request = self._scheduler.requests[new.req_id]
            stats = getattr(request, "prefill_stats", None)
            loaded = stats.num_external_cached_tokens if stats else 0
            self._hits[request] = new.num_computed_tokens - loaded, new.num_computed_tokens
        return {
            name: self._cache.get_block_ids(name)
            for name in self._open.keys() & output.num_scheduled_tokens.keys()
            if self._scheduler.requests[name].num_computed_tokens >= self._open[name].order.length
        }

    def note_release(self, request: Any) -> None:
        """Begin an audit, if this request has ended and is chosen."""
        self._note_holder(request)
        length, is_held = request.num_tokens - 1, self._audits.holds_replies
        has_ended_well = request.status.name in (*_FINISHED, "FINISHED_ABORTED")
        has_its_kv = request.num_output_tokens and request.num_computed_tokens >= length
        if not (has_ended_well and has_its_kv) or is_internal(request) or request.resumable:
            return
        is_at_risk = request.num_preemptions > 0 or self._hits.get(request, (0, 0))[1] > 0
        if request in self._suspects:
            is_held = True
        elif not self._audits.chooses(is_at_risk=is_at_risk):
            return
        is_crowded = sum(each.order.length for each in self._open.values()) > _WAITING_TOKENS
        if (is_crowded and not is_held) or hidden_requests.obstacle(
            self._scheduler, request, length
        ):
            self._audits.count("skipped")
            return
        hidden = hidden_requests.recomputation_of(self._scheduler, request, length)
        blocks = self._cache.get_block_ids(request.request_id)
        order = Copy(next(self._numbers), hidden.request_id, length, blocks)
        self._quarantine.orders.copy(order)
        self._stands_for[hidden] = request
        self._open[hidden.request_id] = _Audit(request, order)
        self._recomputations.add(hidden, functools.partial(self._give_up, hidden.request_id))
        if is_held and request.status.name in _FINISHED:
            self.replies.wanted.add(request.request_id)

    def conclude(self, answers: Iterable[Answer]) -> None:
        by_number = {each.order.number: each for each in self._open.values()}
        for number, result in (each for answer in answers for each in answer.comparisons):
            if (audit := by_number.get(number)) is not None:
                audit.results.append(result)
                if len(audit.results) == ranks.count(self._scheduler.vllm_config):
                    self._act(self._open.pop(audit.order.request_id))

    def note_new_weights(self) -> None:
        held = (
            each for request in self._scheduler.requests.values() for each in request.block_hashes
        )
        cached = (each.block_hash for each in self._cache.block_pool.blocks if each.block_hash)
        # A cached block's hash ends in the four bytes of its group.
        self._older_than_weights = {*held, *(each[:-4] for each in cached)}

    def _act(self, audit: _Audit) -> None:
        request, known = audit.request, {}
        found = [each for each in audit.results if isinstance(each, Mismatch)]
        # First, so that no error of ours can leave a client waiting.
        fails = bool(found) and self._audits.action is Action.FAILED
        self.replies.let_go(request.request_id, fails=fails)
        if not found:
            self._audits.count("passed" if "passed" in audit.results else "skipped")
            return
        first = min(found, key=lambda each: (*each[:2], each.kind == "unknown"))
        if fails:
            self._isolate(request, first.position)
        with dispensable("the description of a KV mismatch"):
            known = self._known_of(audit, first)
        named = Audited(client_id(request.request_id), request.request_id)
        self._audits.record(named, first, **known)
        self._audits.end_unhealed(named, is_held=request.request_id in self.replies)

    def _give_up(self, hidden_id: str, why: str) -> None:
        if (audit := self._open.pop(hidden_id, None)) is not None:
            self._audits.count("skipped")
            self.replies.let_go(audit.request.request_id)

    def _isolate(self, request: Any, position: int) -> None:
        """Whatever was computed on top of the wrong block is wrong too, whoever has cached it."""
        self._quarantine.forget_everything(request, position)
        index = position // self._cache.block_pool.hash_block_size
        prefix = request.block_hashes[index : index + 1]
        for other in self._scheduler.running if prefix else ():
            if other.block_hashes[index : index + 1] == prefix:
                self._suspects.add(other)

    def _known_of(self, audit: _Audit, found: Mismatch) -> dict[str, Any]:
        request, index = audit.request, found.position // self._cache.block_pool.hash_block_size
        source = self._source(request, found.position)
        known: dict[str, Any] = {"source": source}
        is_old = not self._older_than_weights.isdisjoint(request.block_hashes[index : index + 1])
        if is_old and source == "prefix_cache":
            return known | {"kind": "stale_weights"}
        if found.copy_at is None:
            return known
        for other in self._scheduler.running:
            self._note_holder(other)
        block, offset = found.copy_at
        return known | self._holders.whose(block, offset, _holder(request, 0), index)

    def _source(self, request: Any, position: int) -> str | None:
        local, cached = self._hits.get(request, (0, 0))
        has_connector = self._scheduler.connector is not None
        knows_the_tier = hasattr(request, "prefill_stats") and not request.num_preemptions
        if position >= cached:
            return None if request.num_preemptions else "computed"
        if has_connector and not knows_the_tier:
            return None
        is_an_offload = "Offload" in type(self._scheduler.connector).__name__
        return "prefix_cache" if position < local else "offload" if is_an_offload else "connector"

    def _note_holder(self, request: Any) -> None:
        tables = self._cache.get_block_ids(request.request_id)
        starts = (
            (block, index * manager.block_size)
            for group, manager in self._quarantine.in_flight.groups()
            for index, block in enumerate(tables[group])
        )
        owner = self._stands_for.get(request, request)
        written = min(request.num_computed_tokens, request.num_tokens)
        self._holders.note(_holder(owner, 0 if is_internal(owner) else written), starts)


def _holder(request: Any, written: int) -> Holder:
    request_id = request.request_id
    return Holder(client_id(request_id), request_id, request.block_hashes, written)


def _note_call(call: Call) -> None:
    auditor = getattr(getattr(call["self"], "scheduler", None), _ATTRIBUTE, None)
    if auditor is not None and call["method"] in _CHANGE_WEIGHTS:
        auditor.note_new_weights()


PROBE = Probe(
    "weight updates",
    "vllm.v1.engine.core",
    "EngineCore.collective_rpc",
    after=_note_call,
    optional=True,
)
