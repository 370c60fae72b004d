"""Lets `LLM.beam_search` keep its other prompts when the guard fails a beam of one.

vLLM reads a logprob from every beam's output, and a failed one has none. Dropping that beam alone
would pass off a worse sequence as the best, so its whole prompt ends with the error.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from tokensan.probes import STOP_REASON_PREFIX, Call, Probe, contained


@dataclass
class _Search:
    prompts: list[Any] = field(default_factory=list)  # vLLM's `BeamSearchInstance` of each
    beams: list[Any] = field(default_factory=list)  # those of this round, in its order


_search: contextvars.ContextVar[_Search | None] = contextvars.ContextVar("beams", default=None)


@contextlib.contextmanager
def _searching(call: Call) -> Iterator[None]:
    llm, search = call["self"], _Search()
    run_round = llm._render_and_run_requests

    def run_guarded_round(*args: Any, **kwargs: Any) -> Any:
        search.beams = []
        outputs = run_round(*args, **kwargs)
        contained("beam search", _end_failed_prompts)(search, outputs)
        return outputs

    token = _search.set(search)
    try:
        with mock.patch.object(llm, "_render_and_run_requests", run_guarded_round):
            yield
    finally:
        _search.reset(token)


def _end_failed_prompts(search: _Search, outputs: list[Any]) -> None:
    samples = {id(beam): each.outputs[0] for beam, each in zip(search.beams, outputs, strict=True)}
    for prompt in search.prompts:
        own = [(beam, samples[id(beam)]) for beam in prompt.beams if id(beam) in samples]
        for beam, sample in own:
            if str(sample.stop_reason).startswith(STOP_REASON_PREFIX):
                beam.finish_reason, beam.stop_reason = sample.finish_reason, sample.stop_reason
                prompt.completed = [beam]
                for _, other in own:
                    other.logprobs = None  # vLLM then continues none of them


def _note_prompt(call: Call) -> None:
    if (search := _search.get()) is not None:
        search.prompts.append(call["self"])


def _note_beam(call: Call) -> None:
    if (search := _search.get()) is not None:
        search.beams.append(call["self"])


PROBES = [
    Probe(
        "beam search", "vllm.entrypoints.llm", "LLM.beam_search", around=_searching, optional=True
    ),
    *(
        Probe(name, module, path, after=hook, optional=True)
        for module in ("vllm.entrypoints.generate.beam_search.utils", "vllm.beam_search")
        for name, path, hook in (
            ("beam search prompts", "BeamSearchInstance.__init__", _note_prompt),
            ("beams", "BeamSearchSequence.get_prompt", _note_beam),
        )
    ),
]
