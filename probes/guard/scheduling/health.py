"""Passes on what bears on a server's health: to its front end, and to the operator."""

import contextlib
import os
import time
from pathlib import Path

from tokensan.tracer.records import Event
from tokensan.tracer.settings import settings
from tokensan.tracer.write.writer import emit, say


def announce_health(*, is_healthy: bool) -> None:
    emit(Event.HEALTH, healthy=is_healthy)
    if is_healthy:
        say("requests get through again, so /health answers 200")
    else:
        say("warning: the server also fails short prompts of our own, so /health answers 503")


def note_broken_weights() -> None:
    """Tell the front ends that share this trace folder, which no output of an idle engine would."""
    with contextlib.suppress(OSError):
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(_note(), flags, 0o600), "wb") as note:
            os.utime(note.fileno(), ns=(time.time_ns(),) * 2)


def when_weights_broke() -> int | None:
    """Return a time that changes whenever a worker of this run finds its weights broken."""
    with contextlib.suppress(OSError):
        return _note().lstat().st_mtime_ns
    return None


def _note() -> Path:
    return settings().trace_dir / f".broken-weights-{settings().run_id}"
