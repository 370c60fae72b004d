"""The guard's port to SGLang's scheduler, of which each rank has a copy."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import torch
from cachetools import FIFOCache
from torch import Tensor

from tokensan.probes import Request, Scheduler, Step, Verdict, blamed_parameters
from tokensan.probes.adapters.sglang import kv
from tokensan.probes.adapters.sglang.kv import srt
from tokensan.probes.adapters.sglang.requests import describe
from tokensan.probes.diagnosis.nan.examiner import Examiner


@dataclass
class Launch:
    """A step's `memo`: what its hooks and its delivery need of the batch."""

    reqs: dict[str, Any]
    vocab_size: int
    drafts_a_tree: bool  # as EAGLE and n-gram do. A chain is a tree too
    lengths: Tensor | None = None
    discarded: Tensor | None = None
    hidden: set[str | None] = field(default_factory=set)  # SGLang is to pass over their rows
    result: Any = None
    may_overflow: bool = False  # a request's parameters can make a NaN of sound logits
    beam_logprobs: list[tuple[str, Tensor]] = field(default_factory=list)


class Port(Scheduler):
    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.runner = scheduler, scheduler.tp_worker.model_runner
        self.parallel = srt("managers.scheduler").get_parallel()
        self.model = str(
            scheduler.server_args.served_model_name or scheduler.server_args.model_path
        )
        self.reqs: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.steps: FIFOCache[int, Step] = FIFOCache(self.parallel.pp_size + 3)  # by `forward_iter`
        self.arriving: Any = None  # the request whose prompt is being checked
        self.delivering = Launch({}, 0, False)
        self._examiner = Examiner(records=self.parallel.attn_tp_rank == 0)
        self._scrubbed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._sharers: weakref.WeakSet[Any] = weakref.WeakSet()
        # Work for `settle`, since the next step may be running on these slots.
        self._to_retract: dict[Any, None] = {}
        self._to_zero: dict[Any, Tensor] = {}
        self._must_flush = False

    def find(self, request_id: str) -> Request | None:
        req = self._req(request_id)
        return req and describe(req, self.model, generates=self.scheduler.is_generation)

    def is_running(self, request_id: str) -> bool:
        req = self._req(request_id)
        return req is not None and (req is self.arriving or _is_live(req))

    def fail(self, request_id: str, reason: str) -> None:
        req, is_callers = self._req(request_id), blamed_parameters(reason)
        # With a plain int, an OpenAI stream would end with no error event.
        status = HTTPStatus.BAD_REQUEST if is_callers else HTTPStatus.INTERNAL_SERVER_ERROR
        if req is self.arriving:
            self.scheduler._reject_bad_request(req, reason)
        elif not req.finished():
            if req.beam_group is not None:  # SGLang leaves the other beams' rows to its caller
                self.scheduler.beam_coordinator._free_member_rows(req.beam_group)
            end = srt("managers.scheduler").FINISH_ABORT(reason, status)
            self.scheduler.request_retirer.abort(req, reason=end, finished_reason=end.to_json())

    def delivered(self, request_id: str) -> int:
        launch = self.delivering
        if request_id not in launch.reqs or request_id in launch.hidden:
            return 0
        req, rows = launch.reqs[request_id], getattr(launch.result, "output_ids", None)
        given = len(rows[[*launch.reqs].index(request_id)]) if rows else 1
        return given - (len(req.output_ids) - len(req.output_ids_through_stop))

    def progress(self) -> Iterator[tuple[str, int, bool]]:
        for req in self.delivering.reqs.values():
            if not isinstance(req.finished_reason, srt("managers.scheduler").FINISH_ABORT):
                yield req.rid, len(req.output_ids), req.finished()

    def num_requests(self) -> int:
        return sum(map(_is_live, self.reqs.values()))

    def evict(self, request_id: str) -> None:
        req = self._req(request_id)
        req.skip_radix_cache_insert = True
        # The chunks of a long prompt are published before its logits are seen.
        self._must_flush |= not req.output_ids and req.kv.cache_protected_len > req.cached_tokens

    def all_ranks_agree(self, vote: bool) -> bool:
        return all(self._on_every_rank(vote))

    def examine(self, request_id: str, verdict: Verdict) -> bool:
        req = self._req(request_id)
        is_readable = self.parallel.pp_size == 1 and kv.shows_a_birth(self.runner)
        has_own_kv = req.kv.holds_kv and req not in self._sharers
        if is_readable and has_own_kv and verdict.position is not None:
            self._wait_for_device()
            length = len(req.origin_input_ids) + verdict.position
            evidence = kv.RequestCache(self.runner, req, length, self._on_every_rank)
            evidence.inherited_tokens = req.cached_tokens if self.shares_poison(request_id) else 0
            self._examiner.examine(verdict, evidence)
        return False

    def shares_poison(self, request_id: str) -> bool:
        req = self._req(request_id)
        inherited = kv.slots_of(self.runner, req)[: req.cached_tokens]
        is_broken = len(kv.broken_slots(self.runner, inherited)) > 0
        return any(self._on_every_rank(is_broken or req in self._sharers))

    def scrub(self, request_id: str) -> None:
        req = self._req(request_id)
        slots = self._mark_for_zeroing(req)
        if req in self._scrubbed:
            return
        self._scrubbed.add(req)
        self._wait_for_device()
        published = kv.broken_slots(self.runner, slots[: req.kv.cache_protected_len])
        self._must_flush |= any(self._on_every_rank(len(published) > 0))
        # The radix cache keeps a prefix for as long as any request holds it.
        for _, other in sorted(self.reqs.items()) if self._must_flush else ():
            if other is req or not _is_live(other):
                continue
            holds_it = bool(torch.isin(kv.slots_of(self.runner, other), published).any())
            if any(self._on_every_rank(holds_it)):
                self._sharers.add(other)
                self._mark_for_zeroing(other)
                self.retry(other.rid)

    def retry(self, request_id: str) -> int | None:
        req = self._req(request_id)
        keeps_its_kv = req.session is not None and req.session.streaming  # even when retracted
        is_plain = req.beam_group is None and req.input_embeds is None and not keeps_its_kv
        if not (is_plain and req.resumable_by_reprefill) or req is self.scheduler.chunked_req:
            return None
        for step in self.steps.values():
            step.memo.hidden.add(request_id)
        self._to_retract[req] = None
        return int(self.scheduler.forward_ct)

    def settle(self, *batches: Any) -> None:
        """Retract, evict and zero what was asked for, before the next batch is given slots."""
        freed = [req for req in self._to_zero if req in self._to_retract or not req.kv.holds_kv]
        if not (self._to_retract or freed or self._must_flush):
            return
        scheduler, cache = self.scheduler, self.scheduler.tree_cache
        retracted, self._to_retract = [each for each in self._to_retract if each.kv.holds_kv], {}
        slots = [self._to_zero.pop(req) for req in freed]
        must_flush, self._must_flush = self._must_flush, False
        self._wait_for_device()
        for batch in filter(None, batches) if retracted else ():
            batch.filter_batch(reqs_to_exclude=retracted)
            batch.batch_is_full = False
        for req in retracted:
            scheduler.request_retirer.retract(req, evict_for_req_count=0, offload_kv=False)
            scheduler._add_request_to_queue(req, is_retracted=True)
        if must_flush:  # SGLang cannot evict one prefix
            cache.evict(srt("mem_cache.base_prefix_cache").EvictParams(cache.evictable_size()))
        if slots:
            self._zero_if_free(torch.cat(slots))

    def runners(self) -> list[Any]:
        """Return the target's model runner and the drafter's."""
        drafters = getattr(self.scheduler.draft_worker, "_draft_model_runners", tuple)
        return [self.runner, *drafters()]

    def _mark_for_zeroing(self, req: Any) -> Tensor:
        slots = kv.slots_of(self.runner, req)
        if req.kv.holds_kv:
            self._to_zero[req] = slots
        return slots

    def _zero_if_free(self, slots: Tensor) -> None:
        """Zero by the allocator's own account: the radix cache and parked sessions hold KV too."""
        size = self.scheduler.page_size
        free = self.scheduler.token_to_kv_pool_allocator.get_all_free_pages()
        pages = (slots // size).unique()
        pages = pages[:0] if free is None else pages[torch.isin(pages, free.to(pages))]
        pages = torch.cat([pages, pages.new_zeros(1)])  # padding writes to page 0
        for runner in self.runners():
            kv.zero_pages(runner, pages, size)
        self._wait_for_device()

    def _req(self, request_id: str) -> Any:
        """A client may use an id again while the last step of its earlier request is in flight."""
        return self.delivering.reqs.get(request_id) or self.reqs.get(request_id)

    def _wait_for_device(self) -> None:
        self.scheduler.device_module.synchronize()

    def _on_every_rank(self, value: Any) -> list[Any]:
        values = [value] * self.parallel.attn_tp_size
        if len(values) > 1:
            torch.distributed.all_gather_object(values, value, self.scheduler.attn_tp_cpu_group)
        return values


def _is_live(req: Any) -> bool:
    return not req.finished() and req.owner_list is not None
