"""Guards `generate()` in transformers, whose greedy search turns a broken row into token 0."""

import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tokensan.probes import (
    Adapter,
    Call,
    Probe,
    announce,
    check_logits,
    contained,
    find_nan_origin,
    remember_generated,
)

_GENERATION = "transformers.generation.utils"
# Assisted decoding also scores drafts that it then rejects, so its rows are not checked.
_LOOPS = ("_sample", "_beam_search")
_KEEP_THE_BEST = ("TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper")
_STATE = "_tokensan_state"


class Generation:
    """What one call of `generate()` has done so far. It lives on that call's logits processors."""

    def __init__(self, prompt_length: int) -> None:
        self.prompt_length = prompt_length
        self.recorded: set[int] = set()  # a row that goes on is broken at every later step too


def guard_processors(process: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def probed(self: Any, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        loop = None if torch.compiler.is_compiling() else _decoding_loop()
        if loop is None:
            return process(self, input_ids, scores, **kwargs)
        # Processors work in place, so each one's effect is noted at once. None of this syncs.
        peaks = [scores.amax(-1)]
        for processor in self:
            scores = process([processor], input_ids, scores, **kwargs)
            keeps_peak = type(processor).__name__ in _KEEP_THE_BEST
            peaks.append(peaks[-1] if keeps_peak else scores.amax(-1))
        checked: Tensor | None = _check(self, loop, input_ids, scores, peaks)
        return scores if checked is None else checked

    return probed


def _decoding_loop() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name == "probed":
        frame = frame.f_back
    return frame if frame is not None and frame.f_code.co_name in _LOOPS else None


def generate(
    processors: Any, loop: FrameType, ids: Tensor, scores: Tensor, peaks: list[Tensor]
) -> Tensor:
    state = vars(processors).setdefault(_STATE, Generation(ids.shape[-1]))

    def describe(row: int) -> dict[str, Any] | None:
        steps, variables = [float(each[row]) for each in peaks], loop.f_locals
        unfinished = variables.get("unfinished_sequences")
        is_read = unfinished is None or unfinished[row]
        is_a_beam = loop.f_code.co_name == "_beam_search" and steps[-1] == -math.inf
        is_forced = steps[-1] == math.inf and math.isfinite(steps[0])  # by a processor, on purpose
        is_a_draft = getattr(variables.get("generation_config"), "is_assistant", False)
        if not is_read or is_a_beam or is_forced or is_a_draft or row in state.recorded:
            return None
        state.recorded.add(row)
        fields: dict[str, Any] = {"position": ids.shape[-1] - state.prompt_length}
        last_sound = max((at for at, peak in enumerate(steps) if math.isfinite(peak)), default=None)
        if last_sound is not None and last_sound < len(processors):
            fields["logits_processor"] = type(processors[last_sound]).__name__
            fields["earlier_processors"] = [type(each).__name__ for each in processors[:last_sound]]
        elif steps[0] != -math.inf:
            with contextlib.suppress(Exception):  # not every model can be run again this way
                fields["nan_origin"] = _nan_origin(loop, ids, row)
        return fields

    return check_logits(scores, site="generate", describe=describe).logits


_check = contained("generate()", generate)


def _nan_origin(loop: FrameType, ids: Tensor, row: int) -> dict[str, Any]:
    """Run the row's whole sequence again with no cache: the NaN may be older than this step."""
    model, step = loop.f_locals["self"], loop.f_locals["model_kwargs"]
    given = _arguments_of_generate(loop, model)
    samples = len(next(iter(given.values()), ids))
    sample = row // (len(ids) // samples)  # beams and several sequences repeat each input
    inputs = {name: each[sample : sample + 1] for name, each in given.items()}
    live = torch.ones(ids.shape[-1], dtype=torch.bool)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids[row : row + 1]
    else:
        inputs.pop("token_type_ids", None)
        inputs["input_ids"] = ids[row : row + 1]
        for name in ("attention_mask", "position_ids"):  # each is a step ahead by now
            if isinstance(step.get(name), Tensor):
                inputs[name] = step[name][..., row : row + 1, : ids.shape[-1]]
        live = inputs.get("attention_mask", live[None])[0].bool()
    return find_nan_origin(model, functools.partial(model, **inputs, use_cache=False), live)


def _arguments_of_generate(loop: FrameType, model: Any) -> dict[str, Tensor]:
    frame = loop.f_back
    while frame is not None and frame.f_code.co_name != "generate":
        frame = frame.f_back
    variables = frame.f_locals if frame else {}
    given = {model.main_input_name: variables.get("inputs"), **variables.get("kwargs", {})}
    accepted = inspect.signature(model.forward).parameters
    return {
        name: each for name, each in given.items() if name in accepted and isinstance(each, Tensor)
    }


@functools.cache
def _announce() -> None:
    """Say what is guarded at the first `generate()`, which a server never calls."""
    versions = {"transformers": sys.modules["transformers"].__version__}
    announce(ADAPTER.name, ADAPTER.coverage(), versions=versions)


def note_output(call: Call) -> None:
    ids = getattr(call.result, "sequences", call.result)
    if isinstance(ids, Tensor):
        remember_generated(call["self"], ids)


ADAPTER = Adapter(
    "transformers",
    [
        Probe(
            "generate",
            _GENERATION,
            "GenerationMixin.generate",
            before=lambda call: _announce(),
            after=note_output,
        ),
        Probe(
            "logits",
            _GENERATION,
            "LogitsProcessorList.__call__",
            ("input_ids", "scores"),
            wrap=guard_processors,
            needs=tuple(f"GenerationMixin.{loop}" for loop in _LOOPS),
        ),
    ],
)
