"""Keeps requests from loading the poisoned KV that a connector has stored.

A connector stores a step's blocks before the verdict is in, and none can delete one block. So the
hash of the first poisoned block is remembered. A new request with that prefix gets a cache salt,
under which it is computed and cached afresh, and the poisoned copies age out unread.
"""

import secrets
from typing import Any

from cachetools import LRUCache

from tokensan.probes import contained

REMEMBERED_PREFIXES = 100_000
_SHARED_SALTS = 4  # a prefix that was poisoned more often than this is no longer shared
_READS_NOTHING = "tokensan_reads_no_connector"


class Offloads:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._salts: LRUCache[bytes, str] = LRUCache(REMEMBERED_PREFIXES)  # by poisoned hash
        self._unhashed: dict[Any, int] = {}  # requests whose first poisoned block is not full yet
        self._is_watching = False

    def distrust(self, request: Any, hash_index: int) -> None:
        """Distrust the stored copies of a request's blocks, from one of its hashes on."""
        if self._scheduler.connector is not None:
            self._watch_the_scheduler()
            # Its NaN may also have come with what it loaded.
            setattr(request, _READS_NOTHING, True)
            self._unhashed[request] = min(hash_index, self._unhashed.get(request, hash_index))
            self._note_hashes()

    def _note_hashes(self) -> None:
        for request, index in list(self._unhashed.items()):
            if index < len(request.block_hashes):
                self._salts.setdefault(request.block_hashes[index], secrets.token_hex(8))
            if index < len(request.block_hashes) or request.is_finished():
                del self._unhashed[request]

    def _salt_for(self, request: Any) -> str | None:
        self._note_hashes()
        return next(
            (self._salts[each] for each in request.block_hashes if each in self._salts), None
        )

    def _salt_again(self, request: Any) -> None:
        for attempt in range(_SHARED_SALTS + 1):
            if (salt := self._salt_for(request)) is None:
                return
            # The salt stands for the poisoned hash, which covers the caller's own salt.
            request.cache_salt = salt if attempt < _SHARED_SALTS else secrets.token_hex(8)
            request.block_hashes.clear()
            request.update_block_hashes()

    def _must_not_load(self, request: Any) -> bool:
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
            salt_again(request)
            return add(request, *args, **kwargs)

        def get_num_new_matched_tokens(request: Any, *args: Any, **kwargs: Any) -> Any:
            if must_not_load(request):  # a connector knows it by its hashes, so they must stay
                if not hasattr(request, "has_failed_kv_load"):
                    return 0, False
                request.has_failed_kv_load = True
            return look_up(request, *args, **kwargs)

        scheduler.add_request = add_request
        connector.get_num_new_matched_tokens = get_num_new_matched_tokens
