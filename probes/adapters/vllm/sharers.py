"""Recomputes the requests that took a repaired request's blocks before its verdict came.

Blocks enter the prefix cache as they are scheduled, so a request of the same step can already hold
KV computed from a substituted id. Eviction does not reach it.
"""

import inspect
import time
from collections.abc import Iterable
from typing import Any

from tokensan.probes import Verdict


class Sharers:
    def __init__(self) -> None:
        self._stale_until: dict[str, int] = {}  # the last step whose output a request must not get

    def recompute(self, verdicts: Iterable[Verdict], scheduler: Any, last_step: int) -> None:
        """Preempt the sharers of tainted blocks, before a failed request gives its blocks up."""
        for verdict in verdicts:
            if tainted := _tainted_blocks(verdict, scheduler):
                # In reverse, so that they return to the queue in their order.
                for request in scheduler.running[::-1]:
                    blocks = _blocks(request.request_id, scheduler)
                    if request.request_id != verdict.request_id and blocks & tainted:
                        scheduler.kv_cache_manager.evict_blocks(blocks)
                        self.preempt(request, scheduler, last_step)

    def hide_stale_rows(self, scheduler_output: Any, step: int) -> None:
        """Unschedule preempted requests, so that `update_from_output` skips their rows."""
        if stale := self._stale_until:
            scheduled = scheduler_output.num_scheduled_tokens
            scheduler_output.num_scheduled_tokens = {
                request_id: count
                for request_id, count in scheduled.items()
                if stale.get(request_id, 0) < step
            }
            self._stale_until = {each: last for each, last in stale.items() if last > step}

    def preempt(self, request: Any, scheduler: Any, last_step: int) -> None:
        """Preempt a running request, as vLLM's `reset_prefix_cache` does."""
        scheduler.running.remove(request)
        if "drop_stale_output" in inspect.signature(scheduler._preempt_request).parameters:
            scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
            return
        scheduler._preempt_request(request, time.monotonic())
        request.num_output_placeholders = 0
        scheduler.prev_step_scheduled_req_ids.discard(request.request_id)
        self._stale_until[request.request_id] = last_step


def _tainted_blocks(verdict: Verdict, scheduler: Any) -> set[int]:
    """Return a request's blocks from a substituted input on. Those before it are sound."""
    if not verdict.replaced_input or verdict.position is None:
        return set()
    if (request := scheduler.requests.get(verdict.request_id)) is None:
        return set()
    return _blocks(request.request_id, scheduler, request.num_prompt_tokens + verdict.position)


def _blocks(request_id: str, scheduler: Any, first_token: int = 0) -> set[int]:
    cache = scheduler.kv_cache_manager
    groups = zip(
        cache.get_block_ids(request_id), cache.coordinator.single_type_managers, strict=False
    )
    blocks = {block for ids, group in groups for block in ids[first_token // group.block_size :]}
    return blocks - {cache.block_pool.null_block.block_id}
