"""Reads and zeroes SGLang's KV pools."""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensan.probes.diagnosis.nan.cache_scan import CacheScan, scan_cache

# Pools with one row a slot, by exact class: a subclass may lay its rows out in another way.
_BUFFERS = {"MHATokenToKVPool": ("k_buffer", "v_buffer"), "MLATokenToKVPool": ("kv_buffer",)}


def srt(module: str) -> Any:
    """Return a module under `sglang.srt` that SGLang has imported."""
    return sys.modules[f"sglang.srt.{module}"]


def _layers(pool: Any) -> list[tuple[Tensor, ...]]:
    """Return each layer's buffers, all indexed by slot first. An unknown pool has none."""
    names = () if getattr(pool, "use_hnd", False) else _BUFFERS.get(type(pool).__name__, ())
    return [*zip(*(getattr(pool, name) for name in names), strict=True)]


def slots_of(runner: Any, req: Any) -> Tensor:
    if not req.kv.holds_kv:
        return torch.empty(0, dtype=torch.int64, device=runner.device)
    table: Tensor = runner.req_to_token_pool.req_to_token
    rows = getattr(req.beam_group, "all_rows", None)  # its own comes first
    slots = table[req.kv.req_pool_idx if rows is None else rows, : req.kv.kv_allocated_len]
    return slots.flatten().to(torch.int64, copy=True)


def unused_slots(runner: Any, req: Any) -> Tensor:
    """Return the slots of a request's pages that lie past its last token."""
    size, slots = runner.token_to_kv_pool_allocator.page_size, slots_of(runner, req)
    used = max(req.kv.kv_committed_len, req.extend_end or 0)
    return torch.cat([slots[used : req.kv.kv_allocated_len], _rest_of_page(slots, size)])


def _rest_of_page(slots: Tensor, size: int) -> Tensor:
    return (slots[-1:, None] + 1 + torch.arange(-len(slots) % size, device=slots.device)).flatten()


class _Part(NamedTuple):
    """A pool with one row a slot, and the allocator of its pages."""

    pool: Any
    allocator: Any
    translate: Callable[[Tensor], Tensor]  # a request's slots to this allocator's

    def rows(self, slots: Tensor) -> Tensor:
        """Under decode context parallelism, the ranks share out the slots of each row."""
        rows: Tensor = self.translate(slots) // (self.allocator.page_size // self.pool.page_size)
        return rows

    def is_broken(self, rows: Tensor) -> Tensor:
        is_broken = torch.zeros_like(rows, dtype=torch.bool)
        for buffers in _layers(self.pool):
            is_broken |= ~_entries(self.pool, buffers, rows).isfinite().flatten(1).all(1)
        return is_broken & (rows > 0)  # a slot that a sliding window has freed

    def zero(self, rows: Tensor) -> None:
        for buffers in _layers(self.pool):
            for buffer in buffers:
                buffer[rows] = 0


def _all_parts(runner: Any) -> Iterator[_Part]:
    pool, allocator = runner.token_to_kv_pool, runner.token_to_kv_pool_allocator
    kind, full = type(pool).__name__, getattr(allocator, "full_attn_allocator", allocator)
    if kind == "SWAKVPool":
        window = allocator.swa_attn_allocator
        yield _Part(pool.swa_kv_pool, window, allocator.translate_loc_from_full_to_swa)
    # SGLang itself zeroes a recurrent state when it gives the slot to a request.
    attention = pool.full_kv_pool if kind in ("SWAKVPool", "HybridLinearKVPool") else pool
    if attention.layer_num:
        yield _Part(attention, full, lambda slots: slots)


def _is_known(part: _Part) -> bool:
    pool, allocator, _ = part
    return bool(_layers(pool)) and (
        pool.size // pool.page_size == allocator.size // allocator.page_size
    )


def _parts(runner: Any) -> Iterator[_Part]:
    return filter(_is_known, _all_parts(runner))


class CacheLayer(NamedTuple):
    """One layer of the model, in the pool that holds it."""

    part: _Part
    buffers: tuple[Tensor, ...]

    def read(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Return copies of these rows' keys and values, or of their latents."""
        return tuple(_entries(self.part.pool, (each,), rows).flatten(1) for each in self.buffers)


def layers_of(runner: Any) -> dict[int, CacheLayer]:
    """Return the layers with attention by their numbers, if this rank has all of their tokens."""
    pool, parts = runner.token_to_kv_pool, [*_all_parts(runner)]
    if not all(
        _is_known(each) and each.allocator.page_size == each.pool.page_size for each in parts
    ):
        return {}
    own = [[CacheLayer(part, buffers) for buffers in _layers(part.pool)] for part in parts]
    if places := getattr(pool, "layers_mapping", None):
        return {layer: own[not is_window][index] for layer, (index, is_window) in places.items()}
    numbers = getattr(pool, "full_attention_layer_id_mapping", itertools.count())
    return dict(zip(numbers, own[0] if own else (), strict=False))


def unknown_pools(runner: Any) -> list[str]:
    """Return the names of the pools that cannot be zeroed."""
    return [type(part.pool).__name__ for part in _all_parts(runner) if not _is_known(part)]


def broken_slots(runner: Any, slots: Tensor) -> Tensor:
    is_broken = torch.zeros_like(slots, dtype=torch.bool)
    for part in _parts(runner):
        is_broken |= part.is_broken(part.rows(slots))
    return slots[is_broken]


def zero_broken_slots(runner: Any, slots: Tensor) -> None:
    for part in _parts(runner):
        rows = part.rows(slots)
        part.zero(rows[part.is_broken(rows)])


def zero_free_pages(runner: Any) -> None:
    """Zero by the allocators' own account: the radix cache and parked sessions hold KV too."""
    for part in _parts(runner):
        if (free := part.allocator.get_all_free_pages()) is not None:
            pages = torch.cat([free, free.new_zeros(1)])  # padding writes to page 0
            offsets = torch.arange(part.pool.page_size, device=pages.device)
            part.zero((pages[:, None] * part.pool.page_size + offsets).flatten())


def scan(runner: Any, req: Any, length: int) -> CacheScan | None:
    """Scan a request's KV, if the pool holds every layer of every token as it was computed.

    Writes to fp8 may turn an infinity into a number.
    """
    pool, slots = runner.token_to_kv_pool, slots_of(runner, req)
    layers, size = _layers(pool), runner.token_to_kv_pool_allocator.page_size
    if not layers or pool.dtype.itemsize == 1 or size != pool.page_size or len(slots) < length:
        return None
    slots = torch.cat([slots[:length], _rest_of_page(slots, size)])
    return scan_cache(range(len(layers)), lambda each: _entries(pool, layers[each], slots), length)


def _entries(pool: Any, buffers: tuple[Tensor, ...], rows: Tensor) -> Tensor:
    entries = torch.cat([buffer[rows] for buffer in buffers], dim=-1)
    entries = entries.view(pool.dtype)  # fp8 is stored as bytes
    return entries if entries.itemsize > 1 else entries.float()
