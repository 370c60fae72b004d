"""Finds the records in text, whatever a log has put around them."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, TextIO

from tokensan.tracer import codec
from tokensan.tracer.read.entry import Entry, entry_of, read_quickly
from tokensan.tracer.read.schema import TraceError, conform, is_record, is_shallow

MAX_LINE_LENGTH = 16 << 20  # room for a recorded prompt of two million tokens
_MAX_FALSE_STARTS = 32  # in one line, which keeps the search linear
_OBJECT_START = re.compile(r'\{\s*"')
_PART_OF_A_RECORD = re.compile(r'\{\s*"v"|"(engine_request_id|run_id)\\?"\s*:|^\s*\{"?v?$')
# Where Docker, journald and log shippers put the line that they wrap.
_ENVELOPE_FIELDS = ("log", "message", "MESSAGE", "msg", "textPayload", "jsonPayload", "line")
_MAX_ENVELOPES = 8  # one inside another

Found = tuple[list[Entry], bool]  # the records, and whether there are also the remains of one


def numbered_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """An object indented over many lines, as by `jq`, is one line."""
    block: list[str] = []
    start = size = 0
    indent = ""
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_LENGTH + 1), ""), 1):
        if block:
            closes = line.startswith(indent + "}")
            inside = line.startswith((indent + " ", indent + "\t")) and size <= MAX_LINE_LENGTH
            if closes or inside:
                block.append(line)
                size += len(line)
            if inside:
                continue
            yield start, "".join(block)
            block = []
            if closes:
                continue
        if len(line) < 20 and line.strip() == "{":
            block, start, size, indent = [line], number, 0, line[: line.index("{")]
        else:
            yield number, line
    if block:
        yield start, "".join(block)


def search(line: str, mistyped: Counter[str], room: int = _MAX_ENVELOPES) -> Found:
    """Adds to `mistyped` the fields that it had to null. Raises TraceError."""
    if entry := read_quickly(line):
        return [entry], False
    if len(line) > MAX_LINE_LENGTH:
        raise TraceError(
            f"the line is longer than {MAX_LINE_LENGTH >> 20} MiB, the limit for one record; "
            "remove it, or check that this is a trace"
        )
    start = line.find("{")
    if start < 0:
        return [], '"' in line and bool(_PART_OF_A_RECORD.search(line))
    prefix, rest = line[:start], line[start:]
    damaged = '"' in prefix and bool(_PART_OF_A_RECORD.search(prefix))
    if prefix and (entry := read_quickly(rest)):
        return [entry], damaged
    try:
        value = codec.decode(rest)
    except (ValueError, RecursionError):
        value = None
    if value and is_shallow(value):
        entries, broken = _unwrap(value, mistyped, room)
        if entries:
            return entries, damaged or broken
        if "\0" not in line:
            return [], broken or bool(_PART_OF_A_RECORD.search(line))
    return _search_closely(line.replace("\0", ""), mistyped, room)


def _search_closely(line: str, mistyped: Counter[str], room: int) -> Found:
    """For braces in a log's prefix, text after a record, and records run together."""
    entries: list[Entry] = []
    leftovers = []
    damaged = False
    used = at = false_starts = 0
    while false_starts < _MAX_FALSE_STARTS and (match := _OBJECT_START.search(line, at)):
        try:
            value, at = codec.LENIENT.raw_decode(line, match.start())
        except (ValueError, RecursionError):
            at, false_starts = match.end(), false_starts + 1
            continue
        if not is_shallow(value):
            continue
        found, broken = _unwrap(value, mistyped, room)
        damaged |= broken
        if found:
            entries += found
            leftovers.append(line[used : match.start()])
            used = at
    leftovers.append(line[used:])
    return entries, damaged or any(map(_PART_OF_A_RECORD.search, leftovers))


def _unwrap(value: Any, mistyped: Counter[str], room: int) -> Found:
    if is_record(value):
        if names := conform(value):
            mistyped.update(names)
        return [entry_of(value)], False
    for inner in map(value.get, _ENVELOPE_FIELDS if room else ()):
        if isinstance(inner, dict):
            return _unwrap(inner, mistyped, room - 1)
        if isinstance(inner, str) and "{" in inner:
            return search(inner, mistyped, room - 1)
    return [], False
