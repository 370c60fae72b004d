"""Holds a request's last output back until its audit has ended."""

import copy
import sys
from typing import Any, NamedTuple

import numpy as np

from tokensan.probes.adapters.vllm.recomputing.second_tries import NOBODY


class _Held(NamedTuple):
    client: int
    output: Any
    logprobs: Any  # its rows, where vLLM packs those of a whole step together


class HeldReplies:
    def __init__(self) -> None:
        self.wanted: set[str] = set()  # the requests whose last output is in this step's
        self._held: dict[str, _Held] = {}
        self._due: dict[str, str | None] = {}  # with the reason, if it is to be an error

    def __bool__(self) -> bool:
        return bool(self.wanted or self._held)

    def is_awaited(self, request_id: str) -> bool:
        is_held = request_id in self.wanted or request_id in self._held
        return is_held and request_id not in self._due

    def let_go(self, request_id: str, error: str | None) -> None:
        if self.is_awaited(request_id):
            self._due[request_id] = error

    def edit(self, outputs: dict[int, Any]) -> None:
        """Take the wanted outputs out of a step's, and put in those that are due."""
        for client, batch in outputs.items() if self.wanted else ():
            packed = getattr(batch, "packed_logprobs", None)
            for index, output in enumerate(batch.outputs):
                if output.finished and output.request_id in self.wanted:
                    rows = None if packed is None else packed.slice_request(index)
                    self._held[output.request_id] = _Held(client, copy.copy(output), rows)
                    output.request_id = NOBODY  # the packed rows go by each output's place
        due, self._due, self.wanted = self._due, {}, set()
        for request_id, error in due.items():
            if (held := self._held.pop(request_id, None)) is not None:
                _append(outputs, held, error)


def _append(outputs: dict[int, Any], held: _Held, error: str | None) -> None:
    engine, output = sys.modules["vllm.v1.engine"], held.output
    if error is not None:
        output.finish_reason, output.stop_reason = engine.FinishReason.ERROR, error
    batch = outputs.setdefault(held.client, engine.EngineCoreOutputs())
    packed = getattr(batch, "packed_logprobs", None)
    if packed is not None or held.logprobs is not None:
        parts = [each for each in (packed, held.logprobs) if each is not None]
        starts = [0] * len(batch.outputs) if packed is None else packed.cu_num_generated_tokens
        start = 0 if packed is None else len(packed.logprobs)
        columns = (_joined([each[column] for each in parts]) for column in range(3))
        batch.packed_logprobs = type(parts[0])(*columns, [*starts[: len(batch.outputs)], start])
    batch.outputs = [*batch.outputs, output]


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Join rows. Those of a step are as wide as its widest request's, and each reads its own."""
    if parts[0].ndim > 1:
        width = max(each.shape[1] for each in parts)
        parts = [np.pad(each, ((0, 0), (0, width - each.shape[1]))) for each in parts]
    return np.concatenate(parts)
