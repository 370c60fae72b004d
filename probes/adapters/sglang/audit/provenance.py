"""Remembers the rows that recent requests had, to say whose values a mismatch holds."""

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensan.probes.adapters.sglang.audit.copies import Cache, Copy
from tokensan.probes.adapters.sglang.requests import tokens_of
from tokensan.probes.diagnosis.audit.comparison import Entries, Mismatch

_MARK = 8  # values of each row, which show whether it has been written since
_MOST_REQUESTS = 4096


class _Holder(NamedTuple):
    rid: str
    tokens: "array[int]"
    rows: dict[int, Tensor]  # by layer
    marks: dict[int, Tensor]  # by the last layer of each pool
    updates: int  # of the weights, before it computed its KV

    def shares_prefix(self, tokens: "array[int]", position: int) -> bool:
        return self.tokens[: position + 1] == tokens[: position + 1]


class Provenance:
    def __init__(self, cache: Cache, runner: Any) -> None:
        self._cache = cache
        self._outer_tier = (
            "offload" if runner.server_args.enable_hierarchical_cache else "connector"
        )
        self._room = runner.token_to_kv_pool_allocator.size  # older tokens have left the pool
        self._past: deque[_Holder] = deque()
        self._updates = 0
        last = {id(each.part): number for number, each in cache.layers.items()}
        self._marked = {number: last[id(each.part)] for number, each in cache.layers.items()}

    def remember(self, req: Any) -> None:
        """Note a request's rows, while it still has them."""
        self._past.append(holder := self._holder(req))
        self._room -= len(holder.tokens)
        while self._room < 0 or len(self._past) > _MOST_REQUESTS:
            self._room += len(self._past.popleft().tokens)

    def note_new_weights(self, live: Iterable[Any]) -> None:
        for req in live:
            self.remember(req)
        self._updates += 1

    def pool(
        self, victim: Any, live: Iterable[Any], layer: int
    ) -> Iterator[tuple[Entries, Callable[[int], str | None]]]:
        """Yield each other request's KV, with what names it as the owner of one position."""
        tokens, marked = tokens_of(victim), self._marked[layer]
        for holder in self._holders(live):
            rows = holder.rows[layer]
            is_intact = (self._marks(marked, rows) == holder.marks[marked]).all(1) & (rows > 0)

            def owner(at: int, holder: _Holder = holder, is_intact: Tensor = is_intact) -> Any:
                # One with the same prefix holds the same fault, and is not where it came from.
                is_another = holder.rid != victim.rid and not holder.shares_prefix(tokens, at)
                return holder.rid if is_another and is_intact[at] else None

            yield self._cache.layers[layer].read(rows), owner

    def is_older_than_weights(self, victim: Any, copy: Copy, found: Mismatch) -> bool:
        """Return whether a request had the wrong position's very values before an update."""
        tokens, position, marked = tokens_of(victim), found.position, self._marked[found.layer]
        mark = copy.entries[marked][-1][position, :_MARK]
        return any(
            holder.updates < self._updates
            and holder.shares_prefix(tokens, position)
            and torch.equal(holder.marks[marked][position].cpu(), mark)
            for holder in self._past
        )

    def source_of(self, req: Any, copy: Copy, found: Mismatch, live: Iterable[Any]) -> str | None:
        """Return where the wrong KV came from, if that is known."""
        position = found.position
        if req.retraction_count:  # SGLang counts the hits of the first prefill only
            return None
        if position < req.cached_tokens - req.cached_tokens_host - req.cached_tokens_storage:
            return "prefix_cache"
        if position < req.cached_tokens:
            return self._outer_tier
        # Of two requests that compute one prefix, the later is handed the KV of the earlier.
        tokens, row = tokens_of(req), copy.rows[found.layer][position]
        is_shared = any(
            each.rid != req.rid
            and each.shares_prefix(tokens, position)
            and each.rows[found.layer][position] == row
            for each in self._holders(live)
        )
        return None if is_shared else "computed"

    def _holders(self, live: Iterable[Any]) -> list[_Holder]:
        return [*map(self._holder, live), *reversed(self._past)]

    def _holder(self, req: Any) -> _Holder:
        # The KV of the last token may be yet to come, and a finished request's is never read.
        tokens = tokens_of(req)[: req.kv.kv_committed_len]
        rows = self._cache.rows_of(req, len(tokens))
        marks = {layer: self._marks(layer, rows[layer]) for layer in {*self._marked.values()}}
        return _Holder(req.rid, tokens, rows, marks, self._updates)

    def _marks(self, layer: int, rows: Tensor) -> Tensor:
        return self._cache.layers[layer].read(rows)[-1][:, :_MARK].clone()
