"""Draws incidents by cause and host over time, so that a burst or one bad pod stands out."""

import math
from collections import defaultdict
from datetime import datetime, timezone

from tokensan.tracer.read.incidents import Incident
from tokensan.tracer.text import printable

BARS = ".\u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588"
_COLUMNS, _MAX_ROWS = 24, 20


class Timeline:
    def __init__(self) -> None:
        self._times: defaultdict[tuple[str, str], list[float]] = defaultdict(list)

    def add(self, incident: Incident) -> None:
        if incident.time is not None:
            self._times[incident.cause, incident.first["host"] or "?"].append(incident.time)

    def lines(self) -> list[str]:
        """Return a heading, and a row for each cause and host: the latest first, on one scale."""
        series = sorted(self._times.items(), key=lambda item: -max(item[1]))
        if len(series) > _MAX_ROWS:
            rest = [time for _, times in series[_MAX_ROWS - 1 :] for time in times]
            series[_MAX_ROWS - 1 :] = [(("(others)", f"{len(series) - _MAX_ROWS + 1} rows"), rest)]
        if not series:
            return []
        start = min(min(times) for _, times in series)
        end = max(max(times) for _, times in series)
        columns = [_counts(times, start, max(end - start, 1)) for _, times in series]
        peak = max(map(max, columns))
        rows = [("count", "cause", "host", "over time".ljust(_COLUMNS), "last")]
        for ((cause, host), times), counts in zip(series, columns, strict=True):
            bars = "".join(BARS[math.ceil(count / peak * (len(BARS) - 1))] for count in counts)
            rows.append(
                (f"{len(times):,}", printable(cause), printable(host), bars, clock(max(times)))
            )
        a, b, c = (max(len(row[column]) for row in rows) for column in range(3))
        heading = f"incidents from {clock(start)} to {clock(end)} UTC; the tallest bar is {peak:,}"
        return [
            heading,
            *(f"{n:>{a}}  {x:{b}}  {y:{c}}  {bars}  {last}" for n, x, y, bars, last in rows),
        ]


def _counts(times: list[float], start: float, span: float) -> list[int]:
    counts = [0] * _COLUMNS
    for time in times:
        counts[min(int((time - start) / span * _COLUMNS), _COLUMNS - 1)] += 1
    return counts


def clock(time: float) -> str:
    try:
        return datetime.fromtimestamp(time, timezone.utc).strftime("%Y-%m-%d %H:%M:%S")
    except (OverflowError, ValueError):
        return "?"
