"""Finds the records in text, whatever a log has put around them."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, TextIO

from tokensan.tracer import codec
from tokensan.tracer.read.schema import conform, is_record, is_shallow
from tokensan.tracer.records import Record

MAX_LINE_LENGTH = 16 << 20  # room for a recorded prompt of two million tokens
_MAX_FALSE_STARTS = 32  # in one line, which keeps the search linear
_OBJECT_START = re.compile(r'\{\s*"')
_PART_OF_A_RECORD = re.compile(r'\{\s*"v"|"(engine_request_id|run_id)\\*"+\s*:|^\s*\{"?v?$')
# Where Docker, journald and log shippers put the line that they wrap.
_ENVELOPE_FIELDS = ("log", "message", "MESSAGE", "msg", "textPayload", "jsonPayload", "line")
_MAX_ENVELOPES = 8  # one inside another

Found = tuple[list[Record], bool]  # the records, and whether there are also the remains of one


def parse_line(line: bytes | str) -> Record | None:
    """Return the record in a line of a trace or log, if there is one.

    Raises TraceError for a newer format version.
    """
    records, _ = search(line if isinstance(line, str) else line.decode(errors="replace"), Counter())
    return records[0] if records else None


def numbered_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. An object indented over many lines, as by `jq`, is one."""
    block: list[str] = []
    start = size = 0
    indent = ""
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > MAX_LINE_LENGTH:
            while (rest := file.readline(MAX_LINE_LENGTH)) and not rest.endswith("\n"):
                pass  # one line counts once, however long it is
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
    """Find a line's records, and count the fields that had to be nulled. Raises TraceError."""
    if len(line) > MAX_LINE_LENGTH:
        return [], True
    start = line.find("{")
    if start < 0:
        return [], '"' in line and bool(_PART_OF_A_RECORD.search(line))
    prefix, rest = line[:start], line[start:]
    damaged = '"' in prefix and bool(_PART_OF_A_RECORD.search(prefix))
    try:
        value = codec.decode(rest)
    except (ValueError, RecursionError):
        value = None
    if value and is_shallow(value):
        records, broken = _unwrap(value, mistyped, room)
        if records:
            return records, damaged or broken
        if "\0" not in line:
            return [], broken or bool(_PART_OF_A_RECORD.search(line))
    return _search_closely(line.replace("\0", ""), mistyped, room)


def _search_closely(line: str, mistyped: Counter[str], room: int) -> Found:
    """Find records behind braces in a log's prefix, before other text, or run together."""
    records: list[Record] = []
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
            records += found
            leftovers.append(line[used : match.start()])
            used = at
    leftovers.append(line[used:])
    return records, damaged or any(map(_PART_OF_A_RECORD.search, leftovers))


def _unwrap(value: Any, mistyped: Counter[str], room: int) -> Found:
    if is_record(value):
        if names := conform(value):
            mistyped.update(names)
        return [value], False
    for inner in map(value.get, _ENVELOPE_FIELDS if room else ()):
        if isinstance(inner, list) and all(type(each) is int and 0 <= each < 256 for each in inner):
            inner = bytes(inner).decode(errors="replace")  # journald's form for text with colours
        if isinstance(inner, dict):
            return _unwrap(inner, mistyped, room - 1)
        if isinstance(inner, str) and "{" in inner:
            return search(inner, mistyped, room - 1)
    return [], False
