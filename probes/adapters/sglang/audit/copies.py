"""Reads a request's KV out of this rank's pools, and compares it with a recomputation's."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensan.probes.adapters.kit.first_values import values_of_ids
from tokensan.probes.adapters.sglang import kv
from tokensan.probes.diagnosis.audit import comparison
from tokensan.probes.diagnosis.audit.comparison import Entries, Layer, Mismatch, Pool, Result


class Copy(NamedTuple):
    """A request's KV by layer. It lies on the host, since the device has no memory to spare."""

    rows: dict[int, Tensor]  # 0 where a sliding window has let go
    entries: dict[int, Entries]


class Cache:
    def __init__(self, runner: Any, *, is_whole: bool) -> None:
        """`is_whole` says that no other rank has a part of the model."""
        self.layers = kv.layers_of(runner)
        self._runner = runner
        self._is_plain = is_whole and getattr(runner, "lora_manager", None) is None

    def rows_of(self, req: Any, length: int) -> dict[int, Tensor]:
        """Return the rows of a request's first tokens. The layers of one pool share a tensor."""
        slots = kv.slots_of(self._runner, req)[:length]
        parts = {id(each.part): each.part for each in self.layers.values()}
        rows = {key: part.rows(slots).long() for key, part in parts.items()}
        return {number: rows[id(each.part)] for number, each in self.layers.items()}

    def copy(self, req: Any, length: int) -> Copy:
        rows = self.rows_of(req, length)
        entries = {
            number: tuple(each.cpu() for each in layer.read(rows[number]))
            for number, layer in self.layers.items()
        }
        return Copy(rows, entries)

    @torch.inference_mode()
    def compare(self, live: Copy, recomputation: Any, pool: Pool) -> Result:
        runner = self._runner
        fresh = self.rows_of(recomputation, len(recomputation.origin_input_ids))

        def read(layer: int) -> Layer:
            dtype = self.layers[layer].part.pool.dtype
            return Layer(
                tuple(each.to(runner.device) for each in live.entries[layer]),
                self.layers[layer].read(fresh[layer]),
                (live.rows[layer] > 0) & (fresh[layer] > 0),
                dtype if dtype.itemsize == 1 else None,
            )

        found = comparison.compare(
            self.layers,
            read,
            has_experts=self._has_experts,
            pool=pool,
            values_of_ids=functools.partial(values_of_ids, runner.model)
            if self._is_plain
            else None,
        )
        if not isinstance(found, Mismatch):
            return found
        row, page_size = live.rows[found.layer][found.position], runner.token_to_kv_pool.page_size
        return found._replace(block=int(row) // page_size)

    @functools.cached_property
    def _has_experts(self) -> bool:
        return any("experts" in name for name, _ in self._runner.model.named_modules())
