"""What an incident's records say, in the terms that its diagnosis needs. Strings are printable."""

import re
from typing import NamedTuple

from tokensan.tracer import codec
from tokensan.tracer.parameters import masks_at
from tokensan.tracer.read.incidents import Incident, is_out_of_range
from tokensan.tracer.records import OF_LOGITS, Cause, Event, Record
from tokensan.tracer.report.setup import Setup
from tokensan.tracer.text import printable

_LIBRARY_PATH = re.compile(r"^.*/(?:site|dist)-packages/")
_MAX_NAMES = 12
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class Diagnosis(NamedTuple):
    sentence: str
    advice: list[str]


class Facts:
    def __init__(self, incident: Incident) -> None:
        self.incident = incident
        self.first = incident.first
        self.setup = Setup(incident.setup)
        self.is_call = incident.request_id is None
        self.is_crash = incident.origin == Event.CRASH
        # The fault lies in something that requests share, and not in one request's ids.
        self.is_shared = incident.cause in (Cause.BROKEN_WEIGHT, Cause.KV_MISMATCH)
        self.request: Record = incident.request or {}
        parameters = self.request.get("parameters") or {}
        self.parameters: Record = {name: _as_number(value) for name, value in parameters.items()}
        self.constraints = [printable(name) for name in self.request.get("constraints") or ()]
        # The hop that named the cause, which need not be the origin.
        self.witness = next(
            (hop for hop in incident.hops if hop.get("cause") == incident.cause), self.first
        )
        if self.witness.get("value") is None and incident.cause not in OF_LOGITS:
            self.witness = self.first
        self.value: int | None = incident.value
        self.bound: int | None = self.first.get("bound")

    def hop(self, *events: str) -> Record:
        """Return the first hop at one of `events`, or an empty record."""
        return next((hop for hop in self.incident.hops if hop["event"] in events), {})

    def text(self, name: str) -> str:
        """Return one of the origin's fields, or an empty string."""
        return "" if self.first.get(name) is None else printable(self.first[name])

    def number(self, name: str) -> float | None:
        """Return one of the request's sampling parameters, if it is a number."""
        value = self.parameters.get(name)
        return value if isinstance(value, int | float) else None

    @property
    def what_was_broken(self) -> str:
        if self.incident.origin == Event.HIDDEN_STATES:
            return "the hidden states"
        return "the result" if self.first.get("site") == Event.RESULT else "the logits"

    @property
    def not_a_number(self) -> str:
        """What the broken row held, as far as that is recorded."""
        largest = self.hop(Event.LOGITS).get("logits_max")
        return {"nan": "NaN", "inf": "+inf"}.get(largest or "", "NaN or +inf")

    @property
    def at_position(self) -> str:
        position = self.witness.get("position")
        if position is None:
            return ""
        kind = (
            "flat index"
            if self.is_call and self.first["event"] != Event.LOGITS
            else "output position"
        )
        return f" at {kind} {printable(position)}"

    @property
    def masks(self) -> list[str]:
        """The request's settings that can rule tokens out."""
        names = masks_at(
            self.constraints[:_MAX_NAMES], self.parameters, self.witness.get("position")
        )
        least = f"min_tokens={printable(self.number('min_tokens'))}"
        return [least if name == "min_tokens" else name for name in names]

    @property
    def sampled_row(self) -> list[object]:
        """The sampled row, as far as it is recorded. Valid ids are null."""
        for hop in self.incident.hops:
            for name in ("sampled_token_ids", "sampled_token_ids_head"):
                row = hop.get(name)
                if isinstance(row, list) and row:
                    return row[0] if isinstance(row[0], list) else row
        return []

    @property
    def is_first_in_row(self) -> bool:
        return self.value is not None and self.sampled_row[:1] == [self.value]

    @property
    def is_later_in_row(self) -> bool:
        row = self.sampled_row
        return self.value is not None and not self.is_first_in_row and self.value in row

    @property
    def is_only_a_draft(self) -> bool:
        """Whether no delivered token depends on the id."""
        return bool(self.incident.hops) and all(map(_is_draft, self.incident.hops))

    @property
    def is_only_a_penalty(self) -> bool:
        """Whether the id did no more than pick a logit to penalise."""
        events = {hop["event"] for hop in self.incident.hops}
        return events == {Event.PENALTIES} and self.incident.cause != Cause.CALLER_SUPPLIED

    @property
    def is_out_of_range(self) -> bool:
        return self.value is not None and is_out_of_range(self.first)

    @property
    def module(self) -> str | None:
        name = self.first.get("module") or self.hop(Event.EMBEDDING).get("module")
        return printable(name) if name else None

    @property
    def stack(self) -> list[str]:
        """The stack of the origin's probe, innermost last."""
        return [short_frame(frame) for frame in (self.first.get("stack") or ())[-_MAX_NAMES:]]

    @property
    def caller(self) -> str | None:
        """The line of the user's program that made the call."""
        caller = self.hop(Event.EMBEDDING).get("caller") or self.first.get("caller")
        if caller:
            return short_frame(caller)
        frames = [str(frame) for frame in self.first.get("stack") or ()]
        own = [frame for frame in frames if not _LIBRARY_PATH.match(frame)] or frames
        return short_frame(own[-1]) if own else None


def _as_number(value: object) -> object:
    """Turn a parameter back into a number, if a log store made it text."""
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return codec.decode(value)
    return value


def _is_draft(hop: Record) -> bool:
    at_a_draft_site = hop["event"] in (Event.DRAFT_OUTPUT, Event.ASYNC_DRAFTS)
    return at_a_draft_site or hop.get("model_role") == "drafter" or hop.get("slot") == "draft"


def short_frame(frame: object) -> str:
    """Return a stack line, with a library's file shortened to its import path."""
    return printable(_LIBRARY_PATH.sub("", str(frame)), 400)
