"""The spans of a stored trace of any size."""

from collections.abc import Iterable, Iterator

from tokensan.exporters.spans import RUN_EVENTS, Span, SpanBuilder
from tokensan.tracer.read.entry import Batch
from tokensan.tracer.read.incidents import Trace
from tokensan.tracer.read.spool import Spool
from tokensan.tracer.report.overview import Overview


class StoredSpans:
    """Reads all the records at once, and may raise `TraceError`. To be iterated once.

    With a `limit`, only that many incidents of each cause and site become spans, oldest first.
    """

    def __init__(self, batches: Iterable[Batch], limit: int = 0) -> None:
        self.left_out = 0
        self._limit = limit
        self._run_events = Spool()
        self._trace = Trace(self._noting_run_events(batches))
        self._overview = Overview((), self._trace.history)

    def __iter__(self) -> Iterator[Span]:
        builder, trace = SpanBuilder(), self._trace
        run_events = self._run_events.finish()
        for row in range(len(run_events.marks)):
            yield from builder.of_run(run_events.load(row).record)
        for incident in trace:
            if incident.is_notice:
                self._overview.notices.add(incident)
                continue
            alike = self._overview.faults.add(incident)
            if 0 < self._limit < alike.count:
                self.left_out += 1
                continue
            hops = (hop.record for hop in incident.all_hops())
            yield from builder.of_incident(incident, hops, trace.history)

    def totals(self) -> str:
        """What has been iterated, in the words of `explain`."""
        return self._overview.totals()

    def _noting_run_events(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            if events := [entry for entry in batch if entry.event in RUN_EVENTS]:
                self._run_events.add(events, keys=[0] * len(events), marks=[0] * len(events))
            yield batch
