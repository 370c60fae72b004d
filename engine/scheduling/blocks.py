"""The blocks of the KV cache: who holds each, and which prefix a full one stores."""

import hashlib
from array import array
from collections import OrderedDict

from tokensan.engine.scheduling.request import Request


class BlockPool:
    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.num_blocks = num_blocks
        self._block_size = block_size
        self._prefix_caching = prefix_caching
        self._holders = [0] * num_blocks
        self._free = OrderedDict.fromkeys(range(num_blocks))  # next to be reused first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def take_prefix(self, request: Request) -> int:
        """Give a request with no blocks those that hold its start. Returns their tokens."""
        # The last token is always computed: its logits are not cached.
        for digest in self._hashes(request, len(request.token_ids) - 1):
            if (block := self._block_of.get(digest)) is None:
                break
            self._hold(request, block)
        request.num_blocks_offered = len(request.blocks)
        return len(request.blocks) * self._block_size

    def grow(self, request: Request, num_tokens: int) -> bool:
        """Make room for `num_tokens` in all, or change nothing and return False."""
        missing = -(-num_tokens // self._block_size) - len(request.blocks)
        if missing > len(self._free):
            return False
        for _ in range(missing):
            block = next(iter(self._free))
            self._forget(block)
            self._hold(request, block)
        return True

    def offer(self, request: Request, num_tokens: int) -> None:
        """Let others reuse the full blocks among the first `num_tokens`, whose KV is final."""
        hashes = self._hashes(request, num_tokens)
        for index in range(request.num_blocks_offered, len(hashes)):
            if hashes[index] not in self._block_of:
                self._block_of[hashes[index]] = request.blocks[index]
                self._hash_of[request.blocks[index]] = hashes[index]
        request.num_blocks_offered = max(request.num_blocks_offered, len(hashes))

    def evict(self, request: Request) -> None:
        """Take a request's blocks out of the prefix cache, and keep its later ones out."""
        request.cacheable = False
        for block in request.blocks:
            self._forget(block)
        for digest in request.block_hashes:  # those that it left behind when it was preempted
            if digest in self._block_of:
                self._forget(self._block_of[digest])

    def evict_all(self) -> None:
        self._block_of.clear()
        self._hash_of.clear()

    def release(self, request: Request) -> None:
        for block in reversed(request.blocks):  # a prefix's end is the first to be reused
            self._holders[block] -= 1
            if not self._holders[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._hash_of)
        request.blocks = []

    def _hold(self, request: Request, block: int) -> None:
        self._free.pop(block, None)
        self._holders[block] += 1
        request.blocks.append(block)

    def _forget(self, block: int) -> None:
        if (digest := self._hash_of.pop(block, None)) is not None:
            del self._block_of[digest]

    def _hashes(self, request: Request, num_tokens: int) -> list[bytes]:
        if not (self._prefix_caching and request.cacheable):
            return []
        hashes, size = request.block_hashes, self._block_size
        for index in range(len(hashes), num_tokens // size):
            tokens = array("q", request.token_ids[index * size : (index + 1) * size])
            hashes.append(hashlib.sha256(b"".join([*hashes[-1:], tokens.tobytes()])).digest())
        return hashes[: num_tokens // size]
