"""The trace on disk: whole lines from many processes, in a bounded amount of space.

A quarter of the cap each goes to the live file, to the two newest rotated files
(`recovered_chain_trace.000007.jsonl`), and to file 000000, which takes over the lines marked
`kept` from rotated files as they are deleted. Sorted by name, the files are in order of time.
"""

import contextlib
import errno
import fcntl
import json
import os
import re
import stat
import tempfile
import time
from datetime import datetime, timezone
from pathlib import Path

from tokensan.tracer.records import (
    COMMON_FIELDS,
    DELETED_FILE_NAME,
    FORMAT_VERSION,
    TRACE_FILE_NAME,
    Event,
    Record,
    Severity,
)

STEM = TRACE_FILE_NAME.removesuffix(".jsonl")
KEPT_FILE_NAME = f"{STEM}.000000.jsonl"
ROTATED_PATTERN = f"{STEM}.{'[0-9]' * 6}.jsonl"
_KEPT_LINE_END = b'"kept": true}\n'
# A request's incident has one outcome, and a call's has one hop.
_ENDS_AN_INCIDENT = re.compile(rb'"request_outcome", "severity": "fault"|, "call_id": "')
_ROTATED_FILES = 2
_LOCK_PATIENCE = 0.05


def make_folder(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def check_writable(folder: Path) -> None:
    """Creates the folder and an empty trace in it, or raises OSError."""
    make_folder(folder)
    os.close(_open(folder / TRACE_FILE_NAME))


def fallback_folder(run_id: str) -> Path:
    """Return a private temporary folder, the same for every process of a run."""
    folder = Path(tempfile.gettempdir(), f"tokensan-{os.geteuid()}-{run_id}")
    make_folder(folder)
    status = folder.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(errno.EACCES, "Owned by another user", str(folder))
    return folder


def append(folder: Path, line: bytes, max_bytes: int) -> None:
    """Appends `line` in one write, or raises OSError.

    The file is opened anew each time. Records are rare, and so no process is ever left writing to
    a file that was rotated or deleted.
    """
    path = folder / TRACE_FILE_NAME
    share = max_bytes // (_ROTATED_FILES + 2)
    for last_try in (False, False, False, True):
        descriptor = _open(path)
        try:
            locked = _lock(descriptor)
            status = os.fstat(descriptor)
            if not last_try and not _is_at(path, status):
                continue
            if not last_try and locked and status.st_size and status.st_size + len(line) > share:
                _rotate(folder, share)
                continue
            _write(descriptor, line)
            return
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a fork may hold a copy of the descriptor
            os.close(descriptor)


def _open(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)


def _lock(descriptor: int) -> bool:
    """Try briefly to lock the file. Only rotation needs it, so a stuck holder stalls nobody."""
    deadline = time.monotonic() + _LOCK_PATIENCE
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.0005)
        except OSError:
            return True  # a file system without locks: racing to rotate beats growing for ever
        else:
            return True
    return False


def _is_at(path: Path, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), status)
    except FileNotFoundError:
        return False


def _write(descriptor: int, lines: bytes) -> None:
    size = os.fstat(descriptor).st_size
    if size and os.pread(descriptor, 1, size - 1) != b"\n":
        lines = b"\n" + lines  # a full disk or a kill tore the last line
    if os.write(descriptor, lines) < len(lines):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _rotate(folder: Path, share: int) -> None:
    rotated = sorted(path for path in folder.glob(ROTATED_PATTERN) if path.name != KEPT_FILE_NAME)
    number = int(rotated[-1].name.split(".")[1]) + 1 if rotated else 1
    # Deleting comes first: the lock is on the live file, and guards nothing once that is renamed.
    for path in rotated[: 1 - _ROTATED_FILES]:
        with contextlib.suppress(OSError):
            _save_kept_lines(path, share)
        with contextlib.suppress(OSError):
            _count_deleted_lines(path)
        path.unlink(missing_ok=True)
    (folder / TRACE_FILE_NAME).rename(folder / f"{STEM}.{number:06}.jsonl")


def _save_kept_lines(path: Path, share: int) -> None:
    with path.open("rb") as lines:
        kept = b"".join(line for line in lines if line.endswith(_KEPT_LINE_END))
    if not kept:
        return
    descriptor = _open(path.with_name(KEPT_FILE_NAME))
    try:
        room = max(0, share - os.fstat(descriptor).st_size)
        _write(descriptor, kept[: kept.rfind(b"\n", 0, room) + 1])
    finally:
        os.close(descriptor)


def _count_deleted_lines(path: Path) -> None:
    """Add a file's records to the folder's one record of what is gone, for `explain` to tell."""
    tally = path.with_name(DELETED_FILE_NAME)
    record: Record = dict.fromkeys(COMMON_FIELDS) | {"count": 0, "incidents": 0}
    with contextlib.suppress(FileNotFoundError, ValueError):
        record |= json.loads(tally.read_bytes())
    with path.open("rb") as lines:
        for line in (line for line in lines if not line.endswith(_KEPT_LINE_END)):
            record["count"] += 1
            record["incidents"] += bool(_ENDS_AN_INCIDENT.search(line))
    until = datetime.fromtimestamp(path.stat().st_mtime, timezone.utc).isoformat()
    record.update(v=FORMAT_VERSION, event=Event.DELETED, severity=Severity.NOTICE, time=until)
    draft = tally.with_name(f".{tally.name}")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(json.dumps(record | {"host": os.uname().nodename}) + "\n")
    draft.replace(tally)
