"""Keeps the KV that a faulty step wrote from every other request.

Blocks enter the prefix cache as they are scheduled, and freed ones are handed out at once. So when
a verdict comes, other requests may already hold its blocks. Eviction does not reach those, and they
are computed again before any of their output is delivered.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from cachetools import LRUCache

from tokensan.probes import Ledger, Verdict
from tokensan.probes.adapters.vllm.kv.in_flight import Block, InFlight
from tokensan.probes.adapters.vllm.kv.offloads import Offloads
from tokensan.probes.adapters.vllm.kv.orders import OrderBook
from tokensan.probes.adapters.vllm.kv.preemption import Preemptions

_REMEMBERED_REQUESTS = 4096


class Quarantine:
    def __init__(self, scheduler: Any, ledger: Ledger) -> None:
        self.in_flight = InFlight(scheduler)
        self.orders = OrderBook(scheduler)
        self.preemptions = Preemptions(scheduler)
        self.offloads = Offloads(scheduler)
        self._waiting: dict[str, int] = {}  # to be computed again once they run, and since when
        self._images: set[str] = set()  # to be evicted from the encoder cache once they are free
        self._scheduler, self._cache, self._ledger = scheduler, scheduler.kv_cache_manager, ledger
        self._settled: LRUCache[str, int] = LRUCache(_REMEMBERED_REQUESTS)  # up to which step
        self._evicted: set[int] = set()
        self._evicted_images: list[str] = []
        self._holders: dict[int, dict[str, set[int]]] = {}  # by step, for one delivery

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._images or self._evicted)

    def note_step(self, number: int, output: Any) -> None:
        self.in_flight.note_step(number, output)
        if self._evicted_images:  # vLLM would let the workers keep one that is wanted again at once
            output.free_encoder_mm_hashes = [*output.free_encoder_mm_hashes, *self._evicted_images]
            self._evicted_images = []

    def before_delivery(self, verdicts: Iterable[Verdict]) -> None:
        """Isolate what the verdicts' steps wrote, before a failed request gives its blocks up."""
        waiting, self._waiting = self._waiting, {}
        for request_id, step in waiting.items():
            self.recompute(request_id, step)
        for verdict in verdicts:
            request_id, step = verdict.request_id or "", verdict.step or 0
            if request_id and verdict.needs_quarantine and not self.is_settled(verdict):
                heirs = self._isolate(request_id, step, self._first_bad_token(verdict, request_id))
                heirs += self._distrust_images(request_id, step) if verdict.saw_nan else []
                self._recompute_all(heirs, step, but=request_id)

    def after_delivery(self) -> None:
        """Evict again what vLLM has cached meanwhile, and the images that are free by now."""
        self._cache.evict_blocks(self._evicted)
        self._evicted, self._holders = set(), {}
        encoder_cache = self._scheduler.encoder_cache_manager
        for image in self._images & getattr(encoder_cache, "freeable", {}).keys():
            _evict_image(encoder_cache, image)
            self._evicted_images.append(image)
        self._images &= getattr(encoder_cache, "cached", {}).keys()

    def evict(self, blocks: Iterable[Block]) -> None:
        block_ids = {block for _, block in blocks}
        self._cache.evict_blocks(block_ids)
        self._evicted |= block_ids

    def forget_everything(self, request: Any, first_token: int) -> None:
        """Empty the prefix cache, and distrust a request's stored copies from a position on."""
        self._cache.evict_blocks(set(range(len(self._cache.block_pool.blocks))))
        self.offloads.distrust(request, first_token // self._cache.block_pool.hash_block_size)

    def recompute(self, request_id: str, step: int) -> None:
        """Discard all that a sound request has done from `step` on, and run it again."""
        self._recompute_all([request_id], step)

    def restart(self, request: Any) -> bool:
        """Preempt a request, and return whether that could be done."""
        if not self.preemptions.preempt(request, self._ledger.steps):
            return False
        self.settle(request.request_id)
        if not request.num_output_tokens:
            self.orders.note_restart(request.request_id)
        return True

    def settle(self, request_id: str) -> None:
        """Note that all which a request's steps in flight write has been dealt with."""
        self._settled[request_id] = self._ledger.steps

    def is_settled(self, verdict: Verdict) -> bool:
        return (verdict.step or 0) <= self._settled.get(verdict.request_id or "", -1)

    def _first_bad_token(self, verdict: Verdict, request_id: str) -> int:
        request = self.in_flight.request(request_id)
        if verdict.replaced_input and verdict.position is not None and request is not None:
            return int(request.num_prompt_tokens + verdict.position)
        return self.in_flight.first_token(request_id, verdict.step or 0) or 0

    def _recompute_all(self, request_ids: list[str], step: int, but: str | None = None) -> None:
        """Recompute requests, and in turn those that hold what they wrote."""
        queue = deque(request_ids[::-1])  # so that they return to vLLM's queue in their order
        while queue:
            request_id = queue.popleft()
            request = self._scheduler.requests.get(request_id)
            is_done = request_id == but or self._settled.get(request_id, -1) >= step
            if request is None or request.is_finished() or is_done:
                continue
            if not self.restart(request):
                self._waiting[request_id] = step
                continue
            self._ledger.note_recomputed(request_id, self._ledger.steps)
            if (first_token := self.in_flight.first_token(request_id, step)) is not None:
                queue += self._isolate(request_id, step, first_token)[::-1]

    def _isolate(self, request_id: str, step: int, first_token: int) -> list[str]:
        """Take a request's blocks from a position on out of use. Returns who else has had them."""
        request = self.in_flight.request(request_id)
        written = self.in_flight.blocks(request_id, step, first_token)
        index = first_token // self._cache.block_pool.hash_block_size
        hashes = request.block_hashes[index:] if request else []
        poisoned = written.union(self._cached_copies(hashes))
        self.evict(poisoned)
        self.orders.poison(request_id, poisoned)
        if request is not None:
            self.offloads.distrust(request, index)

        block_ids, hits = {block for _, block in written}, self.in_flight.admitted(step)

        def has_copied(other_id: str) -> bool:
            """A hit may have been copied, or loaded, into the other request's own blocks."""
            other = self._scheduler.requests.get(other_id)
            reaches_it = bool(hashes and other and hits.get(other_id, 0) > first_token)
            return reaches_it and other.block_hashes[index : index + 1] == hashes[:1]

        return [
            other_id
            for other_id, held in self._holders_since(step).items()
            if other_id != request_id and (not held.isdisjoint(block_ids) or has_copied(other_id))
        ]

    def _holders_since(self, step: int) -> dict[str, set[int]]:
        if step not in self._holders:
            self._holders[step] = {
                request_id: {block for _, block in self.in_flight.blocks(request_id, step)}
                for request_id in self._scheduler.requests
            }
        return self._holders[step]

    def _cached_copies(self, hashes: list[bytes]) -> Iterator[Block]:
        """Yield the blocks cached under these hashes. A recurrent state is cached as a copy."""
        for group, _ in self.in_flight.groups():
            for each in hashes:
                for block in self._cache.block_pool.get_cached_block(each, [group]) or ():
                    yield group, block.block_id

    def _distrust_images(self, request_id: str, step: int) -> list[str]:
        """Have a request's images encoded again. Returns who has read them from `step` on."""
        request = self.in_flight.request(request_id)
        images = {each.identifier for each in (request and request.mm_features) or ()}
        self._images |= images

        def has_read(other: Any) -> bool:
            shared = [each.mm_position for each in other.mm_features if each.identifier in images]
            start = self.in_flight.first_token(other.request_id, step) if shared else None
            return start is not None and any(start < each.offset + each.length for each in shared)

        others = self._scheduler.requests.values() if images else ()
        return [other.request_id for other in others if has_read(other)]


def _evict_image(encoder_cache: Any, image: str) -> None:
    if hasattr(encoder_cache, "_evict"):
        encoder_cache._evict(image, report=True)
    else:  # older versions do this only inside `can_allocate`
        encoder_cache.num_free_slots += encoder_cache.freeable.pop(image)
        del encoder_cache.cached[image]
        encoder_cache.freed.append(image)
