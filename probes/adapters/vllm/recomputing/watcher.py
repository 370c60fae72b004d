"""The worker's half of that search: runs its steps uncompiled, with a hook on every module."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tokensan.probes import Step, contained, dispensable
from tokensan.probes.adapters.vllm import ranks
from tokensan.probes.adapters.vllm.kv import layouts
from tokensan.probes.adapters.vllm.kv.in_flight import first_positions
from tokensan.probes.adapters.vllm.kv.orders import Watch
from tokensan.probes.adapters.vllm.weights.names import ModelWeights
from tokensan.probes.diagnosis.nan.cache_scan import CacheScan, scan_cache
from tokensan.probes.diagnosis.nan.conclusion import RankReport
from tokensan.probes.diagnosis.nan.trail import Trail, trail_through


@dataclass
class _Watched:
    order: Watch
    scan: CacheScan | None
    weights: ModelWeights
    trail: Trail
    shared_encoder: bool = False


class Watcher:
    def __init__(self, runner: Any) -> None:
        self.watched: dict[str, _Watched] = {}  # by the id of the recomputation
        self.ends: Tensor | None = None  # of each request's tokens, in the step that is running
        self._runner = runner
        self._padded_tokens = 0

    def add(self, order: Watch) -> None:
        """Scan the first try's blocks. No step has written to them since they were given up."""
        scan = contained("the scan of a request's KV", _scan)(self._runner, order)
        weights = ModelWeights(self._runner, order.adapter_id)
        self.watched[order.request_id] = _Watched(order, scan, weights, trail_through(weights))

    def in_step(self, scheduler_output: Any) -> list[_Watched]:
        for request_id in scheduler_output.finished_req_ids:
            self.watched.pop(request_id, None)
        scheduled = scheduler_output.num_scheduled_tokens
        return [each for request_id, each in self.watched.items() if request_id in scheduled]

    @contextlib.contextmanager
    def watching(self, step: Step, output: Any, due: list[_Watched]) -> Iterator[None]:
        """Enter `step`, and watch the forward pass in it. `output` is the scheduler's."""
        with step, contextlib.ExitStack() as changes:
            with dispensable("the search for a NaN's origin"):
                changes.enter_context(_uncompiled(self._runner))
                self._add_hooks(changes, step, output, due)
            yield

    def reports(self, output: Any, due: list[_Watched]) -> list[tuple[int, RankReport]]:
        """Return the reports on the recomputations whose last token this step has computed."""
        starts, counts, reports = first_positions(output), output.num_scheduled_tokens, []
        for each in due:
            request_id = each.order.request_id
            if starts[request_id] + counts[request_id] >= each.order.length:
                del self.watched[request_id]
                has_logits = ranks.is_last_stage() and not self._runner.is_pooling_model
                head = each.weights.head() if has_logits and not each.trail.was_broken else None
                report = RankReport.of(
                    each.trail,
                    each.scan,
                    head,
                    stage=ranks.stage(),
                    shared_encoder=each.shared_encoder,
                )
                reports.append((each.order.number, report))
        return reports

    def _add_hooks(
        self, changes: contextlib.ExitStack, step: Step, output: Any, due: list[_Watched]
    ) -> None:
        model, starts = self._runner.get_model(), first_positions(output)
        encoded, self._padded_tokens = output.scheduled_encoder_inputs.keys(), 0
        changes.enter_context(model.register_forward_pre_hook(self._note_padding, with_kwargs=True))
        for each in due:
            request_id = each.order.request_id
            each.trail.begin_step(self._tokens_of(step, request_id), starts[request_id])
            changes.enter_context(each.trail.watching(model))
            if request_id in encoded:
                each.shared_encoder |= bool(encoded - {request_id, each.order.suspect_id})
            if encoded:
                encode = _encoding(model.embed_multimodal, each.trail, request_id in encoded)
                changes.enter_context(mock.patch.object(model, "embed_multimodal", encode))

    def _note_padding(self, model: Any, args: Any, kwargs: Any) -> None:
        if isinstance(positions := kwargs.get("positions"), Tensor):
            self._padded_tokens = positions.shape[-1]

    def _tokens_of(self, step: Step, request_id: str) -> Callable[[Tensor], Tensor | None]:
        @functools.cache
        def layout() -> tuple[slice, int]:
            """The runner orders its batch only after the step has begun."""
            assert self.ends is not None
            bounds, row = [0, *self.ends.tolist()], step.batch.request_ids.index(request_id)
            return slice(*bounds[row : row + 2]), bounds[-1]

        def select(values: Tensor) -> Tensor | None:
            own, total = layout()
            sizes = (total, self._padded_tokens)
            if len(values) in sizes:
                return values[own]
            is_batched = values.dim() > 2 and len(values) == 1 and values.shape[1] in sizes
            return values[0, own] if is_batched else None  # as in the transformers backend

        return select


def _encoding(encode: Callable[..., Any], trail: Trail, is_its_own: bool) -> Callable[..., Any]:
    def watched(*args: Any, **kwargs: Any) -> Any:
        with trail.encoding(is_its_own=is_its_own):
            return encode(*args, **kwargs)

    return watched


@contextlib.contextmanager
def _uncompiled(runner: Any) -> Iterator[None]:
    """Keep a step out of CUDA graphs and compiled code, by the switches that vLLM uses itself."""
    with contextlib.ExitStack() as changes:
        for owner, name, switch in (
            (sys.modules[_home_of(runner)], "dispatch_cg_and_sync_dp", "need_eager"),
            (runner, "_determine_batch_execution_and_padding", "force_eager"),
        ):
            if (dispatch := getattr(owner, name, None)) is not None:
                changes.enter_context(mock.patch.object(owner, name, _with(dispatch, switch)))
        for module in runner.get_model().modules():
            if vars(module).get("do_not_compile") is False:
                changes.enter_context(mock.patch.object(module, "do_not_compile", True))
        yield


def _with(function: Callable[..., Any], switch: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **{**kwargs, switch: True})


def _home_of(runner: Any) -> str:
    """Return the module of vLLM's own runner, which a platform may have subclassed."""
    return next(
        each.__module__ for each in type(runner).__mro__ if each.__name__ == "GPUModelRunner"
    )


@torch.inference_mode()
def _scan(runner: Any, order: Watch) -> CacheScan | None:
    cache = layouts.RequestCache(runner, order.blocks, order.length)
    return scan_cache(cache.layers, cache.read, order.length) if cache.is_whole() else None
