"""File locks that are waited for only so long, and that a forked child does not keep."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_held: set[int] = set()


@contextlib.contextmanager
def locked(path: Path, kind: int, keep_trying: Callable[[float], bool]) -> Iterator[bool]:
    """Lock a file or folder for the block, and yield whether that worked. Raises OSError.

    While the lock is taken, `keep_trying` is asked with the seconds spent so far.
    """
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    _held.add(descriptor)
    try:
        yield _take(descriptor, kind, keep_trying)
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


def _take(descriptor: int, kind: int, keep_trying: Callable[[float], bool]) -> bool:
    started = time.monotonic()
    while True:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if not keep_trying(time.monotonic() - started):
                return False
            time.sleep(0.005)
        except OSError:
            return True  # a file system without locks: racing to rotate beats growing for ever
        else:
            return True


def _let_go_in_child() -> None:
    while _held:
        with contextlib.suppress(OSError):
            os.close(_held.pop())


os.register_at_fork(after_in_child=_let_go_in_child)
