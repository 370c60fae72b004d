"""Reads records from traces and logs as people pass them around, and counts what it skips."""

import contextlib
import fcntl
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokensan.tracer.read import sources
from tokensan.tracer.read.limits import Meter
from tokensan.tracer.read.lines import Scanner
from tokensan.tracer.read.schema import TraceError
from tokensan.tracer.read.splitting import entries
from tokensan.tracer.read.tally import Skip, Tally
from tokensan.tracer.records import Record
from tokensan.tracer.text import printable
from tokensan.tracer.write.rotation.locks import locked

# Log shippers add and reorder fields, so these, and not the text, tell two records apart.
_IDENTITY = """run_id host pid rank adapter engine_request_id request_id call_id time step position
    event value cause action site outcome""".split()  # noqa: SIM905
_ROTATION_SECONDS = 10


def read_records(
    paths: Iterable[str | os.PathLike[str]], tally: Tally | None = None
) -> Iterator[Record]:
    """Yield each record in these files and folders, once. The path `-` is standard input.

    Raises TraceError for what cannot be read or is past a limit, and for text with no sign of
    tokensan in it, which must not pass for a clean trace.
    """
    tally = Tally() if tally is None else tally
    names = [os.fspath(path) for path in paths]
    seen: set[int] = set()
    _measure(names)
    meter = Meter()
    for file in _files(names, tally):
        for record in _read_file(file, tally, meter):
            identity = hash(repr([*map(record.get, _IDENTITY)]))
            if identity in seen:
                tally.duplicates += 1
            else:
                seen.add(identity)
                tally.records += 1
                yield record
    if not (tally.records or tally.own_messages) and (notes := tally.notes()):
        raise TraceError(f"no trace record in {', '.join(map(_shown, names))}: {'; '.join(notes)}")


def _measure(paths: list[str]) -> None:
    """Refuse files that are past a limit before parsing any, which takes a hundred times longer."""
    meter = Meter()
    for path in _files(paths, Tally()):
        if path != sources.STANDARD_INPUT and os.path.isfile(path):  # a pipe is read only once
            with _naming_trouble(path, Tally()), sources.unpacked(path) as stream:
                for chunk in sources.chunks_of(stream, 1 << 18):
                    meter.add(len(chunk), chunk.count(b"\n"))


def _files(paths: list[str], tally: Tally) -> Iterator[str]:
    for path in paths:
        if path != sources.STANDARD_INPUT and os.path.isdir(path):
            yield from _files_in(path, tally)
            continue
        if path != sources.STANDARD_INPUT:
            tally.files.add(Path(os.path.realpath(path)))
        yield path


def _files_in(top: str, tally: Tally) -> Iterator[str]:
    found = 0
    try:
        for folder in sources.folders_under(top):
            tally.folders.add(Path(os.path.realpath(folder)))
            # Rotation waits meanwhile, or records could move to a file that was already read.
            with locked(Path(folder), fcntl.LOCK_SH, lambda waited: waited < _ROTATION_SECONDS):
                files, others = sources.files_in(folder)
                found += len(files)
                tally.other_files += others
                yield from files
    except OSError as error:
        raise _unreadable(error.filename, error) from None
    if not found:
        raise TraceError(f"{_shown(top)} holds no trace or log (*.jsonl, *.ndjson, *.log)")


def _read_file(path: str, tally: Tally, meter: Meter) -> Iterator[Record]:
    with _naming_trouble(path, tally), sources.unpacked(path) as stream:
        for member in sources.members_of(stream):
            scanner = Scanner(tally)
            for number, text, source in entries(sources.text_of(member, meter), meter):
                try:
                    records = [] if text is None else scanner.records_in(text, source)
                except TraceError as error:
                    raise _Located(f"{_shown(path)}:{number}: {error}") from None
                for skip in [Skip.DAMAGED] if text is None else scanner.skips:
                    tally.skipped[skip] += 1
                    tally.first_skipped.setdefault(skip, f"{_shown(path)}:{number}")
                if text and (len(records) == 1 or Skip.DAMAGED in scanner.skips):
                    meter.add_record(len(text))
                yield from records


class _Located(TraceError):
    """An error whose message already names its file."""


@contextlib.contextmanager
def _naming_trouble(path: str, tally: Tally) -> Iterator[None]:
    try:
        yield
    except _Located:
        raise
    except (TraceError, ImportError) as error:
        raise TraceError(f"{_shown(path)}: {error}") from None
    except sources.CorruptError:
        tally.cut_files.append(_shown(path))
    except OSError as error:
        raise _unreadable(path, error) from None


def _shown(path: str) -> str:
    return "standard input" if path == sources.STANDARD_INPUT else printable(path, 1000)


def _unreadable(path: str, error: OSError) -> TraceError:
    private = isinstance(error, PermissionError)
    hint = " (a trace is private to the user who ran the server)" if private else ""
    return TraceError(f"cannot read {_shown(path)}: {error.strerror}{hint}")
