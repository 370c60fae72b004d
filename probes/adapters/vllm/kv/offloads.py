"""Keeps requests from loading the poisoned KV that a connector has stored.

A connector stores a step's blocks before the verdict is in, and none can delete one block. So the
hash of the first poisoned block is remembered. A new request with that prefix gets a cache salt,
under which it is computed and cached afresh, and the poisoned copies age out unread.

Some connectors, such as LMCache's, find KV by its tokens whatever the salt. From those, a request
with such a prefix loads nothing.
"""

import re
import secrets
from collections.abc import Hashable, Sequence
from typing import Any

from cachetools import LRUCache

from tokensan.probes import contained
from tokensan.tracer.write.writer import warn_once

REMEMBERED_PREFIXES = 100_000
_SHARED_SALTS = 4  # a prefix that was poisoned more often than this is no longer shared
_READS_NOTHING = "tokensan_reads_no_connector"
# vLLM's connectors that store under its block hashes, or only pass one request's KV on.
_RESPECT_SALTS = re.compile(r"vllm\..*\.\w*(Offload|Mooncake|UMBP|Nixl|MoRIIO|Nccl)\w*")


class Offloads:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._salts: LRUCache[Hashable, str] = LRUCache(REMEMBERED_PREFIXES)  # by poisoned hash
        self._unhashed: dict[Any, int] = {}  # requests whose first poisoned block is not full yet
        self._prompts: LRUCache[int, None] = LRUCache(REMEMBERED_PREFIXES)  # by their hashes
        self._is_watching = False
        self._salts_work = _respects_salts(scheduler.connector)

    def distrust(self, request: Any, hash_index: int) -> None:
        """Distrust the stored copies of a request's blocks, from one of its hashes on."""
        if self._scheduler.connector is None:
            return
        self._forbid_loading(request)  # its NaN may also have come with what it loaded
        self._unhashed[request] = min(hash_index, self._unhashed.get(request, hash_index))
        self._note_hashes()
        if not self._salts_work:
            if hash_index * self._block_size < request.num_prompt_tokens:
                self._prompts[_hash_of_prompt(request)] = None
            warn_once(
                "unsalted connector",
                "warning: the KV connector may have stored wrong KV, and may ignore cache salts. "
                "Until the server restarts, requests with that prefix load nothing from it",
            )

    def note_recomputation(self, request: Any) -> None:
        """Keep a hidden request from loading the very KV that it is to compute again."""
        if self._scheduler.connector is not None and not self._salts_work:
            self._forbid_loading(request)

    @property
    def _block_size(self) -> int:
        return int(self._scheduler.kv_cache_manager.block_pool.hash_block_size)

    def _forbid_loading(self, request: Any) -> None:
        self._watch_the_scheduler()
        setattr(request, _READS_NOTHING, True)

    def _hashes(self, request: Any) -> Sequence[Hashable]:
        """Return a hash of the prefix that each full block ends, of what the connector goes by."""
        if self._salts_work:
            return list(request.block_hashes)
        size, tokens, hashes = self._block_size, request.all_token_ids, [0]
        for end in range(size, len(tokens) + 1, size):
            hashes.append(hash((hashes[-1], *tokens[end - size : end])))
        return hashes[1:]

    def _note_hashes(self) -> None:
        for request, index in list(self._unhashed.items()):
            hashes = self._hashes(request)
            if index < len(hashes):
                self._salts.setdefault(hashes[index], secrets.token_hex(8))
            if index < len(hashes) or request.is_finished():
                del self._unhashed[request]

    def _salt_for(self, request: Any) -> str | None:
        self._note_hashes()
        hashes = self._hashes(request) if self._salts else ()
        return next((self._salts[each] for each in hashes if each in self._salts), None)

    def _salt_again(self, request: Any) -> None:
        for attempt in range(_SHARED_SALTS + 1):
            if (salt := self._salt_for(request)) is None:
                return
            # The salt stands for the poisoned hash, which covers the caller's own salt.
            request.cache_salt = salt if attempt < _SHARED_SALTS else secrets.token_hex(8)
            request.block_hashes.clear()
            request.update_block_hashes()

    def _must_not_load(self, request: Any) -> bool:
        if self._prompts and _hash_of_prompt(request) in self._prompts:
            return True
        return hasattr(request, _READS_NOTHING) or self._salt_for(request) is not None

    def _watch_the_scheduler(self) -> None:
        """Wrap two methods of this scheduler alone, so that a clean server never pays for them."""
        if self._is_watching:
            return
        self._is_watching = True
        scheduler, connector = self._scheduler, self._scheduler.connector
        add, look_up = scheduler.add_request, connector.get_num_new_matched_tokens
        salt_again = contained("the salt of a poisoned prefix", self._salt_again)
        must_not_load = contained("the look-up of a poisoned prefix", self._must_not_load, True)

        def add_request(request: Any, *args: Any, **kwargs: Any) -> Any:
            if self._salts_work:
                salt_again(request)
            return add(request, *args, **kwargs)

        def get_num_new_matched_tokens(request: Any, *args: Any, **kwargs: Any) -> Any:
            if not must_not_load(request):
                return look_up(request, *args, **kwargs)
            request.has_failed_kv_load = True  # which newer versions and their connectors heed
            # A connector may first learn of a request here. None means that it must be asked again.
            matched, _ = look_up(request, *args, **kwargs)
            return None if matched is None else 0, False

        scheduler.add_request = add_request
        connector.get_num_new_matched_tokens = get_num_new_matched_tokens


def _hash_of_prompt(request: Any) -> int:
    """LMCache can store a prompt's last block though it is not full, for that very prompt."""
    return hash(tuple(request.all_token_ids[: request.num_prompt_tokens]))


def _respects_salts(connector: Any) -> bool:
    if parts := getattr(connector, "_connectors", None):  # of a MultiConnector
        return all(map(_respects_salts, parts))
    kind = type(connector)
    return bool(_RESPECT_SALTS.fullmatch(f"{kind.__module__}.{kind.__name__}"))
