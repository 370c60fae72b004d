"""Follows a trace that is still being written."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from tokensan.tracer.read.lines import Scanner, parse_line
from tokensan.tracer.read.tally import Tally
from tokensan.tracer.records import DELETED_FILE_NAME, TRACE_FILE_NAME, Record
from tokensan.tracer.write.rotation.handover import Inbox
from tokensan.tracer.write.trace_file import KEPT_FILE_NAME, ROTATED_PATTERN, STEM

_BYTES_PER_POLL = 4 << 20
_MAX_LINE_BYTES = 64 << 20


@dataclass
class _Tail:
    file: BinaryIO
    unfinished: bytes = b""
    scanner: Scanner = field(default_factory=lambda: Scanner(Tally()))

    def records_in(self, line: bytes) -> list[Record]:
        try:
            return self.scanner.records_in(line.decode(errors="replace"))
        except ValueError:  # a newer format
            return []


class Follower:
    """Follows a trace file, or the traces in a folder and in the folders directly under it.

    The path need not exist yet. Files are known by inode and held open, so rotation neither
    repeats a record nor loses one. With an `inbox`, that holds even for a file that comes and
    goes between two polls.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, from_start: bool = True, inbox: Inbox | None = None
    ) -> None:
        self._inbox = inbox
        self._path = Path(path)
        self._tails: dict[tuple[int, int], _Tail] = {}
        self._folders_seen: set[Path] = set()
        self.skipped = 0  # lines that were not records
        self.behind = False  # the last poll stopped at its size limit
        if not from_start:
            self._open_new_files()
            for tail in self._tails.values():
                tail.file.seek(0, os.SEEK_END)

    def poll(self) -> list[Record]:
        """Return the records completed since the last call, a few megabytes of them at most."""
        known = len(self._tails)
        present = self._open_new_files()
        if self._inbox is not None and len(self._tails) > known:
            self._inbox.ensure()
        parsed: list[list[Record]] = []
        room = _BYTES_PER_POLL
        for inode, tail in list(self._tails.items()):
            status = os.fstat(tail.file.fileno())
            if status.st_size < tail.file.tell():  # truncated in place
                tail.file.seek(0)
                tail.unfinished = b""
            data = tail.file.read(room) or b""
            *complete, unfinished = (tail.unfinished + data).split(b"\n")
            tail.unfinished = unfinished[:_MAX_LINE_BYTES]
            parsed += [tail.records_in(line) for line in complete if line.strip()]
            room -= len(data)
            if room == 0:
                break
            if inode not in present and status.st_nlink == 0:
                self._tails.pop(inode).file.close()
        self.behind = room == 0
        self.skipped += parsed.count([])
        return [record for records in parsed for record in records]

    def close(self) -> None:
        while self._tails:
            self._tails.popitem()[1].file.close()

    def _open_new_files(self) -> set[tuple[int, int]]:
        present = set()
        paths = self._paths()
        handed_over = [] if self._inbox is None else self._inbox.files()
        for path in (*handed_over, *paths):
            if path.name == DELETED_FILE_NAME:
                continue
            # After the first look, file 000000 gains only lines that were read before.
            if path.name == KEPT_FILE_NAME and path.parent in self._folders_seen:
                continue
            with contextlib.suppress(OSError):
                if not path.is_file():
                    continue
                file = path.open("rb", buffering=0)
                status = os.fstat(file.fileno())
                inode = (status.st_dev, status.st_ino)
                present.add(inode)
                if inode in self._tails:
                    file.close()
                else:
                    self._tails[inode] = _Tail(file)
                if path in handed_over:
                    path.unlink()
        self._folders_seen = {path.parent for path in paths}
        return present

    def _paths(self) -> list[Path]:
        path = self._path
        try:
            if path.is_dir():
                return sorted([*path.glob(f"{STEM}*.jsonl"), *path.glob(f"*/{STEM}*.jsonl")])
            if path.name == TRACE_FILE_NAME:
                return [*sorted(path.parent.glob(ROTATED_PATTERN)), path]
        except OSError:
            return []
        return [path]


def parse_or_skip(line: bytes) -> Record | None:
    try:
        return parse_line(line)
    except ValueError:  # a newer format
        return None
