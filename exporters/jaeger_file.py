"""Writes spans in the JSON that Jaeger's upload page opens."""

import contextlib
import functools
import itertools
import operator
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from tokensan.exporters.resources import resource_of
from tokensan.exporters.spans import Span
from tokensan.tracer import codec

_TYPES = {bool: "bool", int: "int64", float: "float64"}
_EXACT_IN_JAVASCRIPT = 2**53  # the page would round a larger garbage id

_Row = tuple[str, int, bytes]  # a span's trace id, the number of its run, and its JSON


def write_jaeger_file(spans: Iterable[Span], file: BinaryIO) -> int:
    """Returns how many spans there were. An incident's must come together, the root first.

    Raises OSError or `sqlite3.Error` if a disk is full.
    """
    run_ids: list[str | None] = []
    total = 0
    file.write(b'{"data":[')
    for trace_id, rows in itertools.groupby(_by_trace(spans, run_ids), operator.itemgetter(0)):
        file.write(b'%s\n{"traceID":"%s","spans":[' % (b"," * bool(total), trace_id.encode()))
        used: set[int] = set()
        for _, run, encoded in rows:
            file.write(b"," + encoded if used else encoded)
            used.add(run)
            total += 1
        processes = [b'"p%d":%s' % (run, _process(run_ids[run])) for run in sorted(used)]
        file.write(b'],"processes":{%s}}' % b",".join(processes))
    file.write(b"\n]}\n")
    return total


def _by_trace(spans: Iterable[Span], run_ids: list[str | None]) -> Iterator[_Row]:
    """Incidents that join one caller's trace must share an entry, however far apart they come.

    So those wait in a temporary database, and come last. Adds each new run to `run_ids`.
    """
    runs: dict[str | None, int] = {}

    def row(span: Span) -> _Row:
        trace_id, run = f"{span.trace_id:032x}", runs.setdefault(span.run_id, len(runs))
        if run == len(run_ids):
            run_ids.append(span.run_id)
        return trace_id, run, codec.encode(_span(span, trace_id, f"p{run}"))

    with contextlib.closing(sqlite3.connect("")) as database:
        database.execute("pragma page_size = 32768")  # a span is about two kilobytes
        database.execute("create table spans (trace, run, json)")
        for _, together in itertools.groupby(spans, operator.attrgetter("trace_id")):
            root = next(together)
            rows = map(row, itertools.chain([root], together))  # noqa: B031
            if root.parent_id is None:
                yield from rows
            else:
                database.executemany("insert into spans values (?, ?, ?)", rows)
        database.execute("create index by_trace on spans (trace)")
        yield from database.execute("select * from spans order by trace, rowid")


def _span(span: Span, trace_id: str, process_id: str) -> dict[str, object]:
    tags = _tags(span.tags.items())
    if span.error is not None:
        tags.append({"key": "error", "type": "bool", "value": True})
        tags.append({"key": "otel.status_description", "type": "string", "value": span.error})
    references = []
    if span.parent_id is not None:
        parent = f"{span.parent_id:016x}"
        references.append({"refType": "CHILD_OF", "traceID": trace_id, "spanID": parent})
    return {
        "traceID": trace_id,
        "spanID": f"{span.span_id:016x}",
        "operationName": span.name,
        "references": references,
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
        {"key": key, "type": "string", "value": value} if type(value) is str else _tag(key, value)
        for key, value in tags
    ]


def _tag(key: str, value: Any) -> dict[str, object]:
    if (kind := _TYPES.get(type(value))) and abs(value) < _EXACT_IN_JAVASCRIPT:
        return {"key": key, "type": kind, "value": value}
    return {"key": key, "type": "string", "value": str(value)}
