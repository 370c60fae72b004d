"""The spans of a stored trace."""

from collections import Counter
from collections.abc import Iterator

from tokensan.exporters.spans import Span, SpanBuilder
from tokensan.tracer.read.incidents import Trace
from tokensan.tracer.report.overview import Overview


class StoredSpans:
    """To be iterated once. A `limit` keeps the oldest incidents of each cause and site."""

    def __init__(self, trace: Trace, limit: int = 0) -> None:
        self.left_out = 0
        self._trace, self._limit = trace, limit
        self._overview = Overview((), trace.history)

    def __iter__(self) -> Iterator[Span]:
        builder = SpanBuilder()
        alike: Counter[tuple[str, str | None]] = Counter()
        for record in self._trace.run_records:
            yield from builder.of_run(record)
        for incident in self._trace:
            if incident.is_notice:
                self._overview.notices.add(incident)
                continue
            self._overview.faults.add(incident)
            alike[incident.cause, incident.origin] += 1
            if alike[incident.cause, incident.origin] > self._limit > 0:
                self.left_out += 1
            else:
                yield from builder.of_incident(incident, self._trace.history)

    def totals(self) -> str:
        """Return the count of what has been iterated, in the words of `explain`."""
        return self._overview.totals()
