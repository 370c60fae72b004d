"""Remembers which blocks the steps in flight write, for a verdict that comes after they are freed.

Under async scheduling a request can end, be preempted or move its sliding window on before the
scheduler learns what its last step did.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from tokensan.probes import Call, Probe

_ATTRIBUTE = "tokensan_in_flight"

Block = tuple[int, int]  # a KV cache group, and a block id
_BlockTables = tuple[list[int], ...]  # one for each group


class _Step:
    __slots__ = ("number", "output", "released", "tables")

    def __init__(self, number: int, output: Any) -> None:
        self.number, self.output = number, output  # the scheduler's
        self.tables: dict[str, list[_BlockTables]] = {}  # of requests that may have lost blocks
        self.released: dict[str, Any] = {}  # the requests that gave up all their blocks


class InFlight:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._cache = scheduler, scheduler.kv_cache_manager
        self._managers = self._cache.coordinator.single_type_managers
        self._frees_early = any(
            type(each).__name__ != "FullAttentionManager" for each in self._managers
        )
        self._steps: deque[_Step] = deque()
        self.on_release: Callable[[Any], None] | None = None  # while it still has its blocks
        setattr(self._cache, _ATTRIBUTE, self)

    def note_step(self, number: int, output: Any) -> None:
        self._steps.append(_Step(number, output))
        if self._frees_early:  # one chunk of a prompt can outrun a window
            widest_decode = 1 + self._scheduler.num_spec_tokens
            for request_id, tokens in output.num_scheduled_tokens.items():
                if tokens > widest_decode:
                    self._note_blocks(request_id)

    def note_release(self, request: Any) -> None:
        if self.on_release is not None:
            self.on_release(request)
        if self._steps:
            self._note_blocks(request.request_id)
            self._steps[-1].released[request.request_id] = request

    def forget_before(self, number: int) -> None:
        while self._steps and self._steps[0].number < number:
            self._steps.popleft()

    def request(self, request_id: str) -> Any:
        """Return a request, even one that has just ended, or None."""
        known = (self._scheduler.requests, *(each.released for each in self._steps))
        return next((each[request_id] for each in known if request_id in each), None)

    def first_token(self, request_id: str, step: int) -> int | None:
        """Return the lowest position that a request computes from `step` on, if it has a step."""
        since = self._since(step)
        for each in since:
            if (start := first_positions(each.output).get(request_id)) is not None:
                # The scheduler counts the drafts in flight as accepted.
                has_drafts = request_id in each.output.scheduled_spec_decode_tokens
                return max(start - has_drafts * self._scheduler.num_spec_tokens * len(since), 0)
        return None

    def admitted(self, step: int) -> dict[str, int]:
        """Return the requests that began from `step` on, with the length of their cache hits."""
        return {
            new.req_id: new.num_computed_tokens
            for each in self._since(step)
            for new in each.output.scheduled_new_reqs
        }

    def blocks(self, request_id: str, step: int | None = None, first_token: int = 0) -> set[Block]:
        """Return a request's blocks from a position on: those it holds, or held since `step`."""
        since = [] if step is None else self._since(step)
        tables = [table for each in since for table in each.tables.get(request_id, ())]
        tables.append(self._cache.get_block_ids(request_id))
        null_block = self._cache.block_pool.null_block.block_id
        return {
            (group, block)
            for each in tables
            for group, manager in self.groups()
            for block in each[group][first_token // manager.block_size :]
            if block != null_block
        }

    def groups(self) -> Iterator[tuple[int, Any]]:
        """Yield each KV cache group's number and manager. One on the host is left out."""
        for group, manager in enumerate(self._managers):
            if manager.block_pool is self._cache.block_pool:
                yield group, manager

    def _note_blocks(self, request_id: str) -> None:
        tables = self._cache.get_block_ids(request_id)
        self._steps[-1].tables.setdefault(request_id, []).append(tables)

    def _since(self, step: int) -> list[_Step]:
        return [each for each in self._steps if each.number >= step]


def first_positions(output: Any) -> dict[str, int]:
    """Return the position at which each request of a scheduler's output goes on."""
    cached = output.scheduled_cached_reqs
    starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    return starts | {new.req_id: new.num_computed_tokens for new in output.scheduled_new_reqs}


def _before_release(call: Call) -> None:
    if in_flight := getattr(call["self"], _ATTRIBUTE, None):
        in_flight.note_release(call["request"])


_MODULE = "vllm.v1.core.kv_cache_manager"
PROBES = [
    Probe("freed blocks", _MODULE, f"KVCacheManager.{name}", ("request",), before=_before_release)
    for name in ("free", "pop_blocks_for_free")
]
