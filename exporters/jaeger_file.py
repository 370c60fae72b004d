"""Writes spans in the JSON that Jaeger's upload page opens."""

import contextlib
import itertools
import operator
import sqlite3
from collections.abc import Iterable
from typing import BinaryIO

from tokensan.exporters.resources import resource_of
from tokensan.exporters.spans import Span
from tokensan.tracer import codec

_TYPES = {str: "string", bool: "bool", int: "int64", float: "float64"}
_EXACT_IN_JAVASCRIPT = 2**53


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
            processes = {f"p{run}": _process(run_ids[run]) for run in sorted(used)}
            file.write(b'],"processes":%s}' % codec.encode(processes))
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


def _process(run_id: str | None) -> dict[str, object]:
    attributes = dict(resource_of(run_id).attributes)
    return {"serviceName": attributes.pop("service.name"), "tags": _tags(attributes.items())}


def _tags(tags: Iterable[tuple[str, object]]) -> list[dict[str, object]]:
    typed: list[dict[str, object]] = []
    for key, value in tags:
        kind = _TYPES.get(type(value))
        if kind is None or (isinstance(value, int) and abs(value) >= _EXACT_IN_JAVASCRIPT):
            kind, value = "string", str(value)  # the page would round a garbage id
        typed.append({"key": key, "type": kind, "value": value})
    return typed
