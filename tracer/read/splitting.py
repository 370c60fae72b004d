"""Cuts text into what may hold a record: a line, an indented object, or a CSV row's message."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator

from tokensan.tracer.read.authorship import Source
from tokensan.tracer.read.limits import MAX_LINE_LENGTH, Meter
from tokensan.tracer.read.schema import TraceError

Line = tuple[int, str | None]  # its number, and its text unless that is too long
Entry = tuple[int, str | None, Source]

# Where Docker, journald, clouds and log shippers put the line that they wrap, and whose it is.
MESSAGE_FIELDS = (
    *("log", "message", "MESSAGE", "Message", "@message", "msg", "line", "Line"),
    *("textPayload", "jsonPayload", "_source", "_raw", "LogMessage", "LogEntry"),
)
STREAM_FIELDS = ("logStreamName", "@logStream", "_HOSTNAME", "pod", "pod_name", "PodName")
_FIRST_CHARACTERS = 1 << 20
_ROWS_BEFORE_A_HEADER = 8
_MAX_HEADER = 4096
_OWN_OUTPUTS = {
    re.compile(r'\W{0,64}"incidents"\s*:\s*\['): "the output of `tokensan explain --json`",
    re.compile(r'\W{0,64}"data"\s*:\s*\[\s*\{\s*"traceID"'): "a file of spans for Jaeger",
}
_GIVE_THE_TRACE = "give the trace folder, or the server's log"


def entries(chunks: Iterable[str], meter: Meter) -> Iterator[Entry]:
    """Yield the entries of a file that are not blank. Raises TraceError for a file of reports."""
    lines = _lines(chunks, meter)
    head: list[Line] = []
    for first in lines:
        head.append(first)
        if len(head) == _ROWS_BEFORE_A_HEADER or first[1] is None or '"v"' in first[1]:
            break
    _refuse_own_output("\n".join(line[:200] for _, line in head if line and not _is_own(line)))
    for index, (_, line) in enumerate(head):
        if line is None or '{"' in line or _is_own(line):
            break
        if header := _header(line):
            yield from _messages(*header, itertools.chain(head[index + 1 :], lines))
            return
    for number, line in _with_objects_joined(itertools.chain(head, lines)):
        yield number, line, ()


def _is_own(line: str) -> bool:
    return line.startswith("tokensan: ")


def _refuse_own_output(start: str) -> None:
    for pattern, name in _OWN_OUTPUTS.items():
        if pattern.match(start):
            raise TraceError(f"this is {name}, which lacks part of the records; {_GIVE_THE_TRACE}")


def _lines(chunks: Iterable[str], meter: Meter) -> Iterator[Line]:
    pending: list[str] = []
    number = size = 0
    for chunk in itertools.chain(_with_line_feeds(iter(chunks)), ["\n"]):
        meter.add(0, chunk.count("\n"))
        *whole, rest = chunk.split("\n")
        if whole:
            if size + len(whole[0]) > MAX_LINE_LENGTH:
                yield number + 1, None
                whole[0] = ""
            else:
                whole[0] = "".join([*pending, whole[0]])
            pending, size = [], 0
            for at, line in itertools.compress(enumerate(whole, number + 1), whole):
                if not line.isspace():
                    yield at, line
            number += len(whole)
        size += len(rest)
        if size <= MAX_LINE_LENGTH:
            pending.append(rest)


def _with_line_feeds(chunks: Iterator[str]) -> Iterator[str]:
    """Let a carriage return end a line only in a file with no line feed: a client can send one."""
    first = ""
    for chunk in chunks:
        first += chunk
        if "\n" in chunk or len(first) > _FIRST_CHARACTERS:
            break
    line, _, rest = first.partition("\r")
    is_a_table = "\n" not in line and not rest.startswith("\n") and _header(line)  # cells have both
    has_only_returns = bool(rest) and ("\n" not in first or is_a_table)
    for chunk in itertools.chain([first], chunks):
        yield chunk.replace("\r", "\n") if has_only_returns else chunk


def _with_objects_joined(lines: Iterator[Line]) -> Iterator[Line]:
    """Make one line of an object that is indented over many, as by `jq`.

    Of an object that is cut off or too long, such as a whole export, the inner ones are joined.
    """
    again: deque[Line] = deque()

    def take() -> Line | None:
        return again.popleft() if again else next(lines, None)

    while first := take():
        start, opening = first
        if opening is None or len(opening) > 80 or opening.strip() != "{":
            yield first
            continue
        indent, size = opening[: opening.index("{")], 0
        inner: list[str] = []
        while (last := take()) and (line := last[1]) and size <= MAX_LINE_LENGTH:
            if not line.startswith((indent + " ", indent + "\t")):
                break
            inner.append(line)
            size += len(line) + 8
        if last and (last[1] or "").startswith(indent + "}"):
            yield start, "\n".join([opening, *inner, last[1] or ""])
            continue
        if size <= MAX_LINE_LENGTH:
            yield first
        again.extendleft(reversed([*enumerate(inner, start + 1), *filter(None, [last])]))


def _header(line: str) -> tuple[list[str], str] | None:
    """Return the columns and the delimiter, if this is the header row of a log exported as CSV."""
    if len(line) > _MAX_HEADER or "\r" in line.rstrip():
        return None
    for delimiter in ",;\t":
        row = next(csv.reader([line.strip("\ufeff\r\0")], delimiter=delimiter), [])
        names = [name.strip().lower() for name in row]
        if {"event", "run_id", "severity"} <= {*names}:
            raise TraceError(f"this is a trace turned into a table; {_GIVE_THE_TRACE}")
        if _columns(names, MESSAGE_FIELDS):
            return names, delimiter
    return None


def _columns(names: list[str], wanted: Iterable[str]) -> list[int]:
    return [names.index(name.lower()) for name in wanted if name.lower() in names]


def _messages(names: list[str], delimiter: str, lines: Iterator[Line]) -> Iterator[Entry]:
    columns, streams = _columns(names, MESSAGE_FIELDS), _columns(names, STREAM_FIELDS)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    for number, line in lines:
        # A quoted cell may go on over further lines.
        texts = itertools.chain([line], (text for _, text in lines))
        try:
            row = next(csv.reader((f"{text}\n" for text in texts), delimiter=delimiter), [])
        except csv.Error:
            line = None
        if line is None or len(row) > len(names) or len(row) <= min(columns):
            is_harmless = line is not None and not any("{" in cell for cell in row)
            yield number, " ".join(row) if is_harmless else None, ()
            continue
        row += [""] * (len(names) - len(row))
        message = next(filter(None, (row[column] for column in columns)), "")
        source = tuple(row[column] for column in streams)
        yield from ((number, text, source) for text in message.split("\n"))
