"""The worker's half: shows the examiner a request's KV and the model, and zeroes blocks."""

import contextlib
import functools
import sys
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor

from tokensan.probes import Verdict, contained
from tokensan.probes.adapters.vllm.kv import layouts
from tokensan.probes.adapters.vllm.kv.orders import Examination, Orders
from tokensan.probes.diagnosis.nan.examiner import Attend, Evidence, Examiner
from tokensan.probes.diagnosis.nan.trail import Trail, layer_of

T = TypeVar("T")
_GROUPS = "vllm.distributed.parallel_state"


def new_examiner() -> Examiner:
    return Examiner(records=sys.modules[_GROUPS].get_tp_group().rank_in_group == 0)


@torch.inference_mode()
def examine(orders: Orders, runner: Any, examiner: Examiner) -> None:
    for fields in orders.examinations:
        contained("the search for a NaN's origin", _examine)(Examination(*fields), runner, examiner)


@torch.inference_mode()
def scrub(orders: Orders, runner: Any) -> None:
    for group in {group for group, _ in orders.to_zero}:
        blocks = torch.tensor([block for each, block in orders.to_zero if each == group])
        blocks = blocks.to(runner.device, non_blocking=True)
        layouts.zero_blocks(runner, group, blocks)
        if runner.vllm_config.kv_transfer_config is not None:
            blocks.cpu()  # wait: a connector writes into these blocks from outside the stream


def _examine(order: Examination, runner: Any, examiner: Examiner) -> None:
    evidence = _RequestCache(order, runner)
    if evidence.is_readable():
        examiner.examine(Verdict(*order.verdict), evidence)


class _RequestCache(Evidence):
    def __init__(self, order: Examination, runner: Any) -> None:
        self._order, self._runner, self._model = order, runner, runner.get_model()
        self._config, self._groups = runner.vllm_config, sys.modules[_GROUPS]
        names = {module: name for name, module in self._model.named_modules()}  # no drafter's
        self._caches = [each for each in layouts.groups_of(runner) if each[3] in names]
        self._by_layer = {layer_of(each[2]): each for each in self._caches}
        self.layers = sorted(layer for layer in self._by_layer if layer is not None)
        self.length, self.inherited_tokens = len(order.token_ids), order.inherited_tokens
        self.is_last_stage = self._groups.get_pp_group().is_last_rank

    def is_readable(self) -> bool:
        """Return whether each layer has one cache, which still holds every position."""
        parallel, model = self._config.parallel_config, self._config.model_config
        expected = range(*model.get_layers_start_end_indices(parallel))
        shards = (getattr(parallel, f"{at}_context_parallel_size") for at in ("decode", "prefill"))
        if self.layers != [*expected] or len(self._caches) != len(expected) or max(shards) > 1:
            return False
        for group, spec, _, module in self._caches:
            blocks, caches = self._blocks(group, spec), layouts.tensors_of(module)
            is_whole = 0 not in blocks and len(blocks) * spec.block_size >= self.length
            if not (is_whole and len(caches) == 1 and hasattr(spec, "num_kv_heads")):
                return False
            if layouts.read(caches[0], self._num_blocks, blocks[:1], spec) is None:
                return False
        return True

    def cache(self, layer: int) -> Tensor:
        group, spec, _, module = self._by_layer[layer]
        (cache,) = layouts.tensors_of(module)
        entries = layouts.read(cache, self._num_blocks, self._blocks(group, spec), spec)
        assert entries is not None
        return entries

    def parameters(self, layer: int | None) -> list[tuple[str, Tensor]]:
        return [each for each in self._parameters if layer_of(each[0]) == layer]

    def on_every_rank(self, value: T) -> list[T]:
        ranks = self._groups.get_tp_group()
        values = [value] * ranks.world_size
        if ranks.world_size > 1:
            torch.distributed.all_gather_object(values, value, group=ranks.cpu_group)
        return values

    def replay(self, position: int, attend: Attend, trail: Trail) -> bool:
        if not self._can_replay():
            return False
        ids, positions = torch.tensor(
            [[self._order.token_ids[position]], [position]], device=self._runner.device
        )
        contexts = sys.modules["vllm.forward_context"]
        with contextlib.ExitStack() as changes:
            for layer in self.layers:
                module = self._by_layer[layer][3]
                forward = functools.partial(_attend, attend, layer, module)
                changes.enter_context(mock.patch.object(module, "forward", forward))
            for module in self._model.modules():
                if hasattr(module, "do_not_compile"):
                    changes.enter_context(mock.patch.object(module, "do_not_compile", True))
            changes.enter_context(contexts.set_forward_context(None, self._config, num_tokens=1))
            with trail.watching(self._model):
                hidden = self._model(input_ids=ids, positions=positions)
            if self.is_last_stage:
                logits = self._model.compute_logits(hidden[0] if type(hidden) is tuple else hidden)
                if logits is not None:  # a model may mask tokens itself
                    trail.see("lm_head", logits.masked_fill(logits.isneginf(), 0))
        return True

    def _can_replay(self) -> bool:
        """Return whether a pass of one token, on this stage's ranks alone, is like the real one."""
        config = self._config
        return bool(
            self._order.is_plain
            and self._groups.get_pp_group().is_first_rank
            and config.parallel_config.data_parallel_size == 1
            and not (config.lora_config or config.model_config.uses_mrope)
            and all(type(each[3]).__name__ == "Attention" for each in self._caches)
        )

    @functools.cached_property
    def _parameters(self) -> list[tuple[str, Tensor]]:
        return [*self._model.named_parameters(remove_duplicate=False)]

    @property
    def _num_blocks(self) -> int:
        return layouts.blocks_spanned(self._runner)

    def _blocks(self, group: int, spec: Any) -> list[int]:
        return self._order.blocks[group][: -(-self.length // spec.block_size)]


def _attend(attend: Attend, layer: int, module: Any, *args: Tensor, **kwargs: Any) -> Tensor:
    query, key, value = (*args, *filter(torch.is_tensor, kwargs.values()))[:3]
    key, value = (each.reshape(module.num_kv_heads, -1) for each in (key, value))
    query = query.reshape(module.num_heads, -1)
    return attend(layer, query, key, value, module.impl.scale).view(1, -1)
