"""Brings the largest logit of each row to the host, where it shows whether the row is broken.

transformers compiles the model and the sampler together, and captures them in one CUDA graph. So
the probes inside use only PyTorch's operators, on tensors that are allocated once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_PEAKS = "_tokensan_peaks"
_FROM_THE_MODEL, _AS_SAMPLED = range(2)


class Peaks:
    def __init__(self, processors: object, max_requests: int, device: torch.device) -> None:
        """Start noting the logits that pass `processors`, the engine's logits processors."""
        self.values = torch.zeros(2, max_requests, device=device)
        self.repairs = torch.zeros((), dtype=torch.bool, device=device)
        self._is_repairing = False
        vars(processors)[_PEAKS] = self

    def set_repair(self, is_on: bool) -> None:
        """Say whether a broken row becomes zeros, which `torch.multinomial` does not die of."""
        if is_on != self._is_repairing:
            self._is_repairing = is_on
            self.repairs.fill_(is_on)

    def to_host(self, rows: int) -> Tensor:
        """Return [2, rows, 1] peaks, before and after the logits processors. This does not sync.

        They can be read once the engine has waited for the step's output.
        """
        values = self.values[:, :rows, None]
        return values.to("cpu", non_blocking=values.is_cuda, copy=True)


def note_model_logits(process: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def probed(self: Any, input_ids: Tensor, scores: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (peaks := getattr(self, _PEAKS, None)) is not None:
            peaks.values[_FROM_THE_MODEL, : len(scores)] = scores.amax(-1)
        return process(self, input_ids, scores, *args, **kwargs)

    return probed


def note_sampled_logits(sample: Callable[..., None]) -> Callable[..., None]:
    def probed(self: Any, scores: Tensor, *args: Any, **kwargs: Any) -> None:
        if (peaks := getattr(self.logit_processor, _PEAKS, None)) is not None:
            largest = scores[0].amax(-1)
            first = _AS_SAMPLED if self.logit_processor.do_processing else _FROM_THE_MODEL
            peaks.values[first:, : len(largest)] = largest
            if self.do_sample:  # rows of padding too: they are sampled like the others
                scores.masked_fill_((~largest.isfinite() & peaks.repairs)[:, None], 0)
        sample(self, scores, *args, **kwargs)

    return probed
