"""What an adapter tells the guard: where it looks, and whose ids are there."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from tokensan.tracer.records import Name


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
    STATE = 11  # no ids: the weights or the KV that a request is computed from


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


class Batch(NamedTuple):
    """A step's requests by row. Give it copies: findings may be read some steps later."""

    request_ids: Sequence[str] = ()
    drafts: Mapping[str, Sized] = {}  # scheduled for each request
    discarded: Sequence[Any] | None = None  # true for rows whose sampled id nobody will read

    def is_discarded(self, row: int) -> bool:
        rows = self.discarded
        return rows is not None and 0 <= row < len(rows) and bool(rows[row])
