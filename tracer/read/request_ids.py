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
