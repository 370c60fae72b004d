"""How the guard's two halves talk, on the objects that vLLM already sends between them.

The scheduler stamps each step with its number and policy, so that all ranks switch together. The
stamp is also a promise to act on verdicts: a worker that sees none only observes.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokensan.probes import Stamp, Verdict
from tokensan.probes.diagnosis.audit.comparison import Result
from tokensan.probes.diagnosis.nan.conclusion import RankReport

_STAMP = "tokensan_stamp"
# The one field of a worker's output that is a free dictionary in every version. No request id is
# a tuple.
_ANSWERS = ("tokensan",)


class Envelope(NamedTuple):
    """What the scheduler sends with a step."""

    stamp: Stamp | None = None
    traceparents: Mapping[str, str] = {}  # of the step's new requests
    tokenizer_size: int = sys.maxsize  # only the scheduler has a tokenizer
    orders: tuple[Any, ...] = ()  # from the `OrderBook`
    route: str = ""  # a `Route`
    to_compare: Mapping[str, Any] = {}  # the blocks of each audit's recomputation that ends here


class Answer(NamedTuple):
    """What one rank says of a step. After its first, a rank answers only after a fault."""

    stage: int  # in the pipeline
    verdicts: list[Verdict]
    reports: Sequence[tuple[int, RankReport]] = ()  # on recomputations, by their numbers
    comparisons: Sequence[tuple[int, Result]] = ()  # of audits, likewise


def put_envelope(scheduler_output: Any, stamp: Stamp, *rest: Any) -> None:
    # Plain tuples, which a worker without tokensan can still unpickle.
    setattr(scheduler_output, _STAMP, (tuple(stamp), *rest))


def read_envelope(scheduler_output: Any) -> Envelope:
    fields = getattr(scheduler_output, _STAMP, None)
    return Envelope() if fields is None else Envelope(Stamp(*fields[0]), *fields[1:])


def read_stamp(scheduler_output: Any) -> Stamp | None:
    fields = getattr(scheduler_output, _STAMP, None)
    return None if fields is None else Stamp(*fields[0])


def put_answers(runner_output: Any, answers: list[Answer]) -> None:
    counts = runner_output.num_nans_in_logits or {}
    runner_output.num_nans_in_logits = {**counts, _ANSWERS: [*counts.get(_ANSWERS, ()), *answers]}


def take_answers(runner_output: Any) -> list[Answer]:
    counts = getattr(runner_output, "num_nans_in_logits", None)
    answers: list[Answer] = counts.pop(_ANSWERS, []) if counts else []
    return answers
