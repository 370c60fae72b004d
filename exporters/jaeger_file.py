"""Writes spans in the JSON that Jaeger's upload page opens."""

import contextlib
import functools
import itertools
import operator
import sqlite3
from collections.abc import Iterable
from typing import Any, BinaryIO

from tokensan.exporters.resources import resource_of
from tokensan.exporters.spans import Span
from tokensan.tracer import codec

_TYPES = {bool: "bool", int: "int64", float: "float64"}
_EXACT_IN_JAVASCRIPT = 2**53  # the page would round a larger garbage id


def write_jaeger_file(spans: Iterable[Span], file: BinaryIO) -> int:
    """Returns how many spans there were. Raises OSError or `sqlite3.Error` if a disk is full.

    Incidents that share a caller's trace must share an entry, however far apart they come, so the
    spans are grouped in a temporary database and not in memory.
    """
    runs: dict[str | None, int] = {}

    def row(span: Span) -> tuple[str, int, bytes]:
        run = runs.setdefault(span.run_id, len(runs))
        return f"{span.trace_id:032x}", run, codec.encode(_span(span, f"p{run}"))

    with contextlib.closing(sqlite3.connect("")) as database:
        database.execute("pragma page_size = 32768")  # a span is about two kilobytes
        database.execute("create table spans (trace, run, json)")
        total = database.executemany("insert into spans values (?, ?, ?)", map(row, spans)).rowcount
        database.execute("create index by_trace on spans (trace)")
        rows = database.execute("select * from spans order by trace, rowid")
        run_ids = list(runs)
        file.write(b'{"data":[')
        for count, (trace_id, group) in enumerate(itertools.groupby(rows, operator.itemgetter(0))):
            file.write(b'%s\n{"traceID":"%s","spans":[' % (b"," * bool(count), trace_id.encode()))
            used: set[int] = set()
            for _, run, encoded in group:
                file.write(b"," * bool(used) + encoded)
                used.add(run)
            processes = (b'"p%d":%s' % (run, _process(run_ids[run])) for run in sorted(used))
            file.write(b'],"processes":{%s}}' % b",".join(processes))
        file.write(b"\n]}\n")
    return total


def _span(span: Span, process_id: str) -> dict[str, object]:
    trace_id = f"{span.trace_id:032x}"
    tags = _tags(span.tags.items())
    if span.error is not None:
        tags += _tags([("error", True), ("otel.status_description", span.error)])
    parents = [] if span.parent_id is None else [f"{span.parent_id:016x}"]
    return {
        "traceID": trace_id,
        "spanID": f"{span.span_id:016x}",
        "operationName": span.name,
        "references": [
            {"refType": "CHILD_OF", "traceID": trace_id, "spanID": parent} for parent in parents
        ],
        "startTime": span.start,
        "duration": span.duration,
        "tags": tags,
        "logs": [],
        "processID": process_id,
    }


@functools.lru_cache(maxsize=256)
def _process(run_id: str | None) -> bytes:
    attributes = dict(resource_of(run_id).attributes)
    service = attributes.pop("service.name")
    return codec.encode({"serviceName": service, "tags": _tags(attributes.items())})


def _tags(tags: Iterable[tuple[str, Any]]) -> list[dict[str, object]]:
    return [
        {"key": key, "type": kind, "value": value}
        if (kind := _TYPES.get(type(value))) and abs(value) < _EXACT_IN_JAVASCRIPT
        else {"key": key, "type": "string", "value": str(value)}
        for key, value in tags
    ]
