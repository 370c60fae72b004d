"""Remembers where each request's KV came from, to say so when an audit finds it wrong."""

import weakref
from typing import Any

from tokensan.probes.adapters.vllm.kv.in_flight import InFlight
from tokensan.probes.adapters.vllm.requests import client_id, is_internal
from tokensan.probes.diagnosis.audit.comparison import Mismatch
from tokensan.probes.diagnosis.audit.holders import Holder, Holders


class Provenance:
    def __init__(self, scheduler: Any, in_flight: InFlight) -> None:
        # The request whose tokens each recomputation has.
        self.stands_for: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._scheduler, self._cache = scheduler, scheduler.kv_cache_manager
        self._in_flight, self._holders = in_flight, Holders()
        # How many of a request's tokens came from the prefix cache, and from any cache.
        self._hits: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._older_than_weights: set[bytes] = set()  # hashes, of blocks cached at the last update

    def note_hits(self, output: Any) -> None:
        for new in output.scheduled_new_reqs:
            request = self._scheduler.requests[new.req_id]
            stats = getattr(request, "prefill_stats", None)
            loaded = stats.num_external_cached_tokens if stats else 0
            self._hits[request] = new.num_computed_tokens - loaded, new.num_computed_tokens

    def note_holder(self, request: Any) -> None:
        tables = self._cache.get_block_ids(request.request_id)
        starts = (
            (block, index * manager.block_size)
            for group, manager in self._in_flight.groups()
            for index, block in enumerate(tables[group])
        )
        owner = self.stands_for.get(request, request)
        written = min(request.num_computed_tokens, request.num_tokens)
        self._holders.note(_holder(owner, 0 if is_internal(owner) else written), starts)

    def note_new_weights(self) -> None:
        held = (
            each for request in self._scheduler.requests.values() for each in request.block_hashes
        )
        cached = (each.block_hash for each in self._cache.block_pool.blocks if each.block_hash)
        # A cached block's hash ends in the four bytes of its group.
        self._older_than_weights = {*held, *(each[:-4] for each in cached)}

    def is_at_risk(self, request: Any) -> bool:
        return request.num_preemptions > 0 or self._hits.get(request, (0, 0))[1] > 0

    def known_of(self, request: Any, found: Mismatch) -> dict[str, Any]:
        """Return a mismatch's `source`, and its `kind` and `owner` where the scheduler can tell."""
        index = found.position // self._cache.block_pool.hash_block_size
        known: dict[str, Any] = {"source": self._source(request, found.position)}
        if found.copy_at is not None:
            for other in self._scheduler.running:
                self.note_holder(other)
            block, offset = found.copy_at
            known |= self._holders.whose(block, offset, _holder(request, 0), index)
        is_old = not self._older_than_weights.isdisjoint(request.block_hashes[index : index + 1])
        is_explained = known.get("owner") or found.kind in ("shifted", "wrong_token")
        if is_old and known["source"] == "prefix_cache" and not is_explained:
            known["kind"] = "stale_weights"
        return known

    def _source(self, request: Any, position: int) -> str | None:
        local, cached = self._hits.get(request, (0, 0))
        has_connector = self._scheduler.connector is not None
        knows_the_tier = hasattr(request, "prefill_stats") and not request.num_preemptions
        if position >= cached:
            return None if request.num_preemptions else "computed"
        if has_connector and not knows_the_tier:
            return None
        is_an_offload = "Offload" in type(self._scheduler.connector).__name__
        return "prefix_cache" if position < local else "offload" if is_an_offload else "connector"


def _holder(request: Any, written: int) -> Holder:
    request_id = request.request_id
    return Holder(client_id(request_id), request_id, request.block_hashes, written)
