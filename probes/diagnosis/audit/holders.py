"""Remembers whose values each KV block holds, also after its request has ended."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple


class Holder(NamedTuple):
    client_id: str
    request_id: str
    hashes: Sequence[bytes]  # of its prefix, block by block
    num_tokens: int  # that it has written


class Holders:
    def __init__(self) -> None:
        self._last: dict[Hashable, tuple[Holder, int]] = {}  # with the block's first position

    def note(self, holder: Holder, blocks: Iterable[tuple[Hashable, int]]) -> None:
        """Note a request's blocks, each with its first position."""
        self._last.update({block: (holder, start) for block, start in blocks})

    def has_written(self, block: Hashable, offset: int) -> bool:
        """Return whether the block's last holder is known, and has written this slot."""
        holder, start = self._last.get(block, (None, 0))
        return holder is not None and start + offset < holder.num_tokens

    def whose(
        self, block: Hashable, offset: int, victim: Holder, hash_index: int
    ) -> dict[str, str | None]:
        """Return the `kind` and `owner` of a mismatch whose values also lie in this slot."""
        if not self.has_written(block, offset):
            return {"kind": "foreign", "owner": None}
        holder, _ = self._last[block]
        prefix = victim.hashes[hash_index : hash_index + 1]
        is_a_sharer = bool(prefix) and holder.hashes[hash_index : hash_index + 1] == prefix
        if is_a_sharer or holder.request_id == victim.request_id:  # one more copy of the fault
            return {"kind": "unknown", "owner": None}
        return {"kind": "foreign", "owner": holder.client_id}
