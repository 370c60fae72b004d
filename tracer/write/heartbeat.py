"""Tells the supervisor, once a second, whether an engine has requests and makes progress.

A thread reads counters that the scheduler keeps anyway, so a step does nothing for it. An engine
that is stuck holding the GIL stops the thread too, and the supervisor notices the silence.
"""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Set
from typing import Any, NamedTuple

from tokensan.tracer import codec
from tokensan.tracer.settings import settings
from tokensan.tracer.write import supervisor_link
from tokensan.tracer.write.writer import warn_once

BEAT_SECONDS = 1.0
_PREFIX = b"beat "  # a record on the same socket begins with a brace
_numbers = itertools.count()


class Progress(NamedTuple):
    has_requests: bool  # running or queued, and not paused on purpose
    counters: Set[Hashable]  # one that was not there a second ago means that a step has run


class Beat(NamedTuple):
    engine: str
    pid: int
    number: int  # a process may have several engines
    is_waiting: bool = False  # it has requests, and has run no step since the last beat
    is_last: bool = False

    @classmethod
    def parse(cls, line: bytes) -> "Beat | None":
        if not line.startswith(_PREFIX):
            return None
        return cls(*codec.decode(line.removeprefix(_PREFIX).decode()))


def start_heartbeat(engine: str, scheduler: object, read: Callable[[Any], Progress]) -> None:
    """Report on `scheduler` while it exists, if a supervisor on this host serves metrics.

    `read` runs on another thread than the scheduler's, and must change nothing.
    """
    if settings().metrics_port is not None and supervisor_link.is_supervised_on_this_host():
        arguments = Beat(engine, os.getpid(), next(_numbers)), weakref.ref(scheduler), read
        threading.Thread(target=_beat, args=arguments, name="tokensan-beat", daemon=True).start()


def _beat(beat: Beat, reference: Callable[[], object], read: Callable[[Any], Progress]) -> None:
    sender = supervisor_link.Sender()
    earlier: Set[Hashable] = set()

    def send(beat: Beat) -> bool:
        sender.backlog.clear()  # an old beat is worth nothing
        return sender.send(_PREFIX + codec.encode([*beat]))

    try:
        while (scheduler := reference()) is not None:
            now = read(scheduler)
            del scheduler  # or it could never be freed
            if not send(beat._replace(is_waiting=now.has_requests and now.counters <= earlier)):
                return
            earlier = now.counters
            time.sleep(BEAT_SECONDS)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        warn_once("heartbeat", f"warning: a stall of {beat.engine} will not be seen: {cause}")
    send(beat._replace(is_last=True))
    sender.flush(patience=10)  # or its silence would pass for a stall
