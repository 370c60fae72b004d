"""Finds and removes NaN in transformers' paged KV cache. Only a faulty step comes here."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def first_broken_layer(cache: Any, request_id: str) -> float:
    """Return the first layer in which a request's KV is not finite, or infinity if it all is."""
    layers = (
        allocator.layer_indices[page]
        for allocator in cache.cache_allocators.values()
        for pages in _broken_blocks(allocator, request_id).values()
        for page in pages
    )
    return float(min(layers, default=math.inf))


def evict(cache: Any, request_id: str) -> None:
    """Take a request's blocks out of the prefix cache. Requests that hold them keep them."""
    for allocator in cache.cache_allocators.values():
        _forget_hashes(allocator, allocator.block_table.get(request_id, ()))


def zero_broken_blocks(cache: Any, request_id: str) -> set[str]:
    """Zero and evict a request's blocks that are not finite. Return the others that hold one.

    Its sound blocks stay as they are, since other requests may share them.
    """
    holders: set[str] = set()
    for allocator in cache.cache_allocators.values():
        if broken := _broken_blocks(allocator, request_id).keys():
            _forget_hashes(allocator, broken)
            _blocks(allocator)[[*broken]] = 0
            tables = allocator.block_table.items()
            holders.update(each for each, table in tables if not broken.isdisjoint(table))
    return holders - {request_id}


def _blocks(allocator: Any) -> Tensor:
    """Return the cache as [blocks, layers, values]: a block has one page for each layer."""
    values: Tensor = allocator._copy_view.view(allocator.cache_dtype)
    return values.view(len(values), allocator.pages_per_block, -1)


def _broken_blocks(allocator: Any, request_id: str) -> dict[int, list[int]]:
    """Return each of a request's blocks that is not finite, with the pages in which it is not."""
    blocks, table = _blocks(allocator), allocator.block_table.get(request_id)
    if not table:
        return {}
    # Block by block, as the GPU may have no room for a copy of a long request's KV.
    are_sound = torch.stack([blocks[block].isfinite().all(1) for block in table]).tolist()
    return {
        block: [page for page, is_sound in enumerate(pages) if not is_sound]
        for block, pages in zip(table, are_sound, strict=True)
        if not all(pages)
    }


def _forget_hashes(allocator: Any, blocks: Iterable[int]) -> None:
    ledger = allocator.ledger
    for block in blocks:
        if block in ledger.block_to_hash:
            del ledger.hash_to_block[ledger.block_to_hash.pop(block)]
