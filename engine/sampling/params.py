"""How a request wants to be sampled. The fields are vLLM's, and are checked as they are set."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MAX_LOGPROBS = 20
_COLDEST = 1e-5

Phrase = Annotated[str, Field(min_length=1, max_length=1024)]


class StructuredOutputs(BaseModel):
    model_config = ConfigDict(extra="forbid", populate_by_name=True)

    choice: list[str] | None = Field(None, min_length=1)
    regex: str | None = None
    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None

    @model_validator(mode="after")
    def _has_one_kind(self) -> "StructuredOutputs":
        kinds = (self.choice, self.regex, self.json_schema, self.json_object or None)
        if sum(kind is not None for kind in kinds) != 1:
            raise ValueError("give exactly one of choice, regex, json and json_object")
        return self


class SamplingParams(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_tokens: int | None = Field(default=16, ge=1)  # None: as many as fit
    min_tokens: int = Field(default=0, ge=0)
    temperature: float = Field(default=1.0, ge=0, le=100)
    top_k: int = Field(default=0, ge=-1)
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = None
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    stop: list[Phrase] = Field(default=[], max_length=64)
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    bad_words: list[Phrase] = Field(default=[], max_length=1024)
    allowed_token_ids: list[int] | None = Field(default=None, min_length=1)
    structured_outputs: StructuredOutputs | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _COLDEST

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def reads_history(self) -> bool:
        """Whether sampling needs the request's latest ids on the host."""
        return self.has_penalties or bool(self.bad_words or self.structured_outputs)
