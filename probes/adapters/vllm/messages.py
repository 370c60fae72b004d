"""How the guard's two halves talk, on the objects that vLLM already sends between them.

The scheduler stamps each step with its number and policy, so that all ranks switch together. The
stamp is also a promise to act on verdicts: a worker that sees none only observes.
"""

import sys
from typing import Any, NamedTuple

from tokensan.probes.guard.sites import Verdict

_STAMP = "tokensan_stamp"
# The one field of a worker's output that is a free dictionary in every version. No request id is
# a tuple.
_VERDICTS = ("tokensan",)


class Stamp(NamedTuple):
    step: int
    policy: str
    side_channel: str | None  # for ranks whose output vLLM discards
    traceparents: dict[str, str]  # of the step's new requests
    tokenizer_size: int = sys.maxsize


def put_stamp(scheduler_output: Any, stamp: Stamp) -> None:
    # A plain tuple, which a worker without tokensan can still unpickle.
    setattr(scheduler_output, _STAMP, tuple(stamp))


def read_stamp(scheduler_output: Any) -> Stamp | None:
    fields = getattr(scheduler_output, _STAMP, None)
    return None if fields is None else Stamp(*fields)


def put_verdicts(runner_output: Any, verdicts: list[Verdict]) -> None:
    counts = runner_output.num_nans_in_logits or {}
    runner_output.num_nans_in_logits = {**counts, _VERDICTS: verdicts}


def take_verdicts(runner_output: Any) -> list[Verdict] | None:
    counts = runner_output.num_nans_in_logits
    verdicts: list[Verdict] | None = counts.pop(_VERDICTS, None) if counts else None
    return verdicts
