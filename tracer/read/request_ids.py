"""Matches the id that a client knows with the one in a trace, to which the server has added."""

import re

from tokensan.tracer.text import shortened

# What vLLM and the built-in engine put before an `X-Request-Id`.
_PREFIXES = (
    *("", "cmpl-", "chatcmpl-", "generate-tokens-", "generative-scoring-", "decision-"),
    *("embd-", "pool-", "pooling-", "classify-", "score-", "rerank-", "transcribe-", "translate-"),
)
# What vLLM puts after it for each prompt of a batch, each turn of a response, and each beam.
_PART = r"_\d+|(-\d+)?-[0-9a-f]{16,32}-beam-\d+|-prompt-\d+(-chunk-\d+)?|-lang_detect"
# Elsewhere `-0` is gone from the id already, so that `ticket` must not find `ticket-42`.
_NUMBERED = ("generate-tokens-", "generative-scoring-", "decision-", "transcribe-", "translate-")
# What vLLM's engine adds: the number of one of `n` samples, and eight random characters.
_SAMPLE, _RANDOM = re.compile(r"^\d+_"), re.compile(r"-[0-9a-f]{8}$")


def vllm_request_id(client_id: str | None, engine_id: str | None) -> str | None:
    """Return vLLM's `external_req_id`, which its own spans have as `gen_ai.request.id`.

    For the engine's `1_cmpl-7f3a-0-9c2e41d0`, whose client knows `cmpl-7f3a`, it is `cmpl-7f3a-0`.
    """
    if client_id is None or engine_id is None:
        return client_id
    for added in (_SAMPLE, _RANDOM):
        if (shorter := added.sub("", engine_id)).startswith(client_id):
            engine_id = shorter
    return engine_id if engine_id.startswith(client_id) else client_id


def is_known_as(recorded: str, name: str) -> bool:
    for prefix in _PREFIXES:
        whole = prefix + name
        rest = recorded[len(whole) :] if recorded.startswith(whole) else None
        if recorded == shortened(whole) or (rest and _is_a_part(whole, rest)):
            return True
    return False


def _is_a_part(whole: str, rest: str) -> bool:
    if whole.startswith(_NUMBERED) and re.fullmatch(r"-\d+", rest):
        return True
    return whole.startswith((*_PREFIXES[1:], "resp_")) and bool(re.fullmatch(_PART, rest))
