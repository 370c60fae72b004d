"""What the supervisor tells the operator: what is guarded, and at the end what happened."""

import contextlib
import os
import shlex
import time
from collections import deque

from tokensan.tracer.read.incidents import Incident
from tokensan.tracer.read.tracker import IncidentTracker
from tokensan.tracer.records import ABOUT_THE_RUN, Event, Record, Severity
from tokensan.tracer.report.text_report import render_incident
from tokensan.tracer.settings import Settings
from tokensan.tracer.write import announcement
from tokensan.tracer.write.flood import incidents_counted
from tokensan.tracer.write.writer import say, to_stderr, warn_once

_PATIENCE_SECONDS = 120
_HELD_RECORDS = 500  # from each end of the run
_WHY_UNGUARDED = (
    "no process has imported torch with the start-up hook loaded "
    "(python -I, -E or -S skips it, as does resetting PYTHONPATH)"
)


class Summary:
    """Built from the records as they pass, since the trace on disk may lack some of them."""

    def __init__(self, config: Settings) -> None:
        self.engine_stopped = False
        self._config = config
        self._started = time.monotonic()
        self._guarded = False
        self._why_unguarded = _WHY_UNGUARDED
        self._tracker = IncidentTracker()
        self._earliest: list[Record] = []
        self._latest: deque[Record] = deque(maxlen=_HELD_RECORDS)
        self._requests = self._calls = self._outcomes = 0  # written ones
        self._counted_requests = self._counted_calls = self._repeats = 0
        self._folders = {str(config.trace_dir): None}

    def add(self, record: Record) -> None:
        event = record["event"]
        if event == Event.ENGINE_STOPPED:
            self.engine_stopped = True
        elif event == Event.PROBES:
            self._announce(record)
        elif event == Event.PROBE_ERROR:
            self._why_unguarded = "see the warnings above"
        elif event == Event.REPEATS and record.get("site_severity") == Severity.FAULT:
            self._repeats += record["count"]
            if record["site"] == Event.OUTCOME:
                self._counted_requests += incidents_counted(record)
            else:
                self._counted_calls += incidents_counted(record)
        elif event not in ABOUT_THE_RUN:
            self._guarded = True  # the hook API checks ids without announcing itself
            self._outcomes += event == Event.OUTCOME and record["severity"] == Severity.FAULT
            has_room = len(self._earliest) < _HELD_RECORDS
            (self._earliest if has_room else self._latest).append(record)
        if fallback := record.get("stored_in"):
            self._folders[fallback] = None
        self._tracker.add(record)

    def tick(self) -> None:
        self._count(self._tracker.closed())
        if not self._guarded and time.monotonic() - self._started > _PATIENCE_SECONDS:
            warn_once("unguarded", f"warning: nothing is guarded yet: {self._why_unguarded}")

    def print_report(self, *, is_complete: bool = True) -> None:
        self._count(self._tracker.flush())
        if not self._guarded:
            say(f"warning: nothing was guarded: {self._why_unguarded}")
        if not is_complete:
            say("warning: rotation deleted records unread, so this count and the metrics are low")
        # A worker may have written a request's hops while the scheduler only counted its outcome.
        overlap = min(self._counted_requests, max(self._requests - self._outcomes, 0))
        only_counted = self._counted_requests - overlap + self._counted_calls
        total = self._requests + self._calls + only_counted
        if not total and not self._repeats and not self.engine_stopped:
            if self._guarded and is_complete:
                say("no incidents")
            return
        shown = self._first_and_last()
        if shown:
            report = "\n\n".join(map(render_incident, shown))
            to_stderr(f"\n{report}\n\n")
        facts = [f"{total} incident{'s' * (total != 1)}"]
        if len(shown) < total:
            unwritten = f", {only_counted} only counted" if only_counted else ""
            facts[0] += f" ({len(shown)} shown{unwritten})"
        if self._repeats:
            facts.append(f"{self._repeats} further records counted as repeats")
        if self.engine_stopped:
            facts.append("the engine was stopped")
        folders = shlex.join(map(_shortened, self._folders))
        say(f"{', '.join(facts)}; for the full report: tokensan explain {folders}")

    def _announce(self, record: Record) -> None:
        self._why_unguarded = "see the warnings above"
        if headline := announcement.headline(record):
            where = "" if self._guarded else f"; trace in {_shortened(str(self._config.trace_dir))}"
            warn_once(headline, headline + where)
            self._guarded = True
        for warning in announcement.warnings(record):
            warn_once(warning, warning)

    def _count(self, incidents: list[Incident]) -> None:
        for found in incidents:
            if not (found.is_notice or found.resumed):
                self._calls += found.request_id is None
                self._requests += found.request_id is not None

    def _first_and_last(self) -> list[Incident]:
        """Return the first two incidents, and the last: if the engine died, it died of that one.

        Assembled anew, because an incident may close long before its outcome is known.
        """
        tracker = IncidentTracker()
        tracker.history = self._tracker.history
        for record in (*self._earliest, *self._latest):
            tracker.add(record)
        faults = [found for found in tracker.flush() if not (found.is_notice or found.resumed)]
        faults.sort(key=lambda found: found.first.get("time") or "")
        return faults[:2] + faults[2:][-1:]


def _shortened(folder: str) -> str:
    with contextlib.suppress(OSError):  # the working directory may be gone
        relative = os.path.relpath(folder)
        if not relative.startswith((".", "-")):
            return relative
    return folder
