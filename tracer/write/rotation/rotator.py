"""Renames the live file when it is full, and retires the oldest rotated files to make room."""

import contextlib
import fcntl
import json
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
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
from tokensan.tracer.write.rotation import handover
from tokensan.tracer.write.rotation.locks import locked
from tokensan.tracer.write.rotation.retention import Choice, choose
from tokensan.tracer.write.trace_file import KEPT_FILE_NAME, ROTATED_PATTERN, STEM, write_privately

# Shares of the cap. The rest is for the next version of file 000000, while that is being written.
_LIVE, _KEPT, _KEPT_AND_ROTATED = 0.2, 0.125, 0.65
_PATIENCE, _PATIENCE_AT_EXIT = 5.0, 0.5  # seconds, for a lock
_LINES_AT_A_TIME = 20


def is_full(size: int, max_bytes: int) -> bool:
    return size >= _LIVE * max_bytes


class Rotator:
    """Rotates for one process. Its thread lives only while there is something to do."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._due: set[Path] = set()
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()
        self._is_awaited = False
        self._not_before = 0.0

    def start(self, folder: Path) -> None:
        if time.monotonic() < self._not_before:
            return
        with self._lock:
            self._due.add(folder)
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="tokensan", daemon=True)
                try:
                    self._thread.start()
                except RuntimeError:  # no new threads at shutdown; `finish` does the work
                    self._thread = None

    def finish(self, folder: Path) -> None:
        """End the rotations that were started, and one in `folder` that a dead process left undone.

        A lock that is stuck is given up.
        """
        self._is_awaited = True
        try:
            if (thread := self._thread) is not None:
                thread.join(_PATIENCE)
            live = folder / TRACE_FILE_NAME
            with contextlib.suppress(Exception):
                if is_full(_size(live), self._max_bytes) or self._is_crowded(folder):
                    self.rotate(folder)
        finally:
            self._is_awaited = False

    def rotate(self, folder: Path) -> None:
        """Bring `folder` within the cap now. Raises OSError."""
        with locked(folder, fcntl.LOCK_EX, self._keep_trying) as is_ours:
            live = folder / TRACE_FILE_NAME
            while is_ours:
                while self._is_crowded(folder):
                    self._retire(_rotated(folder)[0])
                if not is_full(_size(live), self._max_bytes):
                    return
                numbers = [int(path.name.split(".")[1]) for path in _rotated(folder)]
                live.rename(folder / f"{STEM}.{max(numbers, default=0) + 1:06}.jsonl")
                live.touch(0o600)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._due:
                    self._thread = None
                    return
                folder = self._due.pop()
            try:
                self.rotate(folder)
            except Exception:  # the disk is full, say; a later record tries again
                self._not_before = time.monotonic() + _PATIENCE

    def _keep_trying(self, waited: float) -> bool:
        return waited < (_PATIENCE_AT_EXIT if self._is_awaited else _PATIENCE)

    def _is_crowded(self, folder: Path) -> bool:
        rotated = _rotated(folder)
        stored = sum(map(_size, (folder / KEPT_FILE_NAME, folder / DELETED_FILE_NAME, *rotated)))
        return bool(rotated) and stored > _KEPT_AND_ROTATED * self._max_bytes

    def _retire(self, path: Path) -> None:
        """Delete a rotated file, after moving what is worth keeping to file 000000."""
        kept = path.with_name(KEPT_FILE_NAME)
        with locked(path, fcntl.LOCK_EX, self._keep_trying):  # an append may still be under way
            choice = choose(self._lines(kept, path), int(_KEPT * self._max_bytes), self._rest)
            draft = kept.with_name(f".{kept.name}")
            try:
                write_privately(draft, b"".join(choice.lines))
                handover.offer(path)
                _count_deleted(path, choice)  # first: a kill then overstates the loss at worst
                draft.replace(kept)
            finally:
                draft.unlink(missing_ok=True)
            path.unlink()

    def _lines(self, *paths: Path) -> Iterator[bytes]:
        for path in paths:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                for number, line in enumerate(file):
                    if number % _LINES_AT_A_TIME == 0:
                        self._rest()
                    yield line

    def _rest(self) -> None:
        """Let the serving thread have the interpreter, which it would else wait 5 ms for."""
        if not self._is_awaited and threading.current_thread() is self._thread:
            time.sleep(0.0001)


def _rotated(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob(ROTATED_PATTERN) if path.name != KEPT_FILE_NAME)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _count_deleted(path: Path, choice: Choice) -> None:
    """Add to the folder's one record of what is gone, for `explain` to tell."""
    if not choice.deleted_records:
        return
    tally = path.with_name(DELETED_FILE_NAME)
    record: Record = dict.fromkeys(COMMON_FIELDS) | {"count": 0, "incidents": 0, "causes": {}}
    with contextlib.suppress(FileNotFoundError, ValueError):
        record |= json.loads(tally.read_bytes())
    record["count"] += choice.deleted_records
    record["incidents"] += choice.deleted_incidents.total()
    record["causes"] = dict(Counter(record["causes"]) + choice.deleted_incidents)
    until = datetime.fromtimestamp(path.stat().st_mtime, timezone.utc).isoformat()
    record.update(v=FORMAT_VERSION, event=Event.DELETED, severity=Severity.NOTICE, time=until)
    draft = tally.with_name(f".{tally.name}")
    write_privately(draft, json.dumps(record | {"host": os.uname().nodename}).encode() + b"\n")
    draft.replace(tally)
