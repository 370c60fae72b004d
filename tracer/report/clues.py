"""Observations that hold whatever the cause: what the value looks like, and where it stood."""

import struct
from collections.abc import Iterator

from tokensan.tracer.read.incidents import Incident
from tokensan.tracer.records import OF_LOGITS, Action, Event
from tokensan.tracer.report.facts import Facts
from tokensan.tracer.text import printable

# The magnitudes of probabilities, logits and activations. Small integers read as far less.
_PLAUSIBLE_FLOATS = (1e-6, 1e5)
_NOT_NUMBERS = {0x7F800000: "+inf", 0xFF800000: "-inf", 0x7FC00000: "NaN", 0xFFC00000: "NaN"}
_NEUTRAL_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
_SAMPLER = (Event.RECOVERED, Event.SAMPLER_OUTPUT)


def clues(incident: Incident) -> list[str]:
    """Return what the value and its row suggest, in sentences that are safe to print."""
    facts = Facts(incident)
    if facts.value is None or not facts.is_out_of_range:
        return []
    return [*_of_the_bits(facts, facts.value), *_of_the_row(facts), *_of_its_readers(facts)]


def _of_the_bits(facts: Facts, value: int) -> Iterator[str]:
    if not -(2**63) <= value < 2**64:
        return
    wraps, low = divmod(value, 2**32)
    if wraps and facts.bound is not None and low < facts.bound:
        # The remainder is a valid id, so it is not spelled out.
        yield f"{value} is {wraps} * 2^32 plus a valid id, which a cast to int32 would hide"
    elif -(2**31) <= value < 2**32 and (number := _as_float32(low)):
        yield f"its bits, {low:#010x}, read as the float32 {number}: floats may have lain here"


def _as_float32(bits: int) -> str | None:
    (number,) = struct.unpack("<f", bits.to_bytes(4, "little"))
    smallest, largest = _PLAUSIBLE_FLOATS
    return f"{number:.4g}" if smallest <= abs(number) <= largest else _NOT_NUMBERS.get(bits)


def _of_the_row(facts: Facts) -> Iterator[str]:
    incident = facts.incident
    from_broken_row = incident.cause in OF_LOGITS
    if from_broken_row and incident.origin in _SAMPLER and facts.value == facts.bound:
        known = " (PYSEC-2026-3542)" if incident.origin == Event.RECOVERED else ""
        yield f"a sampler with no valid probability can return the vocabulary's size{known}"
    if not facts.is_first_in_row:
        return
    if facts.value == -1:
        yield "-1 is padding only after a token; first in a live row, it means that none was chosen"
    elif incident.origin in (Event.SAMPLER_OUTPUT, Event.STEP_OUTPUT, Event.ASYNC_OUTPUT):
        yield "it is first in its row: filtering it out would leave the request with no token"


def _of_its_readers(facts: Facts) -> Iterator[str]:
    count = facts.hop(Event.ASYNC_OUTPUT).get("num_sampled_ids")
    row = facts.sampled_row
    if isinstance(count, int) and facts.value in row and count > row.index(facts.value):
        yield (
            f"readers disagree on this row: {printable(count)} of its ids are not -1, "
            f"and its valid prefix has {row.index(facts.value)}"
        )
    if facts.first.get("action") != Action.OBSERVED or facts.is_only_a_draft:
        return
    readers = [
        name for name, off in _NEUTRAL_PENALTIES.items() if facts.number(name) not in (None, off)
    ]
    readers += ["logprobs"] * (facts.number("logprobs") is not None)
    if readers:
        yield f"the request's {' and '.join(readers)} also index by its ids, and may fail first"
