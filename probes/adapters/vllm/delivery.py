"""Does to vLLM's scheduler what the ledger asks, around one call of `update_from_output`."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from tokensan.probes import Verdict

# What `Delivery` calls, as the scheduler's module names it.
NEEDED_TO_FAIL = (
    "Scheduler.finish_requests",
    "RequestStatus.FINISHED_ERROR",
    "Request.is_finished",
    "Request.num_output_tokens",
    "Request.get_finished_reason",
    "Request.take_events",
    "EngineCoreOutput",
    "EngineCoreOutputs",
)
NEEDED_TO_EVICT = ("KVCacheManager.get_block_ids", "KVCacheManager.evict_blocks")


class Delivery:
    def __init__(self, scheduler: Any, state: Any) -> None:
        self.outputs: dict[int, Any] = {}  # of `update_from_output`, by client
        self._scheduler, self._state = scheduler, state
        self._before: dict[str, tuple[Any, int]] = {}
        self._evicted: set[int] = set()
        self._failures: list[tuple[int, Any]] = []

    def is_running(self, request_id: str) -> bool:
        request = self._scheduler.requests.get(request_id)
        if request is None or request.is_finished():
            return False
        self._before.setdefault(request_id, (request, request.num_output_tokens))
        return True

    def delivered(self, request_id: str) -> int:
        request, before = self._before.get(request_id, (None, 0))
        return int(request.num_output_tokens - before) if request else 0

    def progress(self) -> Iterator[tuple[str, int, bool]]:
        for output in (each for batch in self.outputs.values() for each in batch.outputs):
            if output.new_token_ids or output.pooling_output is not None:
                request = self._scheduler.requests.get(output.request_id)
                yield (
                    output.request_id,
                    request.num_output_tokens if request else 0,
                    output.finished,
                )

    def evict(self, request_id: str) -> None:
        # All its blocks: a NaN's source is unknown, and an eviction costs only a recomputation.
        if self.is_running(request_id):
            cache = self._scheduler.kv_cache_manager
            blocks = {block for group in cache.get_block_ids(request_id) for block in group}
            cache.evict_blocks(blocks)
            self._evicted |= blocks

    def examine(self, request_id: str, verdict: Verdict) -> bool:
        if self.is_running(request_id):
            self._state.orders.examine(self._scheduler.requests[request_id], verdict)
        return True

    def num_requests(self) -> int:
        return len(self._scheduler.requests)

    def scrub(self, request_id: str) -> None:
        if self.is_running(request_id):
            self._state.orders.poison(request_id)

    def shares_poison(self, request_id: str) -> bool:
        return bool(self._state.orders.inherited_tokens(request_id))

    def retry(self, request_id: str) -> int | None:
        request, last_step = self._scheduler.requests.get(request_id), self._state.ledger.steps
        if request not in self._scheduler.running:
            return None
        self._state.sharers.preempt(request, self._scheduler, last_step)
        return int(last_step)

    def fail(self, request_id: str, reason: str) -> None:
        """Finish the request, and make its last output: `finish_requests` tells no client."""
        request = self._scheduler.requests[request_id]
        self._scheduler.finish_requests(request_id, type(request.status).FINISHED_ERROR)
        # Without its events and prefill figures, the request would skew the server's metrics.
        fields = {
            "request_id": request_id,
            "new_token_ids": [],
            "finish_reason": request.get_finished_reason(),
            "stop_reason": reason,
            "events": request.take_events(),
            "trace_headers": request.trace_headers,
        }
        if hasattr(request, "take_prefill_stats"):
            fields["prefill_stats"] = request.take_prefill_stats()
        else:
            fields["num_cached_tokens"] = max(request.num_cached_tokens, 0)
        if request.pooling_params is not None:
            # The front end would die on a pooling request's output that has none. One NaN also
            # passes for a score, where an empty tensor would cost `LLM.score` its whole batch.
            fields["pooling_output"] = torch.full((1,), torch.nan, device="cpu")
        self._failures.append((request.client_index, _engine().EngineCoreOutput(**fields)))

    def finish(self) -> None:
        """Add the failures to the step's outputs, and evict the blocks that the step has cached."""
        for client, failure in self._failures:
            self.outputs.setdefault(client, _engine().EngineCoreOutputs()).outputs.append(failure)
        if self._evicted:
            self._scheduler.kv_cache_manager.evict_blocks(self._evicted)


def _engine() -> Any:
    return sys.modules["vllm.v1.engine"]
