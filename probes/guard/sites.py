"""What an adapter tells the guard (where it looks, and whose ids are there), and the answer."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from tokensan.tracer.policies import Stake
from tokensan.tracer.records import Action, Cause, Name

_BLAME = "; the request itself causes this, by its "


class Role(IntEnum):
    """What the ids at a site are to the engine, in the order in which a step reaches them."""

    PROMPT = 1  # a new request's prompt, or the ids in its parameters
    PENALTY = 2  # they only pick the logits to penalise
    HISTORY = 3  # a request's earlier output, on the host
    INPUT = 4  # about to enter a model, or one of its tables
    CANDIDATE = 5  # the sampler may yet pick them, as it may a recovered token
    SAMPLED = 6
    NEXT_TOKEN = 7  # the token that each request goes on from
    DRAFT = 8
    HIDDEN = 9  # no ids: the model's hidden states
    RESULT = 10  # no ids: numbers that go to the client, such as an embedding


class Index(Name):
    """What the values at a site index."""

    TOKEN = "token"
    POSITION = "position"
    LABEL = "label"
    OTHER = "other"


class Table(NamedTuple):
    """An embedding table."""

    name: str | None = None
    stored_rows: int = 0  # more than the bound where the vocabulary is padded


class Site(NamedTuple):
    """A place where ids are checked. Its role and its index decide what a bad one costs."""

    event: str  # its name in the trace, and nothing more
    function: str  # where the probe sits
    drafter: bool = False  # its ids decide only the acceptance rate, and it runs after the output
    table: Table | None = None
    role: Role | None = None  # by default, that of the check which is made there
    index: Index = Index.TOKEN  # type: ignore[assignment]  # hides `tuple.index`


@dataclass(frozen=True)
class Request:
    """What the engine knows of a request. It is asked for only on a fault."""

    client_id: str
    prompt: Sequence[int] = ()
    prompt_length: int = 0
    multimodal: bool = False
    details: Callable[[], dict[str, Any]] = dict  # the fields of its `faulty_request` record
    without_markers: Callable[[], Iterable[int]] | None = None  # the ids of a multimodal prompt
    is_internal: bool = False  # the guard's own, of which nothing is recorded


@dataclass(frozen=True)
class Batch:
    """A step's requests by row. Give it copies: findings may be read some steps later."""

    request_ids: Sequence[str] = ()
    drafts: Mapping[str, Sized] = field(default_factory=dict)  # scheduled for each request
    discarded: Sequence[Any] | None = None  # true for rows whose sampled id nobody will read

    def is_discarded(self, row: int) -> bool:
        rows = self.discarded
        return rows is not None and 0 <= row < len(rows) and bool(rows[row])


class Stamp(NamedTuple):
    """A scheduler's promise to act on a step's verdicts. It gives all ranks the same policy."""

    number: int
    policy: str
    side_channel: str | None = None  # where ranks that return no output send their verdicts


class Verdict(NamedTuple):
    """What a worker did about one finding, for the scheduler to act on."""

    step: int | None
    request_id: str | None  # the engine's
    client_id: str | None
    action: Action
    stake: Stake
    column: int  # in the sampled row; 0 at other sites
    position: int | None  # in the request's output; negative inside its prompt
    value: int | None  # None for a valid id from a broken logits row
    bound: int
    cause: Cause
    site: str
    origin: str
    taints_cache: bool  # the request's KV may not be what its ids say
    replaced_input: bool = False  # the KV from `position` on was computed from a substitute
    id_reuse: int = 0  # how many earlier faulty requests of this process had the same id
    blames: str = ""  # the caller's own parameters that made the fault, if they did
    prompt_key: int = 0  # equal for the retries of one call
    had_drafts: bool = False  # its step verified drafts of this request
    saw_nan: bool = False  # the model may have made a NaN or an infinity, whatever the cause says
    spoils_step: bool = False  # the step that verifies this draft must be computed again
    is_internal: bool = False

    @property
    def is_of_a_draft(self) -> bool:
        return self.stake is Stake.DRAFT

    @property
    def needs_quarantine(self) -> bool:
        """Whether the KV that its step wrote for the request must reach no other request."""
        return self.taints_cache and self.action is not Action.OBSERVED

    def identity(self) -> dict[str, Any]:
        """Return the fields that tie a record to this verdict's incident."""
        return {
            "request_id": self.client_id,
            "engine_request_id": self.request_id,
            "step": self.step,
            "cause": self.cause,
            **({"id_reuse": self.id_reuse} if self.id_reuse else {}),
        }

    def describe(self) -> str:
        if self.stake is Stake.RESULT:
            what = "the result is not finite"
        elif self.value is None or 0 <= self.value < self.bound:
            what = "a token was sampled from a broken logits row"
        else:
            noun = "position" if self.cause is Cause.POSITION_OVERFLOW else "token id"
            what = f"{noun} {self.value} is outside [0, {self.bound})"
        owner = "" if self.client_id is None else f" of request {self.client_id!r}"
        text = f"{what} at {self.site}{owner} (cause {self.cause}, origin {self.origin})"
        return f"{text}{_BLAME}{self.blames}" if self.blames else text


def blamed_parameters(reason: str) -> list[str]:
    """Return the caller's own parameters that a failed request's `reason` blames, if any."""
    match = re.search(rf"\){_BLAME}([\w, ]+)\Z", reason)
    return match[1].split(", ") if match else []
