"""A request: checked on arrival, then the scheduler's record of how far it has come."""

import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

from tokensan.engine.errors import RequestError
from tokensan.engine.sampling.grammar import Grammar
from tokensan.engine.sampling.params import SamplingParams
from tokensan.engine.tokenizer import TextStream, Tokenizer


class Origin(NamedTuple):
    """Where a request came from."""

    client_id: str  # as the client sees it
    endpoint: str | None = None
    traceparent: str | None = None
    streams: bool = False  # its client is sent each token as it comes


class Logprobs(NamedTuple):
    """Of one position, before masks, penalties and temperature."""

    chosen: float
    top: list[tuple[int, float]]


@dataclass
class Output:
    """What is new for one request."""

    request: "Request"
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    stop_reason: str | int | None = None  # the stop string or id, or what went wrong

    def extend(self, later: "Output") -> None:
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.text += later.text
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason


class Request:
    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        origin: Origin,
        tokenizer: Tokenizer,
        max_model_len: int,
    ) -> None:
        max_tokens = _check(prompt, params, tokenizer.vocab_size, max_model_len)
        self.id = f"{origin.client_id}-{secrets.token_hex(4)}"
        self.origin = origin
        self.prompt = prompt
        self.params = params
        self.max_length = len(prompt) + max_tokens
        self.eos_ids = frozenset() if params.ignore_eos else tokenizer.eos_token_ids
        self.stop_ids = self.eos_ids.union(params.stop_token_ids)
        self.bad_words = tokenizer.encode_bad_words(tuple(params.bad_words))
        wanted = params.structured_outputs
        self.grammar = None if wanted is None else Grammar.compile(wanted, tokenizer)
        self.text = TextStream(tokenizer, prompt, params.stop, params.skip_special_tokens)

        self.token_ids = list(prompt)
        self.num_placeholders = 0  # the most tokens that its steps in flight can yield
        self.num_computed = 0  # positions with KV, if those steps accept every draft
        self.steps_in_flight = 0
        self.steps_to_discard = 0  # of those, after `Scheduler.retry`
        self.blocks: list[int] = []
        self.block_hashes: list[bytes] = []
        self.num_blocks_offered = 0  # to the prefix cache
        self.cacheable = True
        self.num_cached = 0
        self.was_preempted = False
        self.num_drafted = 0
        self.num_accepted = 0
        self.is_hidden = False  # no client waits for it
        self.is_at_fault = False  # if it fails, its own parameters made it

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - len(self.prompt)

    def append(self, token: int) -> tuple[str | None, str | int | None]:
        """Take one token. Returns the finish and stop reasons, if it was the last."""
        self.token_ids.append(token)
        if token in self.stop_ids:
            return "stop", None if token in self.eos_ids else token
        may_stop = self.num_generated > self.params.min_tokens
        if (stop := self.text.add(token, may_stop=may_stop)) is not None:
            return "stop", stop
        return "length" if len(self.token_ids) >= self.max_length else None, None


def _check(prompt: list[int], params: SamplingParams, vocab_size: int, max_model_len: int) -> int:
    """Returns how many tokens the request may generate."""
    if not prompt:
        raise RequestError("the prompt is empty")
    room = max_model_len - len(prompt)
    max_tokens = params.max_tokens or max(room, 1)
    if max_tokens > room:
        raise RequestError(
            f"a prompt of {len(prompt)} tokens and {max_tokens} more to generate exceed "
            f"the model's context of {max_model_len} tokens"
        )
    if params.min_tokens > max_tokens:
        raise RequestError(f"min_tokens ({params.min_tokens}) exceeds max_tokens ({max_tokens})")
    for name, ids in (
        ("prompt", prompt),
        ("allowed_token_ids", params.allowed_token_ids or ()),
        ("stop_token_ids", params.stop_token_ids),
        ("logit_bias", params.logit_bias),
    ):
        for token in ids:
            if not 0 <= token < vocab_size:
                raise RequestError(
                    f"{name}: token id {token} is outside the vocabulary [0, {vocab_size})"
                )
    return max_tokens
