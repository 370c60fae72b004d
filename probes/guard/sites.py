"""What an adapter tells the guard: where it looks, and whose ids are there."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokensan.tracer.policies import Stake
from tokensan.tracer.records import Action, Cause


class Table(NamedTuple):
    """An embedding table."""

    name: str | None = None
    stored_rows: int = 0  # more than the bound where the vocabulary is padded
    positional: bool = False


class Site(NamedTuple):
    event: str
    function: str  # where the probe sits
    drafter: bool = False  # its ids decide only the acceptance rate, and it runs after the output
    table: Table | None = None
    stake: Stake | None = None  # what depends on its ids, where the finding does not tell


@dataclass(frozen=True)
class Request:
    client_id: str
    prompt: Sequence[int] = ()
    prompt_length: int = 0
    multimodal: bool = False
    # The fields of its `faulty_request` record. Called on a fault only.
    details: Callable[[], dict[str, Any]] = dict


@dataclass(frozen=True)
class Batch:
    """A step's requests by row. Findings may be read after the engine has reordered its own."""

    request_ids: Sequence[str] = ()
    drafts: Mapping[str, Sized] = field(default_factory=dict)  # scheduled for each request
    discarded: Sequence[Any] | None = None  # true for rows whose sampled id nobody will read

    def is_discarded(self, row: int) -> bool:
        rows = self.discarded
        return rows is not None and 0 <= row < len(rows) and bool(rows[row])


class Verdict(NamedTuple):
    """What a worker did about one finding, for the scheduler to act on."""

    step: int | None
    request_id: str | None  # the engine's
    client_id: str | None
    action: Action
    stake: Stake
    column: int  # in the sampled row; 0 at other sites
    position: int | None
    value: int | None
    bound: int
    cause: Cause
    site: str
    origin: str
    taints_cache: bool  # the request's KV may not be what its ids say

    def describe(self) -> str:
        if self.value is None or 0 <= self.value < self.bound:
            what = "a token was sampled from a broken logits row"
        else:
            noun = "position" if self.cause is Cause.POSITION_OVERFLOW else "token id"
            what = f"{noun} {self.value} is outside [0, {self.bound})"
        owner = "" if self.client_id is None else f" of request {self.client_id!r}"
        return f"{what} at {self.site}{owner} (cause {self.cause}, origin {self.origin})"
