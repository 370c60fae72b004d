"""Reads records from traces and logs as people pass them around, and counts what it skips."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tokensan.tracer.read import sources
from tokensan.tracer.read.lines import numbered_lines, search
from tokensan.tracer.read.schema import TraceError
from tokensan.tracer.records import Record
from tokensan.tracer.text import counted, printable

# Log shippers add and reorder fields, so these, and not the text, tell two records apart.
_IDENTITY = """run_id host pid rank adapter engine_request_id request_id call_id time step position
    event value cause action site outcome""".split()  # noqa: SIM905
_PROBE_WARNING = re.compile(
    r"tokensan: warning: .{0,300}?"
    r"(was skipped|is missing|could not attach|is not guarded|nothing was guarded)"
)


@dataclass
class Tally:
    """What a reading took in, and what it left out."""

    records: int = 0
    duplicates: int = 0
    other_lines: int = 0
    own_messages: int = 0  # those of the other lines that tokensan printed
    probe_warnings: int = 0  # those of them that say a probe failed
    other_files: int = 0
    damaged_lines: int = 0
    first_damaged: str | None = None
    mistyped: Counter[str] = field(default_factory=Counter)
    cut_files: list[str] = field(default_factory=list)

    @property
    def is_incomplete(self) -> bool:
        return bool(self.damaged_lines or self.cut_files)

    def notes(self) -> list[str]:
        """Return a sentence for each kind of thing that was left out, safe to print."""
        notes = [f"{name} is cut off or corrupt; read up to the damage" for name in self.cut_files]
        if self.damaged_lines:
            lines = counted(self.damaged_lines, "cut, damaged or oversized line")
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


def read_records(
    paths: Iterable[str | os.PathLike[str]], tally: Tally | None = None
) -> Iterator[Record]:
    """Yield each record in these files and folders, once. The path `-` is standard input.

    Raises TraceError for what cannot be read, and for text with no sign of tokensan in it, which
    must not pass for a clean trace.
    """
    tally = Tally() if tally is None else tally
    names = [os.fspath(path) for path in paths]
    seen: set[int] = set()
    for file in _files(names, tally):
        for record in _read_file(file, tally):
            identity = hash(repr([*map(record.get, _IDENTITY)]))
            if identity in seen:
                tally.duplicates += 1
            else:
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
    for number, line in _lines(path, tally):
        try:
            records, damaged = search(line, tally.mistyped)
        except TraceError as error:
            raise TraceError(f"{_shown(path)}:{number}: {error}") from None
        yield from records
        if damaged:
            tally.damaged_lines += 1
            tally.first_damaged = tally.first_damaged or f"{_shown(path)}:{number}"
        elif not records and line.strip("\ufeff\0\x1a[], \t\n"):
            tally.other_lines += 1
            tally.own_messages += "tokensan: " in line
            tally.probe_warnings += bool(_PROBE_WARNING.search(line))


def _lines(path: str, tally: Tally) -> Iterator[tuple[int, str]]:
    try:
        with sources.open_text(path) as file:
            yield from numbered_lines(file)
    except (TraceError, ImportError) as error:
        raise TraceError(f"{_shown(path)}: {error}") from None
    except Exception as error:  # each decompressor has errors of its own, with no errno
        if isinstance(error, OSError) and error.errno is not None:
            raise _unreadable(path, error) from None
        tally.cut_files.append(_shown(path))


def _shown(path: str) -> str:
    return "standard input" if path == sources.STANDARD_INPUT else printable(path, 1000)


def _unreadable(path: str, error: OSError) -> TraceError:
    private = isinstance(error, PermissionError)
    hint = " (a trace is private to the user who ran the server)" if private else ""
    return TraceError(f"cannot read {_shown(path)}: {error.strerror}{hint}")
