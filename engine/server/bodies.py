"""The bodies of OpenAI's two generation calls, with vLLM's further fields."""

import json
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from tokensan.engine.errors import RequestError
from tokensan.engine.sampling.params import SamplingParams

MAX_CHOICES = 128
# Clients send these unasked. At these values they change nothing; at others they are refused.
_IDLE = {"echo": False, "best_of": 1, "suffix": "", "tools": [], "tool_choice": "none"}
_IGNORED = ("user", "metadata", "store")

Model = TypeVar("Model", bound=BaseModel)


class StreamOptions(BaseModel):
    include_usage: bool = False


class Schema(BaseModel):
    body: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: str
    content: str | list[TextPart]

    def as_text(self) -> dict[str, str]:
        parts = self.content
        content = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
        return {"role": self.role, "content": content}


class Body(BaseModel, extra="allow"):
    """Fields that are not named here are sampling parameters."""

    model: str | None = None
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    request_id: str | None = Field(default=None, max_length=256)
    return_token_ids: bool = False

    def params(self, **defaults: Any) -> SamplingParams:
        fields = defaults | {
            name: value
            for name, value in (self.model_extra or {}).items()
            if name not in _IGNORED and _IDLE.get(name) != value
        }
        if (wanted := self.response_format) is not None and wanted.type != "text":
            if "structured_outputs" in fields:
                raise RequestError("give response_format or structured_outputs, not both")
            if wanted.type == "json_schema" and wanted.json_schema is None:
                raise RequestError("response_format: json_schema is missing")
            schema = wanted.json_schema.body if wanted.json_schema else {"type": "object"}
            fields["structured_outputs"] = {"json": schema}
        return validate(SamplingParams, fields)


class CompletionBody(Body):
    prompt: Any

    def prompts(self) -> list[str | list[int]]:
        prompts = [self.prompt] if _is_prompt(self.prompt) else self.prompt
        if not isinstance(prompts, list) or not all(map(_is_prompt, prompts)):
            raise RequestError("prompt: give text, a list of token ids, or a list of either")
        if len(prompts) * self.n > MAX_CHOICES:
            raise RequestError(f"prompts times n is over {MAX_CHOICES}")
        return prompts


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def params(self, **defaults: Any) -> SamplingParams:
        logprobs = self.top_logprobs if self.logprobs else None
        return super().params(max_tokens=self.max_completion_tokens, logprobs=logprobs)


def parse(kind: type[Model], raw: bytes) -> Model:
    try:
        fields = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the body is not a JSON object")
    return validate(kind, {name: value for name, value in fields.items() if value is not None})


def validate(kind: type[Model], fields: dict[str, Any]) -> Model:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, problem['loc']))}: "
            + ("not supported" if problem["type"] == "extra_forbidden" else problem["msg"])
            for problem in error.errors()[:3]
        )
        raise RequestError("; ".join(problems)) from None


def _is_prompt(value: Any) -> bool:
    is_ids = isinstance(value, list) and all(type(item) is int for item in value)
    return is_ids or isinstance(value, str)
