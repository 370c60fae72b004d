"""The live trace file, to which many processes append whole lines without waiting for each other.

Sorted by name, a folder's trace files are in order of time: file 000000 with what rotation has
kept, the rotated files (`recovered_chain_trace.000007.jsonl`), and the live file.
"""

import contextlib
import errno
import fcntl
import os
from pathlib import Path

from tokensan.tracer.records import TRACE_FILE_NAME

STEM = TRACE_FILE_NAME.removesuffix(".jsonl")
KEPT_FILE_NAME = f"{STEM}.000000.jsonl"
ROTATED_PATTERN = f"{STEM}.{'[0-9]' * 6}.jsonl"


def make_folder(folder: Path) -> None:
    """Create `folder`, and each missing folder above it, for the owner alone."""
    if not folder.parent.exists():
        make_folder(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)


def check_writable(folder: Path) -> None:
    """Create the folder and an empty trace in it, or raise OSError."""
    make_folder(folder)
    os.close(_open(folder / TRACE_FILE_NAME))


def write_privately(path: Path, content: bytes) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)


def append(folder: Path, line: bytes) -> int:
    """Append `line` in one write and return the file's size, or raise OSError.

    The file is opened anew each time. Records are rare, and so no process is ever left writing to
    a file that was rotated or deleted.
    """
    path = folder / TRACE_FILE_NAME
    for last_try in (False, False, True):
        descriptor = _open(path)
        try:
            # Rotation waits for this lock before it reads a renamed file. We never wait for it.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if last_try or _is_at(path, descriptor):
                size = _write(descriptor, line)
                break
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a fork may hold a copy of the descriptor
            os.close(descriptor)
    return size


def _open(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _write(descriptor: int, line: bytes) -> int:
    # A last line with no end was torn by a full disk or a kill, or is being written right now.
    # Only after our own write can we tell, so a space holds the place of the missing newline.
    may_be_torn = not _starts_a_line(descriptor, os.fstat(descriptor).st_size)
    line = b" " * may_be_torn + line
    if os.write(descriptor, line) < len(line):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    end = os.lseek(descriptor, 0, os.SEEK_CUR)
    if may_be_torn and not _starts_a_line(descriptor, end - len(line)):
        with contextlib.suppress(OSError):  # the reader finds the record anyway
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_NONBLOCK)  # or pwrite would append
            os.pwrite(descriptor, b"\n", end - len(line))
    return end


def _starts_a_line(descriptor: int, offset: int) -> bool:
    return offset <= 0 or os.pread(descriptor, 1, offset - 1) == b"\n"
