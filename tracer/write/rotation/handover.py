"""Hands a file that rotation is about to delete to each supervisor, which may not have read it.

A supervisor keeps a hidden folder beside the trace, and holds a lock on it while it lives.
Rotation puts a hard link to the file there, and the supervisor removes it once the file is open.
"""

import contextlib
import fcntl
import os
import shutil
import time
from pathlib import Path

from tokensan.tracer.write.rotation.locks import locked

_PREFIX = ".unread-"
_MISSED = "missed"
_MAX_BYTES = 32_000_000  # a supervisor that is stopped must not fill the disk


class Inbox:
    def __init__(self, trace_dir: Path) -> None:
        self.has_missed_a_file = False
        self._folder = trace_dir / f"{_PREFIX}{os.urandom(6).hex()}"
        self._held = contextlib.ExitStack()

    def ensure(self) -> None:
        """Create the inbox if it is not there, as after the trace folder has vanished."""
        with contextlib.suppress(OSError):
            self._folder.mkdir(mode=0o700)
            self._held.close()
            self._held.enter_context(locked(self._folder, fcntl.LOCK_SH, lambda waited: waited < 1))

    def files(self) -> list[Path]:
        """Return the files that were handed over, oldest first. Remove each once it is open."""
        try:
            names = sorted(os.listdir(self._folder))
        except OSError:
            return []
        self.has_missed_a_file |= _MISSED in names
        return [self._folder / name for name in names if name != _MISSED]

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._held.close()


def offer(path: Path) -> None:
    """Put the file into the inbox of every living supervisor, and remove those of the dead."""
    for inbox in path.parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), locked(inbox, fcntl.LOCK_EX, lambda _: False) as is_free:
            if is_free:
                shutil.rmtree(inbox)
            elif not _link(path, inbox):
                (inbox / _MISSED).touch(0o600)


def _link(path: Path, inbox: Path) -> bool:
    waiting = 0
    for each in inbox.iterdir():
        with contextlib.suppress(FileNotFoundError):
            waiting += each.stat().st_size
    with contextlib.suppress(OSError):  # some file systems have no links
        if waiting < _MAX_BYTES:
            os.link(path, inbox / f"{time.time_ns():020}")
            return True
    return False
