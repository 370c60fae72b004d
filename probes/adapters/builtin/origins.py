"""Has the built-in engine compute a request again, to find where its NaN was born."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokensan.probes import Verdict
from tokensan.probes.diagnosis.nan.cache_scan import CacheScan, scan_cache
from tokensan.probes.diagnosis.nan.conclusion import RankReport, Suspect
from tokensan.probes.diagnosis.nan.searches import OriginSearches
from tokensan.probes.diagnosis.nan.trail import Trail
from tokensan.probes.diagnosis.weights import Fields, is_finite


@dataclass
class _Recomputation:
    number: int
    request: Any
    scan: CacheScan
    trail: Trail
    logits_row: int | None = None  # in the step that computes its last token


class Origins:
    def __init__(self, engine: Any) -> None:
        self.running: dict[str, _Recomputation] = {}
        self.searches = OriginSearches()
        self._engine = engine
        self._unqueued: list[Any] = []
        self._in_step: list[_Recomputation] = []

    def begin(self, request: Any, verdict: Verdict, *, has_bystanders: bool) -> bool:
        length = len(request.prompt) + (verdict.position or 0)
        if not (request.blocks and 0 < length <= len(request.token_ids)):
            self.searches.refuse(verdict, "the request had been preempted before its NaN was seen")
            return False
        number = self.searches.begin(Suspect(verdict, length), has_bystanders=has_bystanders)
        if number is not None:
            hidden = self._engine.new_recomputation(request.token_ids[:length])
            scan, trail = self._scan(request, length), Trail(self._broken_weight)
            self.running[hidden.id] = _Recomputation(number, hidden, scan, trail)
            self._unqueued.append(hidden)
        return number is not None

    def queue(self) -> None:
        """Put the new recomputations ahead of their suspects' second tries."""
        while self._unqueued:
            self._engine.scheduler.add_hidden(self._unqueued.pop())

    def watch(self, batch: Any) -> None:
        self._in_step = []
        for row, end, logits in zip(batch.rows, batch.host_ends, batch.logit_spans, strict=True):
            if (each := self.running.get(row.request.id)) is not None:
                own = slice(end - row.length, end)
                each.trail.begin_step(lambda values, own=own: values[own], row.start)  # type: ignore[misc]
                each.logits_row = logits.start if row.samples else None
                self._in_step.append(each)
                batch.watcher = self

    def enter(self, module: str, inputs: Tensor) -> None:
        for each in self._in_step:
            each.trail.enter(module, inputs)

    def leave(self, module: str, inputs: Tensor, outputs: Tensor) -> None:
        for each in self._in_step:
            each.trail.leave(module, inputs, outputs)

    def see_logits(self, logits: Tensor) -> None:
        """Conclude the searches whose last token this step has computed."""
        finished, self._in_step = self._in_step, []
        for each in finished:
            if each.logits_row is not None:
                del self.running[each.request.id]
                had_nan = not is_finite(logits[each.logits_row])
                report = RankReport.of(each.trail, each.scan, self._head() if had_nan else None)
                self.searches.finish(each.number, [report], had_nan_logits=had_nan)

    def _scan(self, request: Any, length: int) -> CacheScan:
        """It leaves stale slots out, since this engine's attention never reads one."""
        engine, size = self._engine, self._engine.config.block_size
        slots = torch.tensor(request.blocks)[:, None] * size + torch.arange(size)
        live = slots.flatten()[:length].to(engine.device)
        return scan_cache(range(len(engine.cache)), lambda layer: engine.cache[layer][live], length)

    def _head(self) -> Fields:
        model = self._engine.model
        weight = self._broken_weight("embed_tokens" if model.checkpoint.is_tied else "lm_head")
        dtype = str(model.dtype).removeprefix("torch.")
        return {"module": "lm_head", "dtype": dtype, **(weight or {})}

    def _broken_weight(self, module: str, sound: object = None) -> Fields | None:
        model = self._engine.model
        for name in (f"{module}.weight", f"{module}.bias"):
            if name in model.checkpoint and not is_finite(model.checkpoint[name].to(model.dtype)):
                return {"parameter": name}
        return None
