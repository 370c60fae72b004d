"""Outputs as OpenAI's JSON: whole, or in chunks."""

import itertools
import time
from collections import Counter
from typing import Any

from tokensan.engine.scheduling.request import Output, Request
from tokensan.engine.server.bodies import Body
from tokensan.engine.tokenizer import Tokenizer

Json = dict[str, Any]

_ERROR_TYPES = {404: "NotFoundError", 429: "RateLimitError", 500: "InternalServerError"}


def error_json(status: int, message: str, request_id: str | None = None) -> Json:
    kind = _ERROR_TYPES.get(min(status, 500), "BadRequestError")
    error = {"message": message, "type": kind, "param": None, "code": status}
    return {"error": error if request_id is None else {**error, "request_id": request_id}}


class CompletionReply:
    prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: Body, request_id: str, model: str, tokenizer: Tokenizer) -> None:
        self.body = body
        self.id = f"{self.prefix}-{request_id}"
        self._head = {
            "id": self.id,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._tokenizer = tokenizer
        self._offsets: Counter[int] = Counter()

    def of(self, outputs: dict[int, Output], usage_of: list[Request] | None = None) -> Json:
        choices = [self._choice(index, output) for index, output in outputs.items()]
        return {**self._head, "choices": choices, "usage": usage_of and self._usage(usage_of)}

    def _choice(self, index: int, output: Output) -> Json:
        wants_logprobs = output.request.params.logprobs is not None
        return {
            "index": index,
            **self._content(index, output.text),
            "logprobs": self._logprobs(index, output) if wants_logprobs else None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            "token_ids": output.token_ids if self.body.return_token_ids else None,
        }

    def _usage(self, requests: list[Request]) -> Json:
        distinct = requests[:: self.body.n]
        prompt = sum(len(request.prompt) for request in distinct)
        generated = sum(request.num_generated for request in requests)
        accepted = sum(request.num_accepted for request in requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.num_cached for each in distinct)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(each.num_drafted for each in requests) - accepted,
            },
        }

    def _text(self, token: int) -> str:
        return self._tokenizer.decode([token])

    def _content(self, index: int, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, output: Output) -> Json:
        tokens = [self._text(token) for token in output.token_ids]
        *offsets, self._offsets[index] = itertools.accumulate(
            map(len, tokens), initial=self._offsets[index]
        )
        return {
            "tokens": tokens,
            "text_offset": offsets,
            "token_logprobs": [entry.chosen for entry in output.logprobs],
            "top_logprobs": [
                {self._text(other): value for other, value in entry.top} | {token: entry.chosen}
                for token, entry in zip(tokens, output.logprobs, strict=True)
            ],
        }


class ChatReply(CompletionReply):
    prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, text: str) -> Json:
        # Clients join up the strings of all deltas, so only the first has the role.
        role = {} if index in self._offsets else {"role": "assistant"}
        self._offsets[index] += len(text)
        return {"delta" if self.body.stream else "message": {**role, "content": text}}

    def _logprobs(self, index: int, output: Output) -> Json:
        return {
            "content": [
                self._entry(token, entry.chosen)
                | {"top_logprobs": [self._entry(*other) for other in entry.top]}
                for token, entry in zip(output.token_ids, output.logprobs, strict=True)
            ]
        }

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._text(token)
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}
