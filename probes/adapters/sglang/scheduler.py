"""The guard's port to SGLang's scheduler, of which each rank has a copy."""

import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import Any

import torch
from cachetools import FIFOCache
from torch import Tensor

from tokensan.probes import Request, Scheduler, Step, Verdict, blamed_parameters
from tokensan.probes.adapters.sglang import hidden_requests, kv
from tokensan.probes.adapters.sglang.health import is_a_health_check
from tokensan.probes.adapters.sglang.kv import srt
from tokensan.probes.adapters.sglang.origins import Origins
from tokensan.probes.adapters.sglang.quarantine import Quarantine
from tokensan.probes.adapters.sglang.recomputations import Recomputations
from tokensan.probes.adapters.sglang.requests import describe


@dataclass
class Launch:
    """A step's `memo`: what its hooks and its delivery need of the batch."""

    reqs: dict[str, Any]
    vocab_size: int
    drafts_a_tree: bool  # as EAGLE and n-gram do. A chain is a tree too
    lengths: Tensor | None = None
    prompt_ends: Tensor | None = None  # of a prefill whose hidden states are still to be checked
    prompt_tokens: int = 0
    discarded: Tensor | None = None
    hidden: set[str | None] = field(default_factory=set)  # SGLang is to pass over their rows
    retried: set[str] = field(default_factory=set)  # their rows are of a try that was given up
    result: Any = None
    may_overflow: bool = False  # a request's parameters can make a NaN of sound logits
    model_peaks: Tensor | None = None  # then, each verified row's largest logit before them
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
        self.quarantine = Quarantine(scheduler, self.on_every_rank)
        self.recomputations = Recomputations(scheduler, self.on_every_rank)
        self.origins = Origins(scheduler, self.quarantine, self.recomputations, self.on_every_rank)
        self._sharers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._to_retract: dict[Any, None] = {}  # in `settle`: the next step may be running on them

    def find(self, request_id: str) -> Request | None:
        if (req := self._req(request_id)) is None:
            return None
        request = describe(req, self.model, self.scheduler)
        return replace(request, is_internal=req in hidden_requests.ALL or is_a_health_check(req))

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
        if not req.output_ids or req.sampling_params.max_new_tokens == 0:
            return int(req.finished())  # a score or an embedding, or a chunk of a prompt
        given = len(rows[[*launch.reqs].index(request_id)]) if rows else 1
        return given - (len(req.output_ids) - len(req.output_ids_through_stop))

    def progress(self) -> Iterator[tuple[str, int, bool]]:
        for req in self.delivering.reqs.values():
            is_aborted = isinstance(req.finished_reason, srt("managers.scheduler").FINISH_ABORT)
            if not is_aborted and req not in hidden_requests.ALL:
                yield req.rid, len(req.output_ids), req.finished()

    def evict(self, request_id: str) -> None:
        self._req(request_id).skip_radix_cache_insert = True

    def examine(self, request_id: str, verdict: Verdict) -> bool:
        shares_poison = functools.partial(self.shares_poison, request_id)
        hidden = self.origins.begin(self._req(request_id), verdict, self.live(), shares_poison)
        if hidden is not None:
            self.reqs[hidden.rid] = hidden
        return hidden is not None

    def is_examining(self) -> bool:
        return bool(self.origins.open)

    def shares_poison(self, request_id: str) -> bool:
        req = self._req(request_id)
        inherited = kv.slots_of(self.runner, req)[: req.cached_tokens]
        is_broken = len(kv.broken_slots(self.runner, inherited)) > 0
        return any(self.on_every_rank(is_broken or req in self._sharers))

    def isolate(self, verdict: Verdict, batch: Any) -> list[str]:
        """Keep a step's wrong KV from other requests. Return those that hold it already.

        The ledger asks only for running requests, but one that has ended leaves its KV behind.
        """
        req = self._req(verdict.request_id or "")
        if req is None or req.rid in self.delivering.retried:
            return []
        if batch.forward_mode.is_extend() and req in batch.reqs:
            start = batch.prefix_lens[batch.reqs.index(req)]
        else:
            start = len(req.origin_input_ids) + len(req.output_ids) - 1
        sharers = self.quarantine.isolate(req, start, verdict.saw_nan, self.live())
        self._sharers.update(sharers if verdict.saw_nan else ())
        return [other.rid for other in sharers]

    def retry(self, request_id: str) -> int | None:
        req = self._req(request_id)
        if req.beam_group is not None or req.input_embeds is not None:
            return None
        for step in self.steps.values():
            step.memo.hidden.add(request_id)
            step.memo.retried.add(request_id)
        self._to_retract[req] = None
        return int(self.scheduler.forward_ct)

    def settle(self, *batches: Any) -> None:
        """Retract and zero what was asked for, before the next batch is given slots."""
        if not (self._to_retract or self.quarantine.holds_nans):
            return
        scheduler = self.scheduler
        scheduler.process_pending_chunked_abort()  # SGLang's next move, which frees slots too
        retracted, self._to_retract = [*filter(scheduler.still_in_batch, self._to_retract)], {}
        if retracted:
            self._wait_for_device()
            for batch in filter(None, batches):
                batch.filter_batch(reqs_to_exclude=retracted)
                batch.batch_is_full = False
        for req in retracted:
            if req.session is not None and req.session.streaming:  # or it would keep its KV
                scheduler.tree_cache.release_session(req.session.session_id)
                req.detach_kv()
            scheduler.request_retirer.retract(req, evict_for_req_count=0, offload_kv=False)
            scheduler._add_request_to_queue(req, is_retracted=True)
        self.quarantine.scrub(self.runners(), self.live())

    def runners(self) -> list[Any]:
        """Return the target's model runner and the drafter's."""
        drafters = getattr(self.scheduler.draft_worker, "_draft_model_runners", tuple)
        return [self.runner, *drafters()]

    def live(self) -> Iterator[Any]:
        """Yield the requests that have not ended, in the same order on every rank."""
        yield from (req for _, req in sorted(self.reqs.items()) if _is_live(req))

    def on_every_rank(self, value: Any) -> list[Any]:
        values = [value] * self.parallel.attn_tp_size
        if len(values) > 1:
            torch.distributed.all_gather_object(values, value, self.scheduler.attn_tp_cpu_group)
        return values

    def _req(self, request_id: str) -> Any:
        """A client may use an id again while the last step of its earlier request is in flight."""
        return self.delivering.reqs.get(request_id) or self.reqs.get(request_id)

    def _wait_for_device(self) -> None:
        self.scheduler.device_module.synchronize()


def _is_live(req: Any) -> bool:
    return not req.finished() and req.owner_list is not None
