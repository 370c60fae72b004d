"""What a worker remembers of its requests, all of it read from the scheduler's output."""

import itertools
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tokensan.probes import Request

# Findings may be read some steps after their request has ended.
_LINGER_STEPS = 16
# The extra argument that marks our own requests. A client's JSON cannot hold bytes.
INTERNAL = {"tokensan": b"internal"}
# Sampling parameters, with the value at which each is not worth recording.
_PARAMETERS = {
    "temperature": None,
    "max_tokens": None,
    "min_tokens": 0,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "seed": None,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logprobs": None,
    "prompt_logprobs": None,
    "ignore_eos": False,
}
_CONSTRAINTS = ("bad_words", "allowed_token_ids", "logit_bias", "stop", "stop_token_ids")
_GRAMMARS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")

_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}$")
_SAMPLE_PREFIX = re.compile(r"^\d+_(?=(?:chat)?cmpl-|generate-tokens-|\d+$)")
_BEAM_SUFFIX = re.compile(r"-[0-9a-f]{16,32}-beam-\d+$")
_PROMPT_SUFFIX = re.compile(r"^((?:cmpl|embd|pool|classify|score|rerank)-.+)-\d+$", re.DOTALL)


def client_id(engine_id: str) -> str:
    """Undo what vLLM adds to an id: `1_cmpl-7f3a-0-9c2e41d0` was `cmpl-7f3a` to its client."""
    if os.environ.get("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", "0") == "0":
        engine_id = _RANDOM_SUFFIX.sub("", engine_id)
    return _PROMPT_SUFFIX.sub(r"\1", _BEAM_SUFFIX.sub("", _SAMPLE_PREFIX.sub("", engine_id)))


def is_internal(request: Any) -> bool:
    extras = getattr(request.sampling_params, "extra_args", None)
    extras = extras or getattr(request.pooling_params, "extra_kwargs", None) or {}
    return bool(extras.get("tokensan") == INTERNAL["tokensan"])


class _Entry(NamedTuple):
    prompt: Sequence[int]
    prompt_length: int
    multimodal: bool
    sampling_params: Any
    lora: str | None
    traceparent: str | None
    is_internal: bool
    placeholders: Sequence[Any]  # where the markers of each image or sound lie

    def without_markers(self) -> Iterator[int]:
        is_text = [True] * len(self.prompt)
        for each in self.placeholders:
            marks = [True] * each.length if each.is_embed is None else each.is_embed.tolist()
            is_text[each.offset : each.offset + each.length] = [not mark for mark in marks]
        return itertools.compress(self.prompt, is_text)


class RequestBook:
    def __init__(self, model: str) -> None:
        self._model = model
        self._running: dict[str, _Entry] = {}
        self._ended: deque[dict[str, _Entry]] = deque(maxlen=_LINGER_STEPS)
        self.unchecked_prompts: dict[str, int] = {}

    def update(self, scheduler_output: Any, traceparents: Mapping[str, str]) -> list[str]:
        """Note a step's requests, and return the ids of the new ones. A resumed one is not new."""
        if finished := scheduler_output.finished_req_ids:
            known = finished & self._running.keys()
            self._ended.appendleft({each: self._running.pop(each) for each in known})
            for request_id in known:
                self.unchecked_prompts.pop(request_id, None)
        arrivals = []
        for new in scheduler_output.scheduled_new_reqs:
            embeds = getattr(new, "prompt_embeds", None)
            prompt, features = new.prompt_token_ids or (), getattr(new, "mm_features", None) or ()
            entry = _Entry(
                prompt=prompt,
                prompt_length=len(prompt if prompt or embeds is None else embeds),
                multimodal=bool(features) or embeds is not None,
                sampling_params=new.sampling_params,
                lora=getattr(new.lora_request, "lora_name", None),
                traceparent=traceparents.get(new.req_id),
                is_internal=is_internal(new),
                placeholders=[each.mm_position for each in features],
            )
            if new.req_id not in self._running:
                arrivals.append(new.req_id)
            self._running[new.req_id] = entry
            if entry.multimodal:
                self.unchecked_prompts[new.req_id] = entry.prompt_length
        return arrivals

    def exempt(self, scheduler_output: Any, request_ids: Sequence[str]) -> list[int] | None:
        """Return, for each row, how many leading ids belong to a prompt that may hold markers.

        Only the model knows which those are. It masks them, and the embedding probe sees the rest.
        """
        cached = scheduler_output.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in scheduler_output.scheduled_new_reqs:
            computed[new.req_id] = new.num_computed_tokens
        lengths = self.unchecked_prompts
        counts = [max(lengths.get(each, 0) - computed.get(each, 0), 0) for each in request_ids]
        return counts if any(counts) else None

    def is_greedy(self, request_id: str | None) -> bool:
        entry = self._running.get(request_id or "")
        return entry is not None and not getattr(entry.sampling_params, "temperature", 0)

    def find(self, request_id: str) -> Request | None:
        for entries in (self._running, *tuple(self._ended)):
            if (entry := entries.get(request_id)) is not None:
                return Request(
                    client_id(request_id),
                    entry.prompt,
                    entry.prompt_length,
                    entry.multimodal,
                    details=lambda: self._details(entry),
                    without_markers=entry.without_markers,
                    is_internal=entry.is_internal,
                )
        return None

    def _details(self, entry: _Entry) -> dict[str, Any]:
        params = entry.sampling_params
        values = {name: getattr(params, name, None) for name in _PARAMETERS}
        structured = getattr(params, "structured_outputs", None)
        grammar = {name: value for name in _GRAMMARS if (value := getattr(structured, name, None))}
        constraints = {"structured_outputs": grammar}
        constraints |= {name: getattr(params, name, None) or {} for name in _CONSTRAINTS}
        constraints = {name: value for name, value in constraints.items() if value}
        return {
            "model": self._model,
            "endpoint": "pooling" if params is None else "generate",
            "parameters": {
                name: value
                for name, value in values.items()
                if value is not None and value != _PARAMETERS[name]
            },
            "constraints": list(constraints),
            "constraint_values": constraints,
            "lora": entry.lora,
            "traceparent": entry.traceparent,
        }
