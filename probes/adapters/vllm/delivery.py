"""Does to vLLM's scheduler what the ledger asks, around one call of `update_from_output`."""

from collections.abc import Iterator
from typing import Any

from tokensan.probes import Verdict
from tokensan.probes.adapters.vllm.failing import Failures
from tokensan.probes.adapters.vllm.kv.quarantine import Quarantine
from tokensan.probes.adapters.vllm.recomputing.origins import Origins


class Delivery:
    def __init__(self, scheduler: Any, state: Any) -> None:
        self.outputs: dict[int, Any] = {}  # of `update_from_output`, by client
        self._scheduler, self._state = scheduler, state
        self._failures: Failures = state.failures
        self._quarantine: Quarantine = state.quarantine
        self._origins: Origins = state.origins
        self._before: dict[str, tuple[Any, int]] = {}
        self._evicted: set[str] = set()

    def is_running(self, request_id: str) -> bool:
        request = self._scheduler.requests.get(request_id)
        if request is None or request.is_finished() or request_id in self._failures.due:
            return False
        self._before.setdefault(request_id, (request, request.num_output_tokens))
        return True

    def delivered(self, request_id: str) -> int:
        request, before = self._before.get(request_id, (None, 0))
        if request is not None and request.pooling_params is not None:
            return int(request.status.name == "FINISHED_STOPPED")
        return int(request.num_output_tokens - before) if request else 0

    def progress(self) -> Iterator[tuple[str, int, bool]]:
        for output in (each for batch in self.outputs.values() for each in batch.outputs):
            has_result = output.new_token_ids or output.pooling_output is not None
            is_a_clients = output.request_id not in self._state.recomputations.running
            if has_result and is_a_clients and output.request_id not in self._failures.due:
                request = self._scheduler.requests.get(output.request_id)
                yield (
                    output.request_id,
                    request.num_output_tokens if request else 0,
                    output.finished,
                )

    def evict(self, request_id: str) -> None:
        # All its blocks: a NaN's source is unknown, and an eviction costs only a recomputation.
        self._quarantine.evict(self._quarantine.in_flight.blocks(request_id))
        self._evicted.add(request_id)

    def examine(self, request_id: str, verdict: Verdict) -> bool:
        request = self._scheduler.requests.get(request_id)
        return request is not None and self._origins.begin(request, verdict)

    def is_examining(self) -> bool:
        return bool(self._origins.open)

    def scrub(self, request_id: str) -> None:
        self._quarantine.orders.poison(request_id, self._quarantine.in_flight.blocks(request_id))

    def shares_poison(self, request_id: str) -> bool:
        return bool(self._quarantine.orders.inherited_tokens(request_id))

    def retry(self, request_id: str) -> int | None:
        has_restarted = self._quarantine.restart(self._scheduler.requests[request_id])
        return int(self._state.ledger.steps) if has_restarted else None

    def fail(self, request_id: str, reason: str) -> None:
        self._failures.due[request_id] = reason
        if request_id in self._evicted:
            self._quarantine.settle(request_id)
