"""The scheduler's half: collects what the workers must do about NaNs before their next step.

A step's orders run before it writes anything, so blocks that were freed meanwhile are still intact.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tokensan.probes import Call, Probe, Verdict

_ATTRIBUTE = "tokensan_orders"


class Examination(NamedTuple):
    verdict: tuple[Any, ...]
    blocks: tuple[list[int], ...]  # for each KV cache group
    token_ids: list[int]  # up to the one whose logits were NaN
    is_plain: bool  # the ids alone make its inputs
    inherited_tokens: int


class OrderBook:
    def __init__(self, scheduler: Any) -> None:
        self._cache = scheduler.kv_cache_manager
        self._poisoned: dict[int, tuple[int, str]] = {}  # block in use: its group, and who had NaN
        self._examinations: list[tuple[Any, ...]] = []
        self._to_zero: list[tuple[int, int]] = []  # groups and blocks
        self._null_block = self._cache.block_pool.null_block.block_id
        setattr(self._cache.block_pool, _ATTRIBUTE, self)

    def examine(self, request: Any, verdict: Verdict) -> None:
        length = request.num_prompt_tokens + (verdict.position or 0)
        if verdict.position is None or not 0 < length <= request.num_tokens:
            return
        order = Examination(
            tuple(verdict),
            self._cache.get_block_ids(request.request_id),
            request.all_token_ids[:length],
            not (request.mm_features or request.prompt_embeds is not None),
            self.inherited_tokens(request.request_id),
        )
        self._examinations.append(tuple(order))

    def poison(self, request_id: str) -> None:
        """Have a request's blocks zeroed when their last holder lets go of them."""
        for group, blocks in self._blocks(request_id):
            for block in blocks:
                if block != self._null_block:
                    self._poisoned.setdefault(block, (group, request_id))

    def inherited_tokens(self, request_id: str) -> int:
        """Return how far a request's blocks are those of another request that had a NaN."""
        managers = self._cache.coordinator.single_type_managers
        ends = (
            (index + 1) * managers[group].block_size
            for group, blocks in self._blocks(request_id)
            for index, block in enumerate(blocks)
            if self._poisoned.get(block, (0, request_id))[1] != request_id
        )
        return max(ends, default=0)

    def take(self) -> tuple[Any, ...]:
        """Return the orders as plain data, or () if there are none."""
        if not (self._examinations or self._to_zero):
            return ()
        orders = self._examinations, self._to_zero
        self._examinations, self._to_zero = [], []
        return orders

    def note_free_blocks(self) -> None:
        pool = self._cache.block_pool
        free = {block for block in self._poisoned if not pool.blocks[block].ref_cnt}
        if free:
            freed = [(self._poisoned.pop(block)[0], block) for block in free]
            # All padding reads the null block.
            self._to_zero += [*freed, *{(group, self._null_block) for group, _ in freed}]
            self._cache.evict_blocks(free)  # zeros must never pass for a cached prefix

    def _blocks(self, request_id: str) -> Iterator[tuple[int, list[int]]]:
        """Yield its blocks in each group. One with a pool of its own, on the host, is left out."""
        managers = self._cache.coordinator.single_type_managers
        for group, blocks in enumerate(self._cache.get_block_ids(request_id)):
            if managers[group].block_pool is self._cache.block_pool:
                yield group, blocks


def _freed(call: Call) -> None:
    if book := getattr(call["self"], _ATTRIBUTE, None):
        book.note_free_blocks()


PROBE = Probe("KV scrubbing", "vllm.v1.core.block_pool", "BlockPool.free_blocks", after=_freed)
