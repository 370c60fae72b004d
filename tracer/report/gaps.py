"""Says what a trace cannot show, so that "no incident" is never taken for more than it is."""

import bisect
import contextlib
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Container, Iterator
from pathlib import Path

from tokensan.tracer.read.history import Start
from tokensan.tracer.read.incidents import Trace
from tokensan.tracer.read.schema import seconds
from tokensan.tracer.read.tally import Tally
from tokensan.tracer.records import TRACE_FILE_NAME
from tokensan.tracer.report.sharing import listed
from tokensan.tracer.report.timeline import clock
from tokensan.tracer.text import counted, printable
from tokensan.tracer.write import fallback, switch
from tokensan.tracer.write.flood import ECHO_BURST
from tokensan.tracer.write.trace_file import STEM

_NO_ENGINE = {"torch", "transformers"}
_MAX_CAUSES = 5


class Gaps:
    """Iterating gives a sentence for each gap in the trace's period, safe to print."""

    def __init__(
        self, trace: Trace, tally: Tally, request: str | None = None, *, to_share: bool = False
    ) -> None:
        self._trace, self._history, self._tally = trace, trace.history, tally
        self._request, self._to_share = request, to_share
        self._since, self._until = trace.history.window
        traces = (file for file in tally.files if file.name.startswith(STEM))
        self._folders = tally.folders | {file.parent for file in traces}
        starts = [start for run in self._history.runs.values() for start in run.starts]
        self._starts_on: defaultdict[str | None, list[float]] = defaultdict(list)
        for start in sorted(starts, key=lambda start: start.time):
            self._starts_on[start.host].append(start.time)
        self._running = {
            switch.run_id_of(path) for folder in self._folders for path in _switches_in(folder)
        }
        self._starts = [start for start in starts if self._may_be_in_the_period(start)]

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(
            self._unguarded(),
            self._bare_hosts(),
            self._cut_short(),
            self._deleted(),
            self._stored_elsewhere(),
            self._files_left_out(),
            self._only_counted(),
        )

    def _is_alive(self, start: Start) -> bool:
        if start.end is not None or start.run_id not in self._running:
            return False
        starts = reversed(self._history.runs[start.run_id].starts)
        return start is next(each for each in starts if each.host == start.host)

    def _may_be_in_the_period(self, start: Start) -> bool:
        end = start.end
        if end is None and not self._is_alive(start):  # it was over once its host began another
            times = self._starts_on[start.host]
            is_latest = start is self._history.runs[start.run_id].starts[-1]
            heard = self._history.last_heard[start.run_id] if is_latest else start.time
            later = bisect.bisect_right(times, heard)
            end = times[later] if later < len(times) else None
        return start.time <= self._until and (math.inf if end is None else end) >= self._since

    def _unguarded(self) -> Iterator[str]:
        history = self._history
        guarded = {run_id for run_id, run in history.runs.items() if run.adapters}
        guarded |= history.with_findings
        if not (guarded or self._tally.says_guarded or history.repeated_faults):
            if history.started or history.probes:
                yield "nothing was guarded: no probe attached in any process"
            else:
                yield "nothing here says what was guarded, if anything; a trace folder does"
        elif bare := {start.run_id for start in self._starts} - guarded:
            yield f"nothing was guarded in {self._runs(bare)}: no probe attached there"
        elif history.started and not self._starts and not history.with_findings:
            yield "nothing was guarded in this period: no run of this trace falls in it"

    def _bare_hosts(self) -> Iterator[str]:
        """Name the hosts of a fleet whose latest run has none of the adapters that others have."""
        latest = {host: run for run in self._history.runs.values() for host in run.hosts}
        bare = {host for host, run in latest.items() if not run.adapters - _NO_ENGINE}
        if bare and len(bare) < len(latest):
            hosts = listed(bare, "host", to_share=self._to_share)
            yield f"no engine's probes attached on {hosts}, unlike the other hosts"

    def _cut_short(self) -> Iterator[str]:
        unended = (start for start in self._starts if start.end is None)
        if runs := {start.run_id for start in unended if not self._is_alive(start)}:
            yield (
                f"{self._runs(runs)} {'was' if len(runs) == 1 else 'were'} cut short, or copied "
                "while running: there is no run_end record, and no live process was found"
            )

    def _deleted(self) -> Iterator[str]:
        for record in self._history.deleted:
            until = seconds(record["time"]) or 0
            if until < self._since:
                continue
            causes = [(n, c) for c, n in (record.get("causes") or {}).items() if type(n) is int]
            details = [counted(record.get("count") or 0, "record")]
            details += [f"{n:,} of {printable(c)}" for n, c in sorted(causes)[::-1][:_MAX_CAUSES]]
            on = "" if self._to_share else f" on {printable(record['host'])}"
            yield (
                f"rotation{on} deleted about "
                f"{counted(record.get('incidents') or 0, 'more incident')} "
                f"({'; '.join(details)}), up to {clock(until)}; TOKENSAN_TRACE_MAX_MB sets the cap"
            )

    def _stored_elsewhere(self) -> Iterator[str]:
        runs = self._history.runs
        past = {run_id for run_id in runs if runs[run_id].starts}
        past -= {start.run_id for start in self._starts}
        read = {_run_of_fallback(folder) for folder in self._folders}
        unread: dict[str, Path | None] = {**unread_fallbacks(self._tally, runs, self._since)}
        lost = set()
        for path in (path for folder in self._folders for path in folder.glob("records-*")):
            note = fallback.NOTE_NAME.match(path.name)
            if note and note["fate"] == "lost":
                lost.add(note["run_id"])
            elif note and note["run_id"] not in read:
                unread.setdefault(note["run_id"], fallback.path_in(path))
        if lost := lost - past:
            yield f"some records of {self._runs(lost)} are lost: their folder was full or gone"
        for run_id in sorted(unread.keys() - past):
            folder = None if self._to_share else unread[run_id]
            place = printable(folder, 1000) if folder else "a temporary folder on its host"
            yield f"records of {self._runs({run_id})} went to {place}, which was not read"

    def _files_left_out(self) -> Iterator[str]:
        files = self._tally.files
        for folder in sorted(self._folders - self._tally.folders):
            if left := {*folder.glob(f"{STEM}*.jsonl")} - files:
                place = "its folder" if self._to_share else printable(folder, 1000)
                yield f"the trace has {counted(len(left), 'more file')} in {place}; give the folder"

    def _only_counted(self) -> Iterator[str]:
        if self._tally.says_incidents and not self._tally.records:
            yield "the log's last line counts incidents, and their records are not in it"
        if self._request is None or any(each.concerns(self._request) for each in self._trace):
            return
        if repeats := self._history.repeated_faults.total():
            yield f"{counted(repeats, 'fault record')} were only counted, and name no request"
        elif not self._history.probes and sum(1 for _ in self._trace) >= ECHO_BURST:
            yield "a log shows only some incidents of a flood; the trace folder has more"

    def _runs(self, run_ids: set[str] | set[str | None]) -> str:
        names = listed(run_ids, "run", to_share=self._to_share)
        return names if self._to_share else f"run{'s' * (len(run_ids) > 1)} {names}"


def unread_fallbacks(tally: Tally, runs: Container[str | None], since: float) -> dict[str, Path]:
    """Return by run the temporary folders here that stand in for what was read, and were not."""
    given = tally.folders | tally.files
    given |= {file.parent for file in tally.files if file.name.startswith(STEM)}
    read = {*map(_run_of_fallback, given)}
    found = {}
    for folder, instead_of in fallback.fallback_folders().items():
        meant = instead_of and Path(os.path.realpath(instead_of))
        run_id = _run_of_fallback(folder) or ""
        if run_id not in read and (run_id in runs or (meant and given & {meant, *meant.parents})):
            with contextlib.suppress(OSError):
                if (folder / TRACE_FILE_NAME).stat().st_mtime >= since:
                    found[run_id] = folder
    return found


def _run_of_fallback(folder: Path) -> str | None:
    match = fallback.FOLDER_NAME.match(folder.name)
    return match["run_id"] if match else None


def _switches_in(folder: Path) -> list[Path]:
    try:
        return switch.running_switches(folder)
    except OSError:
        return []
