"""Watches a hidden request's prefill on this rank: uncompiled, with a hook on every module."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import Tensor

from tokensan.probes.adapters.sglang.weights import ModelWeights
from tokensan.probes.diagnosis.nan.cache_scan import CacheScan
from tokensan.probes.diagnosis.nan.conclusion import RankReport
from tokensan.probes.diagnosis.nan.trail import trail_through


class Watcher:
    def __init__(self, runner: Any, lora_id: str | None, scan: CacheScan | None) -> None:
        self.row: int | None = None  # in the step that is being launched
        self._runner, self._scan = runner, scan
        self._weights = ModelWeights(runner, lora_id)
        self._trail = trail_through(self._weights)
        self._own, self._tokens = slice(0), 0
        self._seen_tokens = 0
        self._had_nan = False

    @contextlib.contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        """Watch the forward pass of a `ForwardBatch`."""
        row, counts = self.row or 0, [*map(int, batch.extend_seq_lens_cpu)]
        self._own, self._tokens = slice(sum(counts[:row]), sum(counts[: row + 1])), sum(counts)

        def select(values: Tensor) -> Tensor | None:
            sizes = self._tokens, len(batch.input_ids)  # the runner may yet pad the batch
            if len(values) in sizes:
                return values[self._own]
            is_batched = values.dim() > 2 and len(values) == 1 and values.shape[1] in sizes
            return values[0, self._own] if is_batched else None  # as in the transformers backend

        self._trail.begin_step(select, int(batch.extend_prefix_lens_cpu[row]))
        without_graphs = mock.patch.object(self._runner, "prefill_cuda_graph_runner", None)
        with without_graphs, self._trail.watching(self._runner.model):
            yield

    def take_output(self, result: Any) -> None:
        """Note a NaN in the request's output, and keep it from the sampler and the drafter."""
        output = result.logits_output
        logits = getattr(output, "next_token_logits", None)
        if logits is None:
            own = output.embeddings[self.row]
            self._had_nan = not own.to_dense().isfinite().all()
        else:
            own = logits[self.row]
            self._had_nan = not own.amax().isfinite()  # a model may mask tokens with -inf
            own.zero_()
            if (states := output.hidden_states) is not None and len(states) >= self._tokens:
                states[self._own].nan_to_num_(0, 0, 0)
        if not result.can_run_graph:
            self._seen_tokens += self._own.stop - self._own.start

    def report(self, length: int) -> tuple[RankReport, bool] | None:
        """Return what was seen, and whether the output had a NaN, if each token was seen once."""
        if self._seen_tokens != length:
            return None
        head = self._weights.head() if self._had_nan and not self._trail.was_broken else None
        return RankReport.of(self._trail, self._scan, head), self._had_nan
