"""The worker's half of the KV audit: copies a request's KV, and compares it with a fresh one."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tokensan.probes import contained
from tokensan.probes.adapters.kit.first_values import values_of_ids
from tokensan.probes.adapters.vllm.kv import layouts
from tokensan.probes.adapters.vllm.kv.orders import Copy
from tokensan.probes.attaching.patching import Coverage, announce
from tokensan.probes.diagnosis.audit.audits import WHAT
from tokensan.probes.diagnosis.audit.comparison import Entries, Layer, Mismatch, Result, compare
from tokensan.probes.diagnosis.weights import layer_of

_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_BLOCKS_AT_ONCE = 256
_UNREADABLE = "the KV cache cannot be read in this layout, so every audit is skipped"

Tables = Sequence[Sequence[int]]  # block ids, for each KV cache group


class Comparer:
    def __init__(self, runner: Any) -> None:
        self.copies: dict[str, tuple[Copy, dict[int, Entries]]] = {}  # by recomputation
        self._runner = runner

    def announce(self) -> None:
        if not self._layers:
            announce(WHAT, Coverage([], {}, can_repair=True), [_UNREADABLE])

    @torch.inference_mode()
    def copy(self, order: Copy) -> None:
        """Copy a request's KV to the host, since the device has no memory to spare."""
        self.copies[order.request_id] = order, {}
        live = {
            layer: tuple(each.cpu() for each in self._read(layer, order.blocks, order.length))
            for layer in self._layers
        }
        self.copies[order.request_id] = order, live

    def forget(self, request_ids: set[str]) -> None:
        for request_id in request_ids & self.copies.keys():
            del self.copies[request_id]

    def results(self, due: Mapping[str, Tables]) -> list[tuple[int, Result]]:
        compare_one = contained(WHAT, self._compare)
        pairs = [
            (self.copies.pop(name), tables) for name, tables in due.items() if name in self.copies
        ]
        return [(order.number, compare_one(order, live, tables)) for (order, live), tables in pairs]

    @functools.cached_property
    def _layers(self) -> dict[int, tuple[int, Any, Any]]:
        """Return the group, the spec and the module of the target's layers that can be read."""
        runner, own = self._runner, set(self._runner.get_model().modules())
        if runner.vllm_config.parallel_config.decode_context_parallel_size > 1:
            return {}
        found = {}
        for group, spec, name, module in layouts.groups_of(runner):
            caches, layer = layouts.tensors_of(module), layer_of(name)
            is_of_tokens = type(module).__name__ in ("Attention", "MLAAttention")
            if module in own and is_of_tokens and len(caches) == 1 and layer is not None:
                stored_as = _FP8.get(module.kv_cache_dtype)
                cache = caches[0].view(torch.uint8) if stored_as else caches[0]
                if (
                    layouts.read(cache, layouts.blocks_spanned(runner), [0], spec, stored_as)
                    is not None
                ):
                    found[layer] = group, spec, module
        return found

    def _entries(self, layer: int, blocks: Sequence[int]) -> Entries:
        _, spec, module = self._layers[layer]
        (cache,), stored_as = layouts.tensors_of(module), _FP8.get(module.kv_cache_dtype)
        cache = cache.view(torch.uint8) if stored_as else cache
        slots = layouts.read(cache, layouts.blocks_spanned(self._runner), blocks, spec, stored_as)
        assert slots is not None
        return tuple(each.flatten(1) for each in slots.split(spec.head_size, dim=-1))

    def _read(self, layer: int, tables: Tables, length: int) -> Entries:
        return tuple(
            each[:length] for each in self._entries(layer, self._blocks(layer, tables, length))
        )

    def _blocks(self, layer: int, tables: Tables, length: int) -> Sequence[int]:
        group, spec, _ = self._layers[layer]
        return tables[group][: -(-length // spec.block_size)]

    @torch.inference_mode()
    def _compare(self, order: Copy, live: dict[int, Entries], fresh: Tables) -> Result:
        runner, device, length = self._runner, self._runner.device, order.length

        def read(layer: int) -> Layer:
            tables = torch.tensor(
                [self._blocks(layer, each, length) for each in (order.blocks, fresh)]
            )
            _, spec, module = self._layers[layer]
            is_held = (tables != 0).all(0).repeat_interleave(spec.block_size)[:length].to(device)
            return Layer(
                tuple(each.to(device) for each in live[layer]),
                self._read(layer, fresh, length),
                is_held,
                _FP8.get(module.kv_cache_dtype),
            )

        def pool(layer: int) -> Iterator[tuple[Entries, Callable[[int], Any]]]:
            group, spec, _ = self._layers[layer]
            own = {0, *order.blocks[group], *fresh[group]}
            others = sorted({*range(self._runner.kv_cache_config.num_blocks)} - own)
            for start in range(0, len(others), _BLOCKS_AT_ONCE):
                blocks = others[start : start + _BLOCKS_AT_ONCE]
                yield (
                    self._entries(layer, blocks),
                    functools.partial(_place, blocks, spec.block_size),
                )

        is_plain = not runner.lora_config and runner.vllm_config.parallel_config.world_size == 1
        found = compare(
            live,
            read,
            has_experts=bool(runner.model_config.is_moe),
            pool=pool,
            values_of_ids=functools.partial(values_of_ids, runner.get_model())
            if is_plain
            else None,
        )
        if not isinstance(found, Mismatch):
            return found
        return found._replace(block=self._blocks(found.layer, order.blocks, found.position + 1)[-1])


def _place(blocks: list[int], size: int, slot: int) -> tuple[int, int]:
    return blocks[slot // size], slot % size
