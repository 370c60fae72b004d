"""Judges what a guarded engine did by the four promises. It knows no engine.

1. Never the outage: the engine lives, and answers.
2. A success is right: it holds what the request gets alone on the stock engine, with no fault.
3. Harm ends with its request: no neighbour and no later request fails or changes.
4. The report is true: each fault is one incident, whose outcome is what the client got.
"""

from dataclasses import dataclass
from typing import NamedTuple

import pytest

OK, FAILED, LEFT, HUNG = "ok", "failed", "left", "hung"
NO_INCIDENT = None


class Sample(NamedTuple):
    end: str
    tokens: list[int]
    numbers: list[float]  # logprobs or an embedding: random weights often hide harm in the tokens


class Broken(NamedTuple):
    promise: int
    wave: str
    what: str


@dataclass(frozen=True)
class Expected:
    """What one kind of fault must come to."""

    outcomes: tuple[str | None, ...]
    causes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Served:
    """One request of a wave. It has a sample for each of its `n`."""

    request_id: str
    samples: list[Sample]
    right: list[Sample]
    fault: Expected | None = None


def harm(wave, served, tolerance):
    """The broken promises that the clients of a wave can see."""
    for each in served:
        for got, right in zip(each.samples, each.right, strict=False):
            if got.end == HUNG:
                yield Broken(1, wave, f"{each.request_id} never ended")
            elif got.end == FAILED and each.fault is None:
                yield Broken(3, wave, f"{each.request_id} failed")
            elif not _agrees(got, right, tolerance):
                yield Broken(2 if each.fault else 3, wave, f"{each.request_id}: {got}, not {right}")


def untruths(waves, incidents):
    """The broken promises of the report. `waves` maps each wave's name to what it served."""
    unexplained = list(incidents)
    for wave, served in waves.items():
        for each in served:
            own = [one for one in incidents if each.request_id in (one["request_id"] or "")]
            unexplained = [one for one in unexplained if one not in own]
            if what := _untruth(each, own):
                yield Broken(4, wave, f"{each.request_id}: {what}")
    for incident in unexplained:
        yield Broken(4, "", f"an incident of no client: {incident['cause']}")


def _agrees(got, right, tolerance):
    """A request that failed or left may stop early, but what it got must be right too."""
    if got.end != OK:
        return got.tokens == right.tokens[: len(got.tokens)]
    return got.tokens == right.tokens and got.numbers == pytest.approx(right.numbers, abs=tolerance)


def _untruth(served, incidents):
    fault = served.fault or Expected((NO_INCIDENT,))
    outcomes = [each["outcome"] for each in incidents]
    failures = sum(sample.end == FAILED for sample in served.samples)
    if outcomes.count("request_failed") != failures:
        return f"{failures} of its samples failed, and the report says {outcomes}"
    if len(outcomes) > len(served.samples) or set(outcomes or [NO_INCIDENT]) - set(fault.outcomes):
        return f"the outcomes are {outcomes}, not one of {fault.outcomes}"
    if wrong := {each["cause"] for each in incidents} - set(fault.causes):
        return f"the cause is {wrong}, not {fault.causes}"
    return None
