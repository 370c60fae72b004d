"""Follows a run's records as they are written, and hands them to the summary and the exporters."""

import contextlib
import select
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tokensan.cli.supervisor.summary import Summary
from tokensan.tracer.read.follow import Follower, parse_or_skip
from tokensan.tracer.records import TRACE_FILE_NAME, Record
from tokensan.tracer.settings import Settings
from tokensan.tracer.write import fallback, supervisor_link
from tokensan.tracer.write.heartbeat import Beat
from tokensan.tracer.write.rotation.handover import Inbox
from tokensan.tracer.write.writer import warn_once

if TYPE_CHECKING:
    from tokensan.exporters.live import LiveExport

_POLL_SECONDS = 0.1
_EXPORT_PATIENCE = 4.0


class Monitor:
    """Works in a thread of its own, so that nothing here can delay a signal to the command."""

    def __init__(self, config: Settings, receiver: supervisor_link.Receiver) -> None:
        self.summary = Summary(config)
        self._config = config
        self._receiver = receiver
        self._inbox = Inbox(config.trace_dir)
        live_file = config.trace_dir / TRACE_FILE_NAME
        self._follower = Follower(live_file, from_start=False, inbox=self._inbox)
        self._export: LiveExport | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="monitor", daemon=True)

    def start(self) -> None:
        self._inbox.ensure()
        self._thread.start()

    def stop(self) -> None:
        """Returns once every record written so far has been seen."""
        self._stopping.set()
        self._thread.join()
        self._catch_up()

    def finish(self) -> None:
        self._catch_up()
        self._follower.close()
        self._inbox.close()
        with _surviving("the report"):
            self.summary.print_report(is_complete=not self._inbox.has_missed_a_file)
        if self._export is not None:
            with _surviving("export"):
                self._export.close(_EXPORT_PATIENCE)

    def _watch(self) -> None:
        with _surviving("export"):
            from tokensan.exporters.live import LiveExport  # here, so the command starts sooner

            self._export = LiveExport(self._config)
        while not self._stopping.is_set():
            self._catch_up()
            with _surviving("the report"):
                self.summary.tick()
            if self._export is not None:
                with _surviving("export"):
                    self._export.tick()
            select.select([self._receiver], [], [], _POLL_SECONDS)

    def _catch_up(self) -> None:
        with _surviving("following the trace"):
            for record in self._new_records():
                if record.get("run_id") == self._config.run_id:  # other runs may share the file
                    self._take(record)

    def _new_records(self) -> Iterator[Record]:
        yield from self._follower.poll()
        while self._follower.behind:
            yield from self._follower.poll()
        for record in self._received_records():
            warn_once("disk", f"warning: {record.pop('disk_problem', None)}")
            stored_in = record.get("stored_in")
            fallback.leave_note(self._config, Path(stored_in) if stored_in else None)
            yield record

    def _received_records(self) -> Iterator[Record]:
        """Yield the records that came by the socket, and pass on the heartbeats among them."""
        for line in self._receiver.receive():
            if beat := Beat.parse(line):
                if self._export is not None:
                    self._export.hear(beat)
            elif record := parse_or_skip(line):
                yield record

    def _take(self, record: Record) -> None:
        with _surviving("the report"):
            self.summary.add(record)
        if self._export is not None:
            with _surviving("export"):
                self._export.feed(record)


@contextlib.contextmanager
def _surviving(job: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        warn_once(job, f"warning: {job} failed, which does not affect the command: {cause}")
