"""What a scheduler and its workers tell each other of a step: its stamp, and its verdicts."""

import re
from typing import Any, NamedTuple

from tokensan.tracer.policies import Stake
from tokensan.tracer.records import Action, Cause

_BLAME = "; the request itself causes this, by its "


class Stamp(NamedTuple):
    """A scheduler's promise to act on a step's verdicts. It gives all ranks the same policy."""

    number: int
    policy: str
    side_channel: str | None = None  # where ranks that return no output send their verdicts


class Label(NamedTuple):
    """What the diagnosis tells people of a verdict. The guard passes it on, and never reads it."""

    site: str  # where the id was stopped
    origin: str  # where it was first seen
    cause: Cause = Cause.UNKNOWN
    blames: str = ""  # the caller's own parameters that made the fault, if they did


class Verdict(NamedTuple):
    """What a worker saw in one finding and did about it, for the scheduler to act on."""

    step: int | None
    request_id: str | None  # the engine's
    client_id: str | None
    id_reuse: int  # how many earlier faulty requests of this process had the same id
    action: Action
    stake: Stake
    site: str
    column: int  # in the sampled row; 0 at other sites
    position: int | None  # in the request's output; negative inside its prompt
    value: int | None  # None for a valid id from a broken logits row
    bound: int
    saw_nan: bool  # a NaN or an infinity that the model may have made
    taints_cache: bool  # the request's KV may not be what its ids say
    replaced_input: bool  # the KV from `position` on was computed from a substitute
    had_drafts: bool  # its step verified drafts of this request
    prompt_key: int  # equal for the retries of one call
    is_internal: bool
    label: Label
    spoils_step: bool = False  # the step that verifies this draft must be computed again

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
            "cause": self.label.cause,
            **({"id_reuse": self.id_reuse} if self.id_reuse else {}),
        }

    def describe(self) -> str:
        site, origin, cause, blames = self.label
        if self.stake is Stake.RESULT:
            what = "the result is not finite"
        elif self.stake is Stake.STATE:
            what = "the weights or the KV cache cannot give a right result"
        elif self.saw_nan:
            what = "the logits held NaN or +inf"
        elif self.value is None:
            what = "a token was sampled from a broken logits row"
        else:
            noun = "position" if cause is Cause.POSITION_OVERFLOW else "token id"
            what = f"{noun} {self.value} is outside [0, {self.bound})"
        owner = "" if self.client_id is None else f" of request {self.client_id!r}"
        text = f"{what} at {site}{owner} (cause {cause}, origin {origin})"
        return f"{text}{_BLAME}{blames}" if blames else text


def blamed_parameters(reason: str) -> list[str]:
    """Return the caller's own parameters that a failed request's `reason` blames, if any."""
    match = re.search(rf"\){_BLAME}([\w, ]+)\Z", reason)
    return match[1].split(", ") if match else []
