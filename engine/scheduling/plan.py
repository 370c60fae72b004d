"""What the scheduler and the runner tell each other about one step."""

from dataclasses import dataclass, field

from tokensan.engine.scheduling.request import Logprobs, Request


@dataclass
class Work:
    """One request's share of a step."""

    request: Request
    start: int  # too high by however many drafts the step in flight rejects
    num_tokens: int  # without drafts
    max_drafts: int
    samples: bool  # false for every chunk of a prompt but the last
    blocks: list[int]
    token_ids: list[int] | None  # all that it has so far, when it is new to the runner


@dataclass
class Plan:
    number: int
    work: list[Work]
    released: list[str]  # requests that ended or were preempted since the last plan


@dataclass
class Result:
    """What came of one `Work`."""

    end: int  # the positions before it have their final KV
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    num_drafts: int = 0
    top_logit: float = 0.0  # of the first row: says why there is no token, when there is none
