"""The scheduler's half: collects what the workers must do about faults before their next step.

A step's orders run before it writes anything, so blocks that were freed meanwhile are still intact.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tokensan.probes import Probe, contained
from tokensan.probes.adapters.vllm.kv.in_flight import Block


class Watch(NamedTuple):
    """A recomputation whose steps the workers are to watch for a NaN."""

    number: int  # equal in all the schedulers of an external launcher, unlike the ids
    request_id: str
    suspect_id: str
    length: int
    blocks: tuple[list[int], ...]  # the suspect's, for each KV cache group
    adapter_id: int | None


class Copy(NamedTuple):
    """The blocks of a request that has ended, to be copied for its audit before they are reused."""

    number: int
    request_id: str  # of its recomputation
    length: int
    blocks: tuple[list[int], ...]


class Orders(NamedTuple):
    watches: list[tuple[Any, ...]]
    to_zero: list[Block]
    restarted: list[str]  # requests that will compute their whole prompt again
    copies: list[tuple[Any, ...]]


class _Poison(NamedTuple):
    owner: str  # the request that had the fault
    groups: set[int]


class OrderBook:
    def __init__(self, scheduler: Any) -> None:
        self.has_work = False  # for `take`
        self._cache = scheduler.kv_cache_manager
        self._pool = self._cache.block_pool
        # A connector may still be copying a free block out, and would store zeros as valid KV.
        # It has finished by the time that vLLM hands the block out again.
        self._waits_for_reuse = scheduler.connector is not None
        self._poisoned: dict[int, _Poison] = {}
        self._orders = Orders([], [], [], [])
        self._watches_the_pool = False

    def watch(self, order: Watch) -> None:
        self._orders.watches.append(tuple(order))
        self.has_work = True

    def copy(self, order: Copy) -> None:
        self._orders.copies.append(tuple(order))
        self.has_work = True

    def note_restart(self, request_id: str) -> None:
        self._orders.restarted.append(request_id)
        self.has_work = True

    def poison(self, request_id: str, blocks: Iterable[Block]) -> None:
        """Have blocks zeroed once their last holder has let go of them."""
        self.has_work = True
        if not self._watches_the_pool:  # no sooner, as a large batch takes blocks in every step
            self._watches_the_pool = True
            self._pool.get_new_blocks = self._noting(self._pool.get_new_blocks)
        for group, block in blocks:
            self._poisoned.setdefault(block, _Poison(request_id, set())).groups.add(group)

    def inherited_tokens(self, request_id: str) -> int:
        """Return how far a request's blocks are those of another request that had a fault."""
        managers = self._cache.coordinator.single_type_managers
        ends = (
            (index + 1) * managers[group].block_size
            for group, blocks in enumerate(self._cache.get_block_ids(request_id))
            for index, block in enumerate(blocks)
            if block in self._poisoned and self._poisoned[block].owner != request_id
        )
        return max(ends, default=0)

    def take(self) -> tuple[Any, ...]:
        """Return the orders as plain data, or () if there are none."""
        if self._poisoned and not self._waits_for_reuse:
            self._zero([block for block in self._poisoned if not self._pool.blocks[block].ref_cnt])
        self.has_work = bool(self._poisoned)
        if not any(self._orders):
            return ()
        orders, self._orders = self._orders, Orders([], [], [], [])
        return tuple(orders)

    def _noting(self, get_new_blocks: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        zero = contained("KV scrubbing", self._zero)

        def probed(*args: Any, **kwargs: Any) -> list[Any]:
            blocks = get_new_blocks(*args, **kwargs)
            if self._poisoned:
                zero([each.block_id for each in blocks if each.block_id in self._poisoned])
            return blocks

        return probed

    def _zero(self, blocks: list[int]) -> None:
        zeroed = [(group, block) for block in blocks for group in self._poisoned.pop(block).groups]
        null_blocks = {(group, self._pool.null_block.block_id) for group, _ in zeroed}
        self._orders.to_zero.extend([*zeroed, *null_blocks])  # all padding reads the null block
        self._cache.evict_blocks(set(blocks))  # zeros must never pass for a cached prefix


PROBE = Probe("KV scrubbing", "vllm.v1.core.block_pool", "BlockPool.get_new_blocks")
