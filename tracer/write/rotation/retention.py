"""Chooses the records that outlive their file, so that no cause can crowd out another.

The first incident of every cause always stays. The causes share the remaining room evenly, and
each fills its part with its newest incidents, those marked `kept` first.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tokensan.tracer.records import ABOUT_THE_RUN, Cause, Event, Record, Severity
from tokensan.tracer.write.flood import incident_key, incidents_counted
from tokensan.tracer.write.processors import WITH_TEXT

_MAX_FIRSTS = 256  # causes are open-ended: the hook API adds to them
# These stay or go together, or a run would seem to have had no probes, or no end.
_OUTLINE_OF_A_RUN = (
    Event.RUN_START,
    Event.SERVER,
    Event.PROBES,
    Event.ENGINE_STOPPED,
    Event.RUN_END,
)
_WHAT_PROBES_SAY = ("run_id", "host", "adapter", "model", "mode", "attached", "missing")
_UNITS_AT_A_TIME = 200


class Choice(NamedTuple):
    lines: list[bytes]  # those to keep, in their old order
    deleted_records: int
    deleted_incidents: Counter[str]  # by cause


@dataclass(slots=True)
class _Unit:
    """Records that stay or go together, such as those of one incident."""

    kind: str
    lines: dict[int, bytes] = field(default_factory=dict)  # by their number
    size: int = 0
    cause: str = Cause.UNKNOWN.value
    is_marked: bool = False
    incidents: int = 0  # how many are lost with it


def choose(lines: Iterable[bytes], room: int, rest: Callable[[], None]) -> Choice:
    """Return about `room` bytes of `lines`, and count the others. `rest` is called now and then."""
    units, total = _units(lines)
    groups: defaultdict[tuple[str, str], list[_Unit]] = defaultdict(list)
    for unit in _resting(units, rest):
        groups[unit.kind, unit.cause].append(unit)
    firsts = [group for (kind, _), group in groups.items() if kind == Severity.FAULT]
    kept: dict[int, bytes] = {}
    for group in firsts[:_MAX_FIRSTS]:
        first = group.pop(0)
        fits = first.size <= room
        kept |= {n: line if fits else _without_text(line) for n, line in first.lines.items()}
        room -= sum(len(kept[number]) for number in first.lines)
    deleted: Counter[str] = Counter()
    for unit in _resting(_in_turns(groups.values(), rest), rest):
        if unit.size <= room:
            kept |= unit.lines
            room -= unit.size
        else:
            deleted[unit.cause] += unit.incidents
    return Choice([kept[number] for number in sorted(kept)], total - len(kept), deleted)


def _units(lines: Iterable[bytes]) -> tuple[list[_Unit], int]:
    """Return the units, oldest first, and the number of lines that are no mere repetition."""
    units: dict[Hashable, _Unit] = {}
    seen: set[Hashable] = set()
    total = 0
    for line in lines:
        record = _parsed(line)
        is_probes = record is not None and record["event"] == Event.PROBES
        content = repr([*map(record.get, _WHAT_PROBES_SAY)]) if record and is_probes else line
        if content in seen:
            continue
        seen.add(content)
        total += 1
        if record is not None:
            key, kind = _place_of(record)
            _add(units.setdefault(key or total, _Unit(kind)), total, line, record)
    return list(units.values()), total


def _parsed(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):  # a torn line
        return None
    is_whole = isinstance(record, dict) and "event" in record and line.endswith(b"\n")
    return record if is_whole else None


def _place_of(record: Record) -> tuple[Hashable, str]:
    """Return the key of a record's unit, or None if it stands alone, and that unit's kind."""
    event, run_id = str(record["event"]), str(record.get("run_id"))
    if event in _OUTLINE_OF_A_RUN:
        return run_id, "run"
    if event in ABOUT_THE_RUN:
        return None, event
    key = incident_key(record)
    return key and (run_id, key), Severity.NOTICE


def _add(unit: _Unit, number: int, line: bytes, record: Record) -> None:
    unit.lines[number] = line
    unit.size += len(line)
    unit.is_marked |= bool(record.get("kept"))
    if unit.cause == Cause.UNKNOWN and record.get("cause"):
        unit.cause = str(record["cause"])
    if record["event"] == Event.REPEATS:
        unit.incidents = incidents_counted(record)
    elif record["event"] not in ABOUT_THE_RUN and record.get("severity") == Severity.FAULT:
        unit.kind = Severity.FAULT
        # A request is counted by its outcome, since its records may lie in two files.
        unit.incidents |= record["event"] == Event.OUTCOME or record.get("call_id") is not None


def _in_turns(groups: Iterable[list[_Unit]], rest: Callable[[], None]) -> list[_Unit]:
    """Return the units in an order in which every group gets the same number of bytes."""
    turns = []
    for group in groups:
        used = 0
        for unit in _resting(sorted(group, key=lambda each: each.is_marked)[::-1], rest):
            used += unit.size
            turns.append((used, unit))
    return [unit for _, unit in sorted(turns, key=lambda turn: turn[0])]


def _resting(units: list[_Unit], rest: Callable[[], None]) -> Iterator[_Unit]:
    for number, unit in enumerate(units):
        if number % _UNITS_AT_A_TIME == 0:
            rest()
        yield unit


def _without_text(line: bytes) -> bytes:
    record = json.loads(line)
    return json.dumps(record | dict.fromkeys(WITH_TEXT & record.keys())).encode() + b"\n"
