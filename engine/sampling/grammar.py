"""Structured outputs: which tokens a choice, regex or JSON schema allows next, by llguidance."""

import json
from collections.abc import Iterable

import llguidance
import torch
from torch import Tensor

from tokensan.engine.errors import RequestError
from tokensan.engine.sampling.params import StructuredOutputs
from tokensan.engine.tokenizer import Tokenizer

_TRIAL_TOKENS = 3


class Grammar:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    @classmethod
    def compile(cls, wanted: StructuredOutputs, tokenizer: Tokenizer) -> "Grammar":
        try:
            matcher = llguidance.LLMatcher(tokenizer.for_grammars, _source(wanted), log_level=0)
        except ValueError as error:
            raise RequestError(f"structured_outputs: {error}") from None
        # llguidance meets some of its limits only once it makes masks.
        trial = matcher.deep_copy()
        for _ in range(_TRIAL_TOKENS):
            allowed = trial.compute_logit_bias()
            if trial.is_error():
                raise RequestError(f"structured_outputs: {trial.get_error()[:300]}")
            if trial.is_stopped() or not any(allowed):
                break
            trial.consume_token(len(allowed.rstrip(b"\0")) - 1)
        return cls(matcher)

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def advance(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            # A step scheduled past the request's end must not look like a broken grammar.
            if not self._matcher.is_stopped():
                self._matcher.consume_token(token)

    def forbidden(self, vocab_size: int) -> Tensor:
        """Return a mask of the tokens that cannot come next: all, once the grammar is violated."""
        allowed = bytearray(self._matcher.compute_logit_bias())
        if self._matcher.is_error():
            return torch.ones(vocab_size, dtype=torch.bool)
        return torch.frombuffer(allowed, dtype=torch.uint8)[:vocab_size] == 0


def _source(wanted: StructuredOutputs) -> str:
    if wanted.choice is not None:
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in wanted.choice)
        return llguidance.LLMatcher.grammar_from_lark(f"start: {choices}")
    if wanted.regex is not None:
        return llguidance.LLMatcher.grammar_from_regex(wanted.regex)
    schema = {"type": "object"} if wanted.json_schema is None else wanted.json_schema
    # With free whitespace a small model can pad until it runs out of tokens.
    return llguidance.LLMatcher.grammar_from_json_schema(
        schema, defaults={"whitespace_flexible": False}
    )
