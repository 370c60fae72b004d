"""Reads records from traces and logs as people pass them around, and counts what it skips."""

import lzma
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TextIO

from tokensan.tracer import codec, sources
from tokensan.tracer.records import Record
from tokensan.tracer.schema import TraceError, conform, is_record
from tokensan.tracer.text import counted, printable

__all__ = ["MAX_LINE_LENGTH", "Tally", "TraceError", "parse_line", "read_records"]

MAX_LINE_LENGTH = 16 << 20  # room for a recorded prompt of two million tokens
_MAX_DEPTH = 100
_MAX_FALSE_STARTS = 32  # in one line, which keeps the search linear
_OBJECT_START = re.compile(r'\{\s*"')
_PART_OF_A_RECORD = re.compile(r'\{\s*"v"|"(engine_request_id|run_id)\\?"\s*:|^\s*\{"?v?$')
# Where Docker, journald and log shippers put the line that they wrap.
_ENVELOPE_FIELDS = ("log", "message", "MESSAGE", "msg", "textPayload", "jsonPayload", "line")
# What tells two records apart. Log shippers add and reorder fields, so the text cannot.
_IDENTITY = (
    *("time", "event", "run_id", "host", "pid", "rank", "engine_request_id", "request_id"),
    *("call_id", "step", "position", "value", "cause", "action", "site", "outcome", "adapter"),
)


@dataclass
class Tally:
    """What a reading took in, and what it left out."""

    records: int = 0
    duplicates: int = 0
    other_lines: int = 0
    own_messages: int = 0  # those of the other lines that tokensan printed
    other_files: int = 0
    damaged_lines: int = 0
    first_damaged: str | None = None
    mistyped: Counter[str] = field(default_factory=Counter)
    cut_files: list[str] = field(default_factory=list)

    def notes(self) -> list[str]:
        """A sentence for each kind of thing that was left out, safe to print."""
        notes = [f"{name} is cut off or corrupt; read up to the damage" for name in self.cut_files]
        if self.damaged_lines:
            lines = counted(self.damaged_lines, "cut or damaged line")
            notes.append(f"skipped {lines} (first at {self.first_damaged})")
        if self.other_lines:
            notes.append(f"skipped {counted(self.other_lines, 'line')} with no trace record")
        if self.other_files:
            notes.append(f"skipped {counted(self.other_files, 'file')} not named as a trace or log")
        if self.duplicates:
            notes.append(f"skipped {counted(self.duplicates, 'duplicate record')}")
        if self.mistyped:
            fields = counted(self.mistyped.total(), "field")
            notes.append(f"ignored {fields} of the wrong type ({', '.join(sorted(self.mistyped))})")
        return [printable(note, 1000) for note in notes]


def parse_line(line: bytes | str) -> Record | None:
    """The record in a line of a trace or log, if there is one.

    Raises TraceError for a newer format version or an oversized line.
    """
    text = line if isinstance(line, str) else line.decode(errors="replace")
    records, _ = _search(text)
    if not records:
        return None
    conform(records[0])
    return records[0]


def read_records(
    paths: Iterable[str | os.PathLike[str]], tally: Tally | None = None
) -> Iterator[Record]:
    """Each record in these files and folders, once. The path `-` is standard input.

    Raises TraceError for what cannot be read, and for text with no sign of tokensan in it, which
    must not pass for a clean trace.
    """
    tally = Tally() if tally is None else tally
    names = [os.fspath(path) for path in paths]
    seen: set[int] = set()
    for file in _files(names, tally):
        for record in _read_file(file, tally):
            if mistyped := conform(record):
                tally.mistyped.update(mistyped)
            # Hashed as text, since Python gives -1 and -2 the same hash.
            identity = hash(codec.encode([*map(record.get, _IDENTITY)]))
            if identity in seen:
                tally.duplicates += 1
                continue
            seen.add(identity)
            tally.records += 1
            yield record
    if not (tally.records or tally.own_messages) and (notes := tally.notes()):
        raise TraceError(f"no trace record in {', '.join(map(_shown, names))}: {'; '.join(notes)}")


def _files(paths: list[str], tally: Tally) -> list[str]:
    files = []
    for path in paths:
        if path == sources.STANDARD_INPUT or not os.path.isdir(path):
            files.append(path)
            continue
        try:
            found, others = sources.files_under(path)
        except OSError as error:
            raise _unreadable(error.filename, error) from None
        files += found
        tally.other_files += others
    return files


def _read_file(path: str, tally: Tally) -> Iterator[Record]:
    place = ""
    try:
        with sources.open_text(path) as file:
            for number, line in _lines(file):
                try:
                    records, damaged = _search(line)
                except TraceError:
                    place = f":{number}"
                    raise
                yield from records
                if damaged:
                    tally.damaged_lines += 1
                    tally.first_damaged = tally.first_damaged or f"{_shown(path)}:{number}"
                elif not records and line.strip("\ufeff\0\x1a[], \t\n"):
                    tally.other_lines += 1
                    tally.own_messages += "tokensan: " in line
    except TraceError as error:
        raise TraceError(f"{_shown(path)}{place}: {error}") from None
    except (EOFError, zlib.error, lzma.LZMAError):
        tally.cut_files.append(_shown(path))
    except OSError as error:
        if error.errno is not None:
            raise _unreadable(path, error) from None
        tally.cut_files.append(_shown(path))  # gzip's and bz2's word for corrupt data


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """Numbered lines, where an object indented over many lines, as by `jq`, is one."""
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


def _search(line: str) -> tuple[list[Record], bool]:
    """The records in a line, and whether it also holds the remains of one."""
    if len(line) > MAX_LINE_LENGTH:
        raise TraceError(
            f"the line is longer than {MAX_LINE_LENGTH >> 20} MiB, the limit for one record; "
            "remove it, or check that this is a trace"
        )
    start = line.find("{")
    if start < 0:
        return [], '"' in line and bool(_PART_OF_A_RECORD.search(line))
    try:
        value = codec.decode(line[start:])
    except (ValueError, RecursionError):
        value = None
    if is_record(value) and (line.count("[") + line.count("{") < _MAX_DEPTH or _shallow(value)):
        return [value], start > 0 and bool(_PART_OF_A_RECORD.search(line[:start]))
    return _search_closely(line.replace("\0", ""))


def _search_closely(line: str) -> tuple[list[Record], bool]:
    """For braces in a log's prefix, text after a record, envelopes, and records run together."""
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
        if not _shallow(value):
            continue
        found, broken = _unwrap(value)
        damaged |= broken
        if found:
            records += found
            leftovers.append(line[used : match.start()])
            used = at
    leftovers.append(line[used:])
    return records, damaged or any(map(_PART_OF_A_RECORD.search, leftovers))


def _unwrap(value: Any) -> tuple[list[Record], bool]:
    if is_record(value):
        return [value], False
    for inner in map(value.get, _ENVELOPE_FIELDS):
        if isinstance(inner, dict):
            return _unwrap(inner)
        if isinstance(inner, str) and "{" in inner:
            return _search(inner)
    return [], False


def _shallow(value: object, room: int = _MAX_DEPTH) -> bool:
    """Deeper nesting would exhaust the stack of whatever handles the record next."""
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return room > 0 and all(_shallow(item, room - 1) for item in items)


def _shown(path: str) -> str:
    return "standard input" if path == sources.STANDARD_INPUT else printable(path, 1000)


def _unreadable(path: str, error: OSError) -> TraceError:
    private = isinstance(error, PermissionError)
    hint = " (a trace is private to the user who ran the server)" if private else ""
    return TraceError(f"cannot read {_shown(path)}: {error.strerror}{hint}")
