"""Reads records from traces and logs as people pass them around, and counts what it skips."""

import lzma
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tokensan.tracer.read import sources
from tokensan.tracer.read.entry import Batch
from tokensan.tracer.read.lines import MAX_LINE_LENGTH, numbered_lines, search
from tokensan.tracer.read.schema import TraceError
from tokensan.tracer.records import Record
from tokensan.tracer.text import counted, printable

__all__ = ["MAX_LINE_LENGTH", "Tally", "TraceError", "parse_line", "read_batches"]

_BATCH_LENGTH = 96 << 10  # in characters: small enough to stay in the processor's cache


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
    entries, _ = search(text, Counter())
    return entries[0].record if entries else None


def read_batches(
    paths: Iterable[str | os.PathLike[str]], tally: Tally | None = None
) -> Iterator[Batch]:
    """Each record in these files and folders, once. The path `-` is standard input.

    Raises TraceError for what cannot be read, and for text with no sign of tokensan in it, which
    must not pass for a clean trace.
    """
    tally = Tally() if tally is None else tally
    names = [os.fspath(path) for path in paths]
    seen: set[int] = set()
    for file in _files(names, tally):
        for batch in _read_file(file, tally):
            fresh = _unseen(batch, seen)
            tally.duplicates += len(batch) - len(fresh)
            tally.records += len(fresh)
            yield fresh
    if not (tally.records or tally.own_messages) and (notes := tally.notes()):
        raise TraceError(f"no trace record in {', '.join(map(_shown, names))}: {'; '.join(notes)}")


def _unseen(batch: Batch, seen: set[int]) -> Batch:
    fresh = []
    for entry in batch:
        # Log shippers add and reorder fields, so the text cannot tell two records apart.
        writer = entry.run_id, entry.host, entry.pid, entry.rank, entry.adapter
        owner = entry.engine_request_id, entry.request_id, str(entry.call_id)
        when = entry.time, entry.step, entry.position
        value = str(entry.value)  # Python gives -1 and -2 the same hash
        what = entry.event, value, entry.cause, entry.action, entry.site, entry.outcome
        identity = hash((writer, owner, when, what))
        if identity not in seen:
            seen.add(identity)
            fresh.append(entry)
    return fresh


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


def _read_file(path: str, tally: Tally) -> Iterator[Batch]:
    batch: Batch = []
    number = length = 0
    try:
        with sources.open_text(path) as file:
            for number, line in numbered_lines(file):
                entries, damaged = search(line, tally.mistyped)
                batch += entries
                if damaged:
                    tally.damaged_lines += 1
                    tally.first_damaged = tally.first_damaged or f"{_shown(path)}:{number}"
                elif not entries and line.strip("\ufeff\0\x1a[], \t\n"):
                    tally.other_lines += 1
                    tally.own_messages += "tokensan: " in line
                length += len(line)
                if length > _BATCH_LENGTH:
                    yield batch
                    batch, length = [], 0
    except TraceError as error:
        place = f":{number}" if number else ""
        raise TraceError(f"{_shown(path)}{place}: {error}") from None
    except (EOFError, zlib.error, lzma.LZMAError):
        tally.cut_files.append(_shown(path))
    except OSError as error:
        if error.errno is not None:
            raise _unreadable(path, error) from None
        tally.cut_files.append(_shown(path))  # gzip's and bz2's word for corrupt data
    yield batch


def _shown(path: str) -> str:
    return "standard input" if path == sources.STANDARD_INPUT else printable(path, 1000)


def _unreadable(path: str, error: OSError) -> TraceError:
    private = isinstance(error, PermissionError)
    hint = " (a trace is private to the user who ran the server)" if private else ""
    return TraceError(f"cannot read {_shown(path)}: {error.strerror}{hint}")
