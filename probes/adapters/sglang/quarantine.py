"""Keeps wrong KV from every other request: in the radix cache, on the host and in free pages.

SGLang publishes a chunk of a prompt before the chunk's result is read, may copy it to the host or
to storage, and cannot evict one prefix. So requests that begin with such a prefix are given another
`extra_key`, under which no tier of the cache has it. FlexKV goes by tokens alone, and is not asked
for them.
"""

import secrets
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from tokensan.probes import Probe
from tokensan.probes.adapters.sglang import kv
from tokensan.probes.adapters.sglang.kv import srt
from tokensan.probes.adapters.sglang.requests import tokens_of

_REMEMBERED_PREFIXES = 64


class _Prefix(NamedTuple):
    tokens: "array[int]"  # the KV of the last one may be wrong
    suffix: str  # for the `extra_key` of the requests that begin with them

    def begins(self, tokens: "array[int]") -> bool:
        count = len(self.tokens)
        return tokens[count - 1 : count] == self.tokens[-1:] and tokens[:count] == self.tokens


class Quarantine:
    def __init__(self, scheduler: Any, on_every_rank: Callable[[Any], list[Any]]) -> None:
        self._scheduler, self._on_every_rank = scheduler, on_every_rank
        self._runner = scheduler.tp_worker.model_runner
        self._prefixes: deque[_Prefix] = deque()  # the newest first
        self._isolated: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._with_nan: dict[Any, bool] = {}  # and whether the radix cache has it too
        self._has_new_nan = False

    def isolate(self, req: Any, start: int, has_nan: bool, live: Iterable[Any]) -> list[Any]:
        """Take in a request whose KV is wrong from position `start` on. Return who shares it."""
        could_publish, req.skip_radix_cache_insert = not req.skip_radix_cache_insert, True
        if self._isolated.get(req) == (this_try := (req.retraction_count, has_nan)):
            return []
        self._isolated[req] = this_try
        if req.kv.holds_kv and has_nan:
            start = self._first_nan(req, start)
        is_published = req.kv.cache_protected_len > start if req.kv.holds_kv else could_publish
        if has_nan:
            self._has_new_nan = True
            self._with_nan[req] = is_published or self._with_nan.get(req, False)
        return self.distrust(req, start, live) if is_published else []

    def distrust(self, req: Any, start: int, live: Iterable[Any]) -> list[Any]:
        """Keep all from the cached KV of a request from `start` on. Return who holds it already.

        With a `start` of -1, that is all the KV in the cache.
        """
        prefix, sharers = self._remember(tokens_of(req)[: start + 1]), []
        for other in live:
            if not self._scheduler.still_in_batch(other):
                self.rekey(other)
            elif (start < 0 or _key(other) == _key(req)) and prefix.begins(tokens_of(other)):
                # On publishing its own KV, it would be handed what the cache has in its place.
                other.skip_radix_cache_insert = True
                if other is not req and other.kv.cache_protected_len > start:
                    sharers.append(other)
        return sharers

    def note_unpublished_nan(self, req: Any) -> None:
        """Have a hidden request's KV zeroed when it lets go. It has published none of it."""
        self._has_new_nan |= req in self._with_nan  # a window may have left an earlier chunk
        self._with_nan[req] = False

    def rekey(self, req: Any) -> None:
        """Keep a request that waits for its prefill from matching a distrusted prefix."""
        if self._prefixes:
            tokens, key = tokens_of(req), req.extra_key or ""
            suffix = next((each.suffix for each in self._prefixes if each.begins(tokens)), "")
            if not key.endswith(suffix):
                req.extra_key = key + suffix

    @property
    def holds_nans(self) -> bool:
        return bool(self._with_nan)

    def scrub(self, runners: list[Any], live: Iterable[Any]) -> None:
        """Zero the KV that nobody reads, when a NaN is first seen and when its request lets go."""
        released = [req for req in self._with_nan if not req.kv.holds_kv]
        if not (released or self._has_new_nan):
            return
        self._has_new_nan, scheduler = False, self._scheduler
        were_published = [self._with_nan.pop(req) for req in released]
        scheduler.device_module.synchronize()
        if any(were_published):
            _evict_all(scheduler.tree_cache)
        # A page may have been freed and given away while the NaN's step was in flight.
        unused = [kv.unused_slots(self._runner, req) for req in live if req.kv.holds_kv]
        for runner in runners:
            kv.zero_free_pages(runner)
            if unused:
                kv.zero_broken_slots(runner, torch.cat(unused))
        scheduler.device_module.synchronize()

    def _first_nan(self, req: Any, start: int) -> int:
        """The NaN may be older than the step that showed it, as one that came from storage is."""
        self._scheduler.device_module.synchronize()
        slots = kv.slots_of(self._runner, req)[:start]
        positions = torch.isin(slots, kv.broken_slots(self._runner, slots)).nonzero()
        return int(min(self._on_every_rank(int(positions[0]) if len(positions) else start)))

    def _remember(self, tokens: "array[int]") -> _Prefix:
        # Storage outlives the server, so no suffix is ever used twice.
        prefix = _Prefix(tokens, f"|tokensan={self._on_every_rank(secrets.token_hex(8))[0]}")
        if len(self._prefixes) < _REMEMBERED_PREFIXES:
            self._prefixes.appendleft(prefix)
        else:  # every request begins with no tokens
            self._prefixes = deque([prefix._replace(tokens=tokens[:0])])
        return prefix


def _key(req: Any) -> tuple[str | None, str | None]:
    return req.extra_key, req.cache_salt


def _evict_all(cache: Any) -> None:
    if cache.cache_controller is not None:  # a copy to or from the host locks its pages
        cache.writing_check(write_back=True)
        cache.loading_check()
    cache.evict(srt("mem_cache.base_prefix_cache").EvictParams(cache.evictable_size()))


def _only_for_trusted_keys(look_up: Callable[..., Any]) -> Callable[..., Any]:
    """A changed key has our name in it, and so has that of a recomputation."""

    def probed(self: Any, key: Any, base_res: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = "tokensan" in (key.extra_key or "")
        return base_res if is_ours else look_up(self, key, base_res, *args, **kwargs)

    return probed


# fmt: off
PROBES = [
    Probe(f"FlexKV: {method}", "sglang.srt.mem_cache.storage.flexkv.flexkv_radix_cache",
          f"FlexKVRadixCache.{method}", ("key", "base_res"), wrap=_only_for_trusted_keys,
          optional=True)
    for method in ("_mp_match_prefix", "_ip_match_prefix")
]
# fmt: on
