"""The scheduler's half: collects what the workers must do about NaNs before their next step.

A step's orders run before it writes anything, so blocks that were freed meanwhile are still intact.
"""

from typing import Any, NamedTuple

from tokensan.probes import Call, Probe, Verdict

_ATTRIBUTE = "tokensan_orders"


class Examination(NamedTuple):
    verdict: tuple[Any, ...]
    blocks: tuple[list[int], ...]  # for each KV cache group
    token_ids: list[int]  # up to the one whose logits were NaN
    is_plain: bool  # the ids alone make its inputs
    cached_tokens: int


class OrderBook:
    def __init__(self, scheduler: Any) -> None:
        self._cache = scheduler.kv_cache_manager
        self._poisoned: dict[int, tuple[int, str]] = {}  # block in use: its group, and who had NaN
        self._examinations: list[tuple[Any, ...]] = []
        self._to_zero: list[tuple[int, int]] = []  # groups and blocks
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
            0 if request.num_preemptions else getattr(request, "num_cached_tokens", 0),
        )
        self._examinations.append(tuple(order))

    def poison(self, request_id: str) -> None:
        """Have a request's blocks zeroed when their last holder lets go of them."""
        null_block = self._cache.block_pool.null_block.block_id
        for group, blocks in enumerate(self._cache.get_block_ids(request_id)):
            self._to_zero.append((group, null_block))  # all padding reads it
            for block in set(blocks) - {null_block}:
                self._poisoned.setdefault(block, (group, request_id))

    def holds_foreign_poison(self, request_id: str) -> bool:
        blocks = (block for group in self._cache.get_block_ids(request_id) for block in group)
        return any(self._poisoned.get(each, (0, request_id))[1] != request_id for each in blocks)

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
        self._to_zero += [(self._poisoned.pop(block)[0], block) for block in free]
        if free:
            self._cache.evict_blocks(free)  # zeros must never pass for a cached prefix


def _freed(call: Call) -> None:
    if book := getattr(call["self"], _ATTRIBUTE, None):
        book.note_free_blocks()


PROBE = Probe("KV scrubbing", "vllm.v1.core.block_pool", "BlockPool.free_blocks", after=_freed)
