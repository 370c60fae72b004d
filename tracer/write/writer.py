"""Writes this process's records. It runs inside a server, so nothing here raises or waits long."""

import atexit
import contextlib
import functools
import json
import math
import os
import sys
import threading
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from types import FrameType
from typing import Any

from tokensan.tracer.policies import Policy
from tokensan.tracer.records import COMMON_FIELDS, FORMAT_VERSION, Event, Record, Severity
from tokensan.tracer.settings import Settings, settings
from tokensan.tracer.write import announcement, supervisor_link, trace_file
from tokensan.tracer.write.flood import FloodGate, is_hop

STACK_DEPTH = 8
OWN_MODULES = ("tokensan.tracer.", "tokensan.probes.", "tokensan.kernels.")
_FLUSH_SECONDS = 1.0
_MAX_WARNINGS = 1000


class _Writer:
    """The state of one process under one set of settings."""

    def __init__(self, config: Settings) -> None:
        self.config = config
        self.policy = config.policy
        self.warned_of_disk = False
        self._lock = threading.RLock()  # re-entrant, for signal handlers and finalizers
        self._gate = FloodGate()
        self._relay = supervisor_link.Sender()
        self._timer: threading.Timer | None = None
        self._has_written = False

    def write(self, record: Record) -> None:
        with self._lock:
            verdict = self._gate.judge(record)
        if not verdict.write:
            self._flush_soon()
            return
        if record["stack"] is None and is_hop(record):
            record["stack"] = _stack()
        # Outside the lock: the first call imports structlog, and imports have locks of their own.
        line = _render({**record, "kept": True} if verdict.keep else record)
        with self._lock:
            self._store(record, line.encode())
        if verdict.echo:
            _print(line)

    def flush(self, patience: float) -> None:
        with self._lock:
            self._timer = None
            repeats = self._gate.take_repeats()
        for fields in repeats:
            emit(Event.REPEATS, **fields)
        with self._lock:
            self._relay.flush(patience)
            if self._relay.backlog:
                self._flush_soon()

    def _flush_soon(self) -> None:
        with self._lock, contextlib.suppress(RuntimeError):  # no new threads at shutdown
            if self._timer is None:
                self._timer = threading.Timer(_FLUSH_SECONDS, self.flush, (0,))
                self._timer.daemon = True
                self._timer.start()

    def _store(self, record: Record, line: bytes) -> None:
        folder = self.config.trace_dir
        try:
            self._append(folder, line)
            self._has_written = True
            return
        except OSError as error:
            problem = f"cannot write the trace in {folder} ({error.strerror or error})"
        try:
            fallback = trace_file.fallback_folder(self.config.run_id)
            self._append(fallback, line)
            problem = f"{problem}; writing to {fallback} instead"
            extra: Record = {"stored_in": str(fallback)}
        except OSError:
            problem = f"{problem}, nor in a temporary folder; guarding goes on"
            extra = {"unwritten": True}
        # The supervisor warns once for all its processes.
        if not self._relay.send(_datagram(record, extra | {"disk_problem": problem})):
            self._warn_of_disk(problem)
        if self._relay.backlog:
            self._flush_soon()

    def _append(self, folder: Path, line: bytes) -> None:
        max_bytes = int(self.config.trace_max_mb * 1_000_000)
        try:
            trace_file.append(folder, line, max_bytes)
        except FileNotFoundError:
            trace_file.make_folder(folder)
            trace_file.append(folder, line, max_bytes)
            if self._has_written:
                self._warn_of_disk(f"the trace folder {folder} vanished and was made again")

    def _warn_of_disk(self, message: str) -> None:
        if not self.warned_of_disk:
            self.warned_of_disk = True
            say(f"warning: {message}")


_current: _Writer | None = None
_rank: int | None = None
_warned: set[object] = set()
_creation_lock = threading.RLock()


def emit(event: str, severity: Severity = Severity.NOTICE, **fields: Any) -> Record:
    """Records an event, and returns the record. Common fields not given are filled in or null."""
    record: Record = dict.fromkeys(COMMON_FIELDS)
    record.update(
        v=FORMAT_VERSION,
        time=datetime.now(timezone.utc).isoformat(timespec="microseconds"),
        event=event,
        severity=severity,
        host=os.uname().nodename,
        pid=os.getpid(),
        rank=_rank,
    )
    record.update(fields)
    try:
        writer = _writer()
        record["run_id"] = record["run_id"] or writer.config.run_id
        record["policy"] = record["policy"] or writer.policy
        writer.write(record)
        if event == Event.ENGINE_STOPPED:
            flush()  # the process is about to die, perhaps without running its exit handlers
        elif event == Event.PROBES and not supervisor_link.is_supervised_on_this_host():
            _announce(record)
    except Exception as error:
        warn_once("emit", f"warning: a {event} record was lost: {type(error).__name__}: {error}")
    return record


def set_rank(rank: int | None) -> None:
    global _rank
    _rank = rank


def set_policy(policy: Policy) -> None:
    """Sets the policy named by records that give none."""
    _writer().policy = policy


def say(message: str) -> None:
    """Prints `tokensan: message` on stderr, with no control character left in it."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message)
    _print(f"tokensan: {text}\n")


def warn_once(key: object, message: str) -> None:
    if key not in _warned and len(_warned) < _MAX_WARNINGS:
        _warned.add(key)
        say(message)


@atexit.register
def flush() -> None:
    """Writes out the counts of repeats, which otherwise happens once a second."""
    if _current is not None:
        _current.flush(patience=1.0)


def _writer() -> _Writer:
    global _current
    with _creation_lock:
        if _current is None or _current.config is not settings():
            _current = _Writer(settings())
        return _current


def _start_afresh_in_child() -> None:
    """The parent's locks may be held, its timer is gone, and its counts are its own to write."""
    global _current, _creation_lock
    _creation_lock = threading.RLock()
    if (parent := _current) is not None:
        _current = _Writer(parent.config)
        _current.policy, _current.warned_of_disk = parent.policy, parent.warned_of_disk


os.register_at_fork(after_in_child=_start_afresh_in_child)


def _datagram(record: Record, extra: Record) -> bytes:
    line = _render(record | extra).encode()
    if len(line) > supervisor_link.MAX_LINE_BYTES:
        names = (*COMMON_FIELDS, "call_id", "outcome", "reason")
        line = _render({name: record[name] for name in names if name in record} | extra).encode()
    return line[: supervisor_link.MAX_LINE_BYTES]


def _announce(record: Record) -> None:
    headline = announcement.headline(record)
    if headline and not record["rank"]:
        warn_once(headline, f"{headline}; trace in {settings().trace_dir}")
    for warning in announcement.warnings(record):
        warn_once(warning, warning)


def _print(text: str) -> None:
    with contextlib.suppress(Exception):  # stderr may be closed, or None
        sys.stderr.write(text)
        sys.stderr.flush()


def _stack() -> list[str]:
    lines: list[str] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and len(lines) < STACK_DEPTH:
        if not frame.f_globals.get("__name__", "").startswith(OWN_MODULES):
            lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}")
        frame = frame.f_back
    return lines[::-1]


def _render(record: Record) -> str:
    return _renderer()({name: _plain(value) for name, value in record.items()}) + "\n"


@functools.cache
def _renderer() -> Callable[[Record], str]:
    try:
        from structlog.processors import JSONRenderer
    except Exception:  # not importable beside this command, or the interpreter is shutting down
        return json.dumps
    # Used directly: structlog's global configuration belongs to the host.
    renderer = JSONRenderer()
    return lambda record: str(renderer(None, "", record))


def _plain(value: object) -> object:
    """`value` in the types of strict JSON, which has no NaN."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)
