"""Writes this process's records. It runs inside a server, so nothing here raises or waits.

A record passes structlog's processors: context, time, redaction, bounds, stack, flood limit.
"""

import atexit
import contextlib
import os
import sys
import threading
from pathlib import Path
from typing import Any

import structlog

from tokensan.tracer.policies import Policy
from tokensan.tracer.records import COMMON_FIELDS, FORMAT_VERSION, Event, Record, Severity
from tokensan.tracer.settings import Settings, settings
from tokensan.tracer.write import (
    announcement,
    fallback,
    log_mark,
    notebook,
    processors,
    supervisor_link,
    trace_file,
)
from tokensan.tracer.write.flood import Admission, FloodGate
from tokensan.tracer.write.rotation.rotator import Rotator, is_full

_FLUSH_SECONDS = 1.0
_MAX_WARNINGS = 1000


class _Writer:
    """The state of one process under one set of settings."""

    def __init__(self, config: Settings) -> None:
        self.config = config
        self.policy = config.policy
        self.warned_of_disk = False
        self._max_bytes = int(config.trace_max_mb * 1_000_000)
        self.rotator = Rotator(self._max_bytes)
        self._notes_owed: set[Path | None] = set()  # where records went that the folder lacks
        self._lock = threading.RLock()  # re-entrant, for signal handlers and finalizers
        self._gate = FloodGate(self._max_bytes)
        self._supervisor = supervisor_link.Sender()
        self._timer: threading.Timer | None = None
        self._has_written = False
        self._unprinted_facts: list[Record] = []
        # Not from `structlog.get_logger`: structlog's global configuration belongs to the host.
        chain: list[Any] = [
            self._add_context,
            processors.add_time,
            processors.keep_valid_ids if config.record_ids else processors.TextHider(),
            processors.bound_strings,
            processors.add_stack,
            self._limit,
        ]
        self.log = structlog.BoundLogger(self, chain, {})

    def msg(self, record: Record, admission: Admission) -> Record:
        """Store a record that has come through the chain, and return it. structlog calls this."""
        if not admission.write:
            self._flush_soon()
            return record
        stored = {**record, "kept": True} if admission.keep else record
        line = processors.json_line(stored)
        with self._lock:
            self._store(record, line.encode())
        if record["event"] == Event.SERVER:
            self._unprinted_facts = [stored]
        elif admission.echo and notebook.is_interactive():
            if words := announcement.finding(stored) or notebook.in_words(record):
                say(f"{words}; trace in {self.config.trace_dir}")
        elif admission.echo:
            self._echo(stored)
        return record

    def _echo(self, record: Record) -> None:
        """Print a record. The first brings the server's facts, for a report made from the log."""
        facts, self._unprinted_facts = self._unprinted_facts, []
        marked = {log_mark.FIELD: mark} if (mark := log_mark.current()) else {}
        for each in (*facts, record):
            to_stderr(processors.json_line(each | marked))
        if finding := announcement.finding(record):
            say(finding)

    def _add_context(self, logger: object, method: str, fields: Record) -> Record:
        record = dict.fromkeys(COMMON_FIELDS)
        record.update(v=FORMAT_VERSION, run_id=self.config.run_id, policy=self.policy)
        record.update(host=os.uname().nodename, pid=os.getpid(), rank=_rank)
        return record | fields

    def _limit(self, logger: object, method: str, record: Record) -> Record:
        with self._lock:
            return {"record": record, "admission": self._gate.judge(record)}

    def flush(self, patience: float) -> None:
        with self._lock:
            self._timer = None
            repeats = self._gate.take_repeats()
        for fields in repeats:
            self.log.msg(Event.REPEATS, severity=Severity.NOTICE, **fields)
        with self._lock:
            self._leave_notes()
            self._supervisor.flush(patience)
            if self._supervisor.backlog:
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
            self._leave_notes()
            return
        except OSError as error:
            problem = f"cannot write the trace in {folder} ({error.strerror or error})"
        try:
            stand_in = fallback.fallback_folder(self.config)
            self._append(stand_in, line)
            problem = f"{problem}; writing to {stand_in} instead"
            extra: Record = {"stored_in": str(stand_in)}
            self._notes_owed.add(stand_in)
        except OSError:
            problem = f"{problem}, nor in a temporary folder; guarding goes on"
            extra = {"unwritten": True}
            self._notes_owed.add(None)
        self._leave_notes()
        # The supervisor warns once for all its processes.
        if not self._supervisor.send(_datagram(record, extra | {"disk_problem": problem})):
            self._warn_of_disk(problem)
        if self._supervisor.backlog:
            self._flush_soon()

    def _leave_notes(self) -> None:
        owed = self._notes_owed
        self._notes_owed = {each for each in owed if not fallback.leave_note(self.config, each)}

    def _append(self, folder: Path, line: bytes) -> None:
        try:
            size = trace_file.append(folder, line)
        except FileNotFoundError:
            trace_file.make_folder(folder)
            size = trace_file.append(folder, line)
            if self._has_written and folder == self.config.trace_dir:
                self._notes_owed.add(None)
                self._warn_of_disk(f"the trace folder {folder} vanished and was made again")
        if is_full(size, self._max_bytes):
            self.rotator.start(folder)

    def _warn_of_disk(self, message: str) -> None:
        if not self.warned_of_disk:
            self.warned_of_disk = True
            say(f"warning: {message}")


_current: _Writer | None = None
_rank: int | None = None
_warned: set[object] = set()
_creation_lock = threading.RLock()


def emit(event: str, severity: Severity = Severity.NOTICE, **fields: Any) -> Record:
    """Record an event, and return the record. Common fields not given are filled in or null."""
    record: Record = dict.fromkeys(COMMON_FIELDS) | {"event": event, "severity": severity}
    try:
        record = _writer().log.msg(event, severity=severity, **fields)
        if event == Event.ENGINE_STOPPED:
            _writer().flush(patience=1.0)  # the process may die without running its exit handlers
        elif event == Event.RUN_END:
            _close_log(record["run_id"])
        elif event == Event.PROBES and not supervisor_link.is_supervised_on_this_host():
            _announce(record)
    except Exception as error:
        warn_once("emit", f"warning: a {event} record was lost: {type(error).__name__}: {error}")
    return record


def end_run(config: Settings) -> None:
    """Record the end of a run with no supervisor, whichever settings are in force by now."""
    flush()
    with contextlib.suppress(Exception):
        if config.trace_dir.is_dir():  # a program that has removed it must not get it back
            last = _Writer(config)
            last.warned_of_disk = True
            last.log.msg(Event.RUN_END, severity=Severity.NOTICE, exit_status=None)
            last.rotator.finish(config.trace_dir)
    _close_log(config.run_id)


def set_rank(rank: int | None) -> None:
    global _rank
    _rank = rank


def set_policy(policy: Policy) -> None:
    """Sets the policy named by records that give none."""
    _writer().policy = policy


def say(message: str) -> None:
    """Prints `tokensan: message` on stderr, with no control character left in it."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message)
    to_stderr(f"tokensan: {text}\n")


def warn_once(key: object, message: str) -> None:
    if key not in _warned and len(_warned) < _MAX_WARNINGS:
        _warned.add(key)
        say(message)


@atexit.register
def flush() -> None:
    """Write the counts of repeats, as happens once a second anyway, and finish any rotation."""
    if _current is not None:
        _current.flush(patience=1.0)
        _current.rotator.finish(_current.config.trace_dir)


def _writer() -> _Writer:
    global _current
    with _creation_lock:
        if _current is None or _current.config is not settings():
            _current = _Writer(settings())
        return _current


def _start_afresh_in_child() -> None:
    """Give a forked child a new writer: the parent's locks may be held, and its timer is gone."""
    global _current, _creation_lock
    _creation_lock = threading.RLock()
    if (parent := _current) is not None:
        _current = _Writer(parent.config)
        _current.policy, _current.warned_of_disk = parent.policy, parent.warned_of_disk


os.register_at_fork(after_in_child=_start_afresh_in_child)


def _datagram(record: Record, extra: Record) -> bytes:
    line = processors.json_line(record | extra).encode()
    if len(line) > supervisor_link.MAX_LINE_BYTES:
        names = (*COMMON_FIELDS, "call_id", "outcome", "reason")
        line = processors.json_line(
            {name: record[name] for name in names if name in record} | extra
        ).encode()
    return line[: supervisor_link.MAX_LINE_BYTES]


def _close_log(run_id: str) -> None:
    if closing := log_mark.closing(run_id):
        say(closing)


def _announce(record: Record) -> None:
    headline = announcement.headline(record)
    if headline and not record["rank"]:
        warn_once(headline, f"{headline}; trace in {settings().trace_dir}")
    for warning in announcement.warnings(record):
        warn_once(warning, warning)


def to_stderr(text: str) -> None:
    with contextlib.suppress(Exception):  # stderr may be closed, or None
        sys.stderr.write(text)
        sys.stderr.flush()
