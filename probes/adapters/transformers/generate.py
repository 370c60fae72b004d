"""Watches `generate()` in transformers, whose greedy search turns a broken row into token 0.

Under `drop` a broken row is recorded, and `generate()` returns or raises as it would have.
"""

import contextlib
import functools
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensan.probes import Adapter, Call, Policy, Probe, check_logits, contained, current_policy
from tokensan.probes.adapters.transformers.origin import nan_origin
from tokensan.probes.attaching.patching import announce
from tokensan.probes.pytorch.context.vocabularies import remember_generated

_GENERATION = "transformers.generation.utils"
_GREEDY_OR_SAMPLED, _BEAMS, _ASSISTED = _LOOPS = ("_sample", "_beam_search", "_assisted_decoding")
_KEEP_THE_BEST = ("TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper")
_REFUSAL = "probability tensor contains"
_STATE = "_tokensan_state"
_MAX_ORIGINS = 4  # each takes a forward pass


class Scores(NamedTuple):
    """The logits for one position of each sequence, as the processors have left them."""

    ids: Tensor
    logits: Tensor
    peaks: list[Tensor]  # of each row, before the processors and after each of them


class Generation:
    """What one call of `generate()` has done so far. It lives on that call's logits processors."""

    def __init__(self, prompt_length: int) -> None:
        self.prompt_length = prompt_length
        self.recorded: set[int] = set()  # a row that goes on is broken at every later step too
        self.latest: Scores | None = None
        self.peaks: dict[int, list[Tensor]] = {}  # in assisted decoding, by the sequence's length


def _state_of(processors: object, prompt_length: int) -> Generation:
    state: Generation = vars(processors).setdefault(_STATE, Generation(prompt_length))
    return state


def guard_processors(process: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def probed(self: Any, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        loop = None if torch.compiler.is_compiling() else _decoding_loop()
        if loop is None:
            return process(self, input_ids, scores, **kwargs)
        # Processors work in place, so each one's effect is noted at once. None of this syncs.
        peaks = [_peaks(scores)]
        for processor in self:
            scores = process([processor], input_ids, scores, **kwargs)
            keeps_peak = type(processor).__name__ in _KEEP_THE_BEST
            peaks.append(peaks[-1] if keeps_peak else _peaks(scores))
        checked: Tensor | None = _check_processed(self, loop, Scores(input_ids, scores, peaks))
        return scores if checked is None else checked

    return probed


def _decoding_loop() -> FrameType | None:
    """Return the loop of `generate()` that has called a probed function, if one has."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name == "probed":
        frame = frame.f_back
    return frame if frame is not None and frame.f_code.co_name in _LOOPS else None


def _setting(loop: FrameType, name: str) -> Any:
    return getattr(loop.f_locals.get("generation_config"), name, None)


def _row_peaks(scores: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():
        return scores.amax(-1)


def check_processed(processors: object, loop: FrameType, scores: Scores) -> Tensor | None:
    """Check a step's logits. A clean one reads no variable of `loop`: that keeps them alive."""
    state = _state_of(processors, scores.ids.shape[-1])
    if loop.f_code.co_name == _ASSISTED:  # a row after a rejected draft is never read
        state.peaks[scores.ids.shape[-1]] = scores.peaks
        return None
    observe = current_policy() is not Policy.CLAMP
    may_wait = observe and scores.logits.is_cpu  # on a GPU, nothing can be read after the error
    logits = generate(loop, state, scores, may_wait, observe=observe)
    state.latest = scores._replace(logits=logits) if may_wait else None
    return logits


def guard_stopping(should_stop: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def probed(*args: Any, **kwargs: Any) -> Tensor:
        loop = None if torch.compiler.is_compiling() else _decoding_loop()
        if loop is not None and loop.f_code.co_name == _ASSISTED:
            _check_accepted(loop)
        return should_stop(*args, **kwargs)

    return probed


def check_accepted(loop: FrameType, raised: Exception | None = None) -> None:
    """Check the rows that a step of assisted decoding took its tokens from, or failed to."""
    variables = loop.f_locals
    start, logits = variables["cur_len"], variables["new_logits"]
    state = _state_of(variables["logits_processor"], start)
    count = logits.shape[1] if raised else variables["input_ids"].shape[-1] - start
    noted, state.peaks = state.peaks, {}
    is_sound = _peaks(logits[0, :count]).isfinite().tolist()
    for offset in (offset for offset in range(count) if not is_sound[offset]):
        row, ids = logits[:, offset], variables["candidate_input_ids"][:, : start + offset]
        scores = Scores(ids, row, noted.get(start + offset) or [_peaks(row)])
        generate(loop, state, scores, observe=True, raised=raised)


def explain_refusal(call: Call) -> None:
    """Add the broken row to the error with which sampling has refused it."""
    error = call.result
    if type(error) is not RuntimeError or _REFUSAL not in str(error):
        return
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    loops = [frame for frame in frames if frame.f_code.co_name in _LOOPS]
    if len(loops) != 1 or frames[-1].f_globals is not (loop := loops[0]).f_globals:
        return  # an assistant, a processor or a model has sampled for its own ends
    if loop.f_code.co_name == _ASSISTED:
        check_accepted(loop, error)
    elif (state := _state_of(loop.f_locals["logits_processor"], 0)).latest is not None:
        generate(loop, state, state.latest, raised=error)


def generate(
    loop: FrameType, state: Generation, scores: Scores, may_wait: bool = False, **options: Any
) -> Tensor:
    """Check one position's logits. Records name this function, so it has the name users know."""

    def describe(row: int) -> dict[str, Any] | None:
        peaks = [float(each[row]) for each in scores.peaks]
        if row in state.recorded or not _is_a_fault(loop, scores, row, peaks):
            return None
        if may_wait and _setting(loop, "do_sample"):
            return None  # sampling is about to refuse the row, and `explain_refusal` follows
        state.recorded.add(row)
        fields: dict[str, Any] = {"position": scores.ids.shape[-1] - state.prompt_length}
        names = [type(each).__name__ for each in loop.f_locals["logits_processor"]]
        last_sound = max((at for at, peak in enumerate(peaks) if math.isfinite(peak)), default=None)
        if last_sound is not None and last_sound < len(names):
            fields.update(logits_processor=names[last_sound], earlier_processors=names[:last_sound])
        elif peaks[0] != -math.inf and len(state.recorded) <= _MAX_ORIGINS:
            with contextlib.suppress(Exception):  # not every model can be run again this way
                if (origin := nan_origin(loop, scores.ids, row)) is not None:
                    fields["nan_origin"] = origin
        return fields

    with torch._C.DisableTorchFunction():
        return check_logits(scores.logits, site="generate", describe=describe, **options).logits


def _is_a_fault(loop: FrameType, scores: Scores, row: int, peaks: Sequence[float]) -> bool:
    unfinished = loop.f_locals.get("unfinished_sequences")
    if _setting(loop, "is_assistant") or (unfinished is not None and not unfinished[row]):
        return False
    if peaks[-1] == -math.inf:
        return loop.f_code.co_name != _BEAMS  # a dead beam leaves the others
    if peaks[-1] == math.inf and not _setting(loop, "do_sample"):
        is_forced = math.isfinite(peaks[0])  # by a processor, on purpose
        return not is_forced and int(scores.logits[row].isposinf().sum()) > 1  # or a clear winner
    return True


_peaks = contained("generate()", _row_peaks)
_check_processed = contained("generate()", check_processed)
_check_accepted = contained("generate()", check_accepted)


@functools.cache
def _announce() -> None:
    """Say what is guarded at the first `generate()`, which a server never calls."""
    versions = {"transformers": sys.modules["transformers"].__version__}
    announce(ADAPTER.name, ADAPTER.coverage(), versions=versions)


def note_output(call: Call) -> None:
    result = call.result
    ids = dict.get(result, "sequences") if issubclass(type(result), dict) else result
    if type(ids) is Tensor:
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
            failed=explain_refusal,
        ),
        Probe(
            "logits",
            _GENERATION,
            "LogitsProcessorList.__call__",
            ("input_ids", "scores"),
            wrap=guard_processors,
            needs=(f"GenerationMixin.{_GREEDY_OR_SAMPLED}", f"GenerationMixin.{_BEAMS}"),
        ),
        Probe(
            "assisted",
            _GENERATION,
            "StoppingCriteriaList.__call__",
            wrap=guard_stopping,
            needs=(f"GenerationMixin.{_ASSISTED}",),
        ),
    ],
)
