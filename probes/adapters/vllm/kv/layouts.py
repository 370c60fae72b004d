"""Reads and zeroes blocks of vLLM's KV cache, in the layouts of its attention backends."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tokensan.probes.diagnosis.weights import layer_of


def blocks_spanned(runner: Any) -> int:
    """Return how many of the scheduler's blocks a layer's cache tensor spans."""
    extensible = getattr(runner, "extensible_kv_cache", None)
    if extensible and not runner.cache_config.get_resolved_kv_cache_layout().is_block_compact:
        return int(extensible.capacity_blocks)  # it still spans the whole reservation
    return int(runner.kv_cache_config.num_blocks)


class RequestCache:
    """One request's blocks in the target's layers on this rank."""

    def __init__(self, runner: Any, blocks: Sequence[Sequence[int]], length: int) -> None:
        self._runner, self._blocks, self._length = runner, blocks, length
        own = set(runner.get_model().modules())  # and not the drafter's
        self._caches = [each for each in groups_of(runner) if each[3] in own]
        self._by_layer = {layer_of(each[2]): each for each in self._caches}
        self.layers = sorted(layer for layer in self._by_layer if layer is not None)

    def is_whole(self) -> bool:
        """Return whether each layer has one cache that can be read, with every position in it."""
        parallel, model = self._runner.vllm_config.parallel_config, self._runner.model_config
        expected = range(*model.get_layers_start_end_indices(parallel))
        is_sharded = parallel.decode_context_parallel_size > 1
        if self.layers != [*expected] or len(self._caches) != len(expected) or is_sharded:
            return False
        for group, spec, _, module in self._caches:
            blocks, caches = self._blocks_of(group, spec), tensors_of(module)
            has_all = 0 not in blocks and len(blocks) * spec.block_size >= self._length
            if not (has_all and len(caches) == 1 and hasattr(spec, "num_kv_heads")):
                return False
            if read(caches[0], blocks_spanned(self._runner), blocks[:1], spec) is None:
                return False
        return True

    def read(self, layer: int) -> Tensor:
        group, spec, _, module = self._by_layer[layer]
        (cache,) = tensors_of(module)
        entries = read(cache, blocks_spanned(self._runner), self._blocks_of(group, spec), spec)
        assert entries is not None
        return entries

    def _blocks_of(self, group: int, spec: Any) -> Sequence[int]:
        return self._blocks[group][: -(-self._length // spec.block_size)]


@torch.inference_mode()
def scrub(runner: Any, to_zero: Sequence[tuple[int, int]]) -> None:
    """Zero blocks, each given as its KV cache group and its id."""
    for group in {group for group, _ in to_zero}:
        blocks = torch.tensor([block for each, block in to_zero if each == group])
        blocks = blocks.to(runner.device, non_blocking=True)
        zero_blocks(runner, group, blocks)
        if runner.vllm_config.kv_transfer_config is not None:
            blocks.cpu()  # wait: a connector writes into these blocks from outside the stream


def zero_blocks(runner: Any, group: int, blocks: Tensor) -> None:
    """Zero blocks in every layer of one KV cache group."""
    # A packed layer's own view has gaps between blocks. These go by the scheduler's ids.
    by_layer = getattr(runner, "kv_caches_by_layer", {})
    for number, _, name, module in groups_of(runner):
        if number == group:
            for cache in [by_layer[name]] if name in by_layer else tensors_of(module):
                zero(cache, blocks_spanned(runner), blocks)


def groups_of(runner: Any) -> Iterator[tuple[int, Any, str, Any]]:
    """Yield the group number, spec, name and module of each layer that has a cache."""
    modules = runner.vllm_config.compilation_config.static_forward_context
    for number, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        shared = getattr(group, "kv_cache_spec", group)  # newer versions have one for each layer
        specs = getattr(shared, "kv_cache_specs", {})
        for name in group.layer_names:
            if name in modules and tensors_of(modules[name]):
                yield number, specs.get(name, shared), name, modules[name]


def tensors_of(module: Any) -> list[Tensor]:
    """Return a layer's cache, or its recurrent states."""

    def leaves(value: Any) -> list[Tensor]:
        if isinstance(value, list | tuple):
            return [leaf for each in value for leaf in leaves(each)]
        return [value] if isinstance(value, Tensor) and value.numel() else []

    return leaves(getattr(module, "kv_cache", None))


def by_block(cache: Tensor, num_blocks: int) -> Tensor:
    """Return a view whose first dimension is the scheduler's block, and second the kernel's."""
    if cache.dim() > 2 and len(cache) == 2 and cache.shape[1] % num_blocks == 0:
        cache = cache.transpose(0, 1)  # FlashAttention once had keys and values outermost
    return torch.unflatten(cache, 0, (num_blocks, -1))


def zero(cache: Tensor, num_blocks: int, blocks: Tensor) -> None:
    as_bytes = cache.view(torch.uint8) if cache.itemsize == 1 else cache  # fp8 has no `index_fill_`
    by_block(as_bytes, num_blocks).index_fill_(0, blocks, 0)


def read(
    cache: Tensor, num_blocks: int, blocks: Sequence[int], spec: Any, fp8: torch.dtype | None = None
) -> Tensor | None:
    """Return [positions, KV heads, keys and then values], or None if the layout is not known.

    A cache of bytes is read only as the given `fp8`. It cannot show where a NaN was born, since
    its writes turn an infinity into a number.
    """
    if fp8 is None and (not cache.is_floating_point() or cache.itemsize == 1):
        return None
    pages = by_block(cache, num_blocks)[list(blocks)].flatten(0, 1)
    pages = pages if fp8 is None else pages.view(fp8).half()
    slots = spec.block_size * num_blocks // by_block(cache, num_blocks).shape[:2].numel()
    heads, size = spec.num_kv_heads, spec.head_size
    both = size + (getattr(spec, "head_size_v", None) or size)
    if pages.shape[1:] == (2, slots, heads, size):  # FlashAttention and FlashInfer, to 0.24
        return pages.permute(0, 2, 3, 1, 4).flatten(3).flatten(0, 1)
    if pages.shape[1:] == (heads, slots, both):
        return pages.transpose(1, 2).flatten(0, 1)
    if pages.shape[1:] == (slots, size):  # MLA's latent
        return pages.flatten(0, 1)[:, None]
    return None
