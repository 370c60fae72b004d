"""Judges a run by what its clients got and by what `tokensan explain` says of its trace."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.faults.models import is_about_the_overflow
from tests.support.traces import explain

FAILS, GOES_ON, RAISES = "fails alone", "goes on", "raises at the call"
BITS_OF_A_FLOAT = 1061800448
CHECKS = ("detected", "request", "origin", "cause", "contained")


@dataclass(frozen=True)
class Kind:
    """One way to provoke a kind of fault, and the right result."""

    number: int
    name: str
    origin: str
    cause: str
    fate: str


class Scene(NamedTuple):
    """How a kind is provoked on a real engine."""

    faulty: dict
    options: dict  # of the engine
    sound: dict | None = None  # the request without its fault; None if it has no right answer
    mistake: dict = {}  # noqa: RUF012  further options, which bring the fault
    needs_history: bool = False  # an earlier request must have been served
    is_first: bool = False  # in its batch


@dataclass
class Answer:
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | int | None = None


NO_RIGHT_ANSWER = Answer(finish_reason="error")


@dataclass
class Played:
    """A victim's run beside greedy bystanders."""

    victim: Answer = field(default_factory=Answer)
    bystanders: list[list[int]] = field(default_factory=list)
    blocks_in_use: int = 0
    crash: str | None = None  # the exception that ended the engine


@dataclass
class Score:
    kind: Kind
    where: str
    unguarded: str | None  # None if no harm was done, in which case the row proves nothing
    checks: dict[str, bool]
    report: str

    @property
    def misses(self):
        missed = [name for name in CHECKS if not self.checks[name]]
        return missed + ["provoked"] * (self.unguarded is None)


@dataclass
class LookAlike:
    name: str
    where: str
    occurrences: int
    false_alarms: int


def symptom(played, clean):
    """`clean` is the same traffic on a sound engine."""
    victim = played.victim
    if played.crash:
        return f"engine dies: {played.crash}"
    if victim.finish_reason is None:
        return "request hangs"
    if victim.finish_reason != "error" and clean.victim.finish_reason == "error":
        return "junk, no error"
    return None


def score_scene(kind, where, scene, play, vocab_size):
    """`play(policy, request, **options)` gives what was `Played` and the records of the trace."""
    faulty, options, sound, mistake, *_ = scene
    clean, _ = play(None, sound, **options)
    unguarded, _ = play(None, faulty, **options, **mistake)
    played, records = play("drop", faulty, **options, **mistake)
    vocab_size = options.get("vocab", vocab_size)
    is_junk = unguarded.victim.finish_reason != "error" and unguarded.victim != clean.victim
    return judge(
        kind,
        where,
        records,
        unguarded=symptom(unguarded, clean) or ("junk, no error" if is_junk else None),
        contained=is_contained(played, clean, kind.fate, vocab_size=vocab_size, greedy=True),
        is_victim=lambda incident: incident["request_id"] in faulty.values(),
    )


def is_contained(played, clean, fate, *, vocab_size, greedy):
    victim = played.victim
    if played.crash or played.blocks_in_use or played.bystanders != clean.bystanders:
        return False
    if not all(0 <= token < vocab_size for token in victim.token_ids):
        return False
    if fate == FAILS:
        # The engine's own checks give other reasons, and earn the guard nothing.
        return victim.finish_reason == "error" and str(victim.stop_reason).startswith("tokensan")
    is_right = victim.token_ids == clean.victim.token_ids or not greedy
    return victim.finish_reason in ("length", "stop") and is_right


def report_of(records):
    """`explain --json`. A trace in which no probe attached, or one broke, shows nothing."""
    events = {record["event"] for record in records}
    assert "probes_attached" in events and "probe_error" not in events, explain(records).stdout
    records = [record for record in records if not is_about_the_overflow(record)]
    return json.loads(explain(records, "--json").stdout)


def judge(kind, where, records, *, unguarded, contained, is_victim):
    incidents = report_of(records)["incidents"]
    checks = {
        "detected": bool(incidents),
        "request": len(incidents) == 1 and is_victim(incidents[0]),
        "origin": {incident["origin"] for incident in incidents} == {kind.origin},
        "cause": {incident["cause"] for incident in incidents} == {kind.cause},
        "contained": contained,
    }
    return Score(kind, where, unguarded, checks, explain(records).stdout)


def count_alarms(name, where, occurrences, records):
    return LookAlike(name, where, occurrences, len(report_of(records)["incidents"]))
