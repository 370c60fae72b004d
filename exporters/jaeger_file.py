"""Writes spans in the JSON that Jaeger's upload page opens."""

from collections.abc import Iterable
from typing import Any, BinaryIO

from tokensan.exporters.resources import resource_of
from tokensan.exporters.spans import Span
from tokensan.tracer import codec

_TYPES = {bool: "bool", int: "int64", float: "float64"}
_EXACT_IN_JAVASCRIPT = 2**53  # the page would round a larger garbage id


def write_jaeger_file(spans: Iterable[Span], file: BinaryIO) -> int:
    """Write one entry for each trace, and return how many spans there were."""
    traces: dict[int, list[Span]] = {}
    for span in spans:
        traces.setdefault(span.trace_id, []).append(span)
    file.write(b'{"data":[')
    for number, (trace_id, members) in enumerate(traces.items()):
        run_ids = dict.fromkeys(span.run_id for span in members)
        processes = {run_id: f"p{index}" for index, run_id in enumerate(run_ids)}
        entry = {
            "traceID": f"{trace_id:032x}",
            "spans": [_span(span, f"{trace_id:032x}", processes[span.run_id]) for span in members],
            "processes": {name: _process(run_id) for run_id, name in processes.items()},
        }
        file.write((b",\n" if number else b"\n") + codec.encode(entry))
    file.write(b"\n]}\n")
    return sum(map(len, traces.values()))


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


def _process(run_id: str | None) -> dict[str, object]:
    attributes = dict(resource_of(run_id).attributes)
    service = attributes.pop("service.name")
    return {"serviceName": service, "tags": _tags(attributes.items())}


def _tags(tags: Iterable[tuple[str, Any]]) -> list[dict[str, object]]:
    return [_tag(key, value) for key, value in tags]


def _tag(key: str, value: Any) -> dict[str, object]:
    if (kind := _TYPES.get(type(value))) and abs(value) < _EXACT_IN_JAVASCRIPT:
        return {"key": key, "type": kind, "value": value}
    return {"key": key, "type": "string", "value": str(value)}
