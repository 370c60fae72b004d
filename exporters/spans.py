"""Turns incidents, and what happens to a run, into spans.

Spans here are plain data, whichever way they leave. Every id is a digest of the records, so the
supervisor, a sidecar and a later `tokensan export` all build the same trace.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from cachetools import LRUCache

from tokensan.tracer import codec
from tokensan.tracer.places import describe_origin
from tokensan.tracer.read.history import History, Run
from tokensan.tracer.read.incidents import Incident, precedence
from tokensan.tracer.read.schema import FIELD_TYPES, seconds
from tokensan.tracer.records import TRACEPARENT, Cause, Event, Record
from tokensan.tracer.report.diagnosis import diagnose
from tokensan.tracer.report.narrative import what_happened
from tokensan.tracer.text import printable

Tags = dict[str, str | int | float | bool]

RUN_EVENTS = frozenset({Event.PROBES, Event.POLICY_SWITCH, Event.PROBE_ERROR, Event.ENGINE_STOPPED})
MAX_TAG_LENGTH = 2048
_MAX_TAGS = 64
_NUMBERS = (int, float, bool)
_REMEMBERED = 16384
_LAST_MICROSECOND = 2**63 // 1000 - 1  # collectors count nanoseconds in 64 bits
_NOT_TAGS = frozenset(
    {
        *("v", "time", "event", "severity", "kept", "unwritten", "stored_in", "disk_problem"),
        # A trace file is private to its owner, and a collector is not.
        *("prompt_token_ids", "constraint_values"),
    }
)
_OBJECTS = ("weight", "kv_mismatch")
_OF_THE_REQUEST = ("endpoint", "constraints", "lora", "prompt_length")
_OF_THE_ORIGIN = ("run_id", "engine_request_id", "call_id", "bound", "step", "position", "policy")
_WHAT_PROBES_SAY = ("run_id", "adapter", "model", "mode", "attached", "missing")
_WHICH_RECORD = ("run_id", "event", "time", "host", "pid", "rank", "step", "position", "value")


class Span(NamedTuple):
    name: str
    trace_id: int
    span_id: int
    parent_id: int | None
    start: int  # microseconds since the epoch
    duration: int  # a record is an instant, shown as one microsecond
    tags: Tags
    error: str | None
    run_id: str | None


@dataclass
class _Root:
    """What the later parts of a live incident need of its first."""

    trace_id: int
    span_id: int
    parent_id: int | None
    start: int
    shared: Tags  # those of every span
    is_built: bool = False
    origin: tuple[bool, int] | None = None  # the precedence of the origin that has a span


class SpanBuilder:
    """Remembers what it has built, since a live incident may arrive in parts."""

    def __init__(self) -> None:
        self._roots: LRUCache[int, _Root] = LRUCache(_REMEMBERED)
        self._of_runs: LRUCache[int, bool] = LRUCache(_REMEMBERED)  # by span id

    def of_incident(self, incident: Incident, history: History) -> Iterator[Span]:
        """Yield the root and the origin, unless an earlier part did, and a span for each hop."""
        if incident.is_notice:
            return
        root, run_id = self._root_of(incident, history), incident.first.get("run_id")
        trace_id, root_id = root.trace_id, root.span_id
        if not root.is_built:
            root.is_built = True
            start, duration = root.start, sum(_extent(incident)) - root.start
            title = f"incident {printable(incident.cause)}"
            tags = root.shared | _root_tags(incident)
            error = printable(what_happened(incident), MAX_TAG_LENGTH)
            yield Span(
                title, trace_id, root_id, root.parent_id, start, duration, tags, error, run_id
            )
        yield from self.of_origin(incident, history)
        for hop in incident.hops:
            span_id = _digest(8, (root_id, hop.get("model_role"), *map(hop.get, _WHICH_RECORD)))
            tags = root.shared | _hop_tags(hop)
            title, error = printable(hop["event"]), _fault(hop)
            yield Span(title, trace_id, span_id, root_id, _start(hop), 1, tags, error, run_id)

    def of_origin(self, incident: Incident, history: History) -> Iterator[Span]:
        """Yield the span of a NaN's origin, named for its module, unless one as good was built."""
        if not (origin := incident.detail("nan_origin")):
            return
        root, place = self._root_of(incident, history), precedence(incident.birth or {})
        if root.origin is not None and root.origin <= place:
            return
        root.origin = place
        # The root may have left before the origin was known, and so have a poorer diagnosis.
        tags = root.shared | _diagnosis_tags(incident) | {"tokensan.event": Event.NAN_ORIGIN.value}
        tags |= _tags(origin.items(), prefix="tokensan.nan_origin.")
        title = printable(origin.get("module") or Event.NAN_ORIGIN)
        span_id, run_id = _digest(8, (root.span_id, "nan_origin", place)), incident.first["run_id"]
        error = describe_origin(origin)
        yield Span(title, root.trace_id, span_id, root.span_id, root.start, 1, tags, error, run_id)

    def _root_of(self, incident: Incident, history: History) -> _Root:
        name = _name_of(incident.first)
        span_id = _digest(8, name)
        if span_id not in self._roots:
            trace_id, parent_id = _caller(incident.request) or (_digest(16, name), None)
            # Leave room for an origin, which is found later and shown as the chain's first hop.
            has_room = bool(incident.birth) or incident.cause == Cause.NAN_LOGITS
            start = max(_extent(incident)[0] - has_room, 0)
            shared = _shared_tags(incident, history.runs.get(incident.first.get("run_id"), Run()))
            self._roots[span_id] = _Root(trace_id, span_id, parent_id, start, shared)
        return self._roots[span_id]

    def of_run(self, record: Record) -> Iterator[Span]:
        """Yield the span of a run's event. Ranks that attach the same probes share theirs."""
        event = record["event"]
        if event not in RUN_EVENTS:
            return
        name = [*map(record.get, _WHAT_PROBES_SAY if event == Event.PROBES else _WHICH_RECORD)]
        trace_id, span_id = _digest(16, name), _digest(8, name)
        if span_id in self._of_runs:
            return
        self._of_runs[span_id] = True
        tags = _tags(record.items()) | _tags([("model", record.get("model"))], "gen_ai.request.")
        error, run_id = _trouble(record), record.get("run_id")
        yield Span(str(event), trace_id, span_id, None, _start(record), 1, tags, error, run_id)


def _name_of(record: Record) -> list[object]:
    """Return what all the records of an incident agree on, on any host."""
    for field in ("engine_request_id", "request_id", "call_id"):
        if record.get(field) is not None:
            reuse = [record["id_reuse"]] if record.get("id_reuse") else []
            return [record.get("run_id"), field == "call_id", record[field], *reuse]
    return [*map(record.get, _WHICH_RECORD)]


def _digest(size: int, parts: object) -> int:
    digest = hashlib.blake2b(codec.encode(parts), digest_size=size).digest()
    return int.from_bytes(digest, "big") | 1 << (8 * size - 4)  # Jaeger drops leading zeros


def _caller(request: Record | None) -> tuple[int, int] | None:
    """Return the trace and span of the request's `traceparent` header, whether sampled or not."""
    match = TRACEPARENT.fullmatch(((request or {}).get("traceparent") or "").strip())
    if match is None:
        return None
    ids = int(match[1], 16), int(match[2], 16)
    return ids if all(ids) else None


def _start(record: Record) -> int:
    return min(max(round((seconds(record.get("time")) or 0) * 1e6), 0), _LAST_MICROSECOND)


def _extent(incident: Incident) -> tuple[int, int]:
    """Return the start and length of the hops. The request may end long after the root is sent."""
    times = [*map(_start, incident.hops or [incident.first])]
    return min(times), max(times) - min(times) + 1


def _shared_tags(incident: Incident, run: Run) -> Tags:
    """Return the tags by which the engine's own spans know the request."""
    is_vllm = "vllm" in run.versions or incident.setup.get("engine") == "vllm"
    fields = {
        "id": incident.vllm_request_id if is_vllm else incident.request_id,
        "model": (incident.request or {}).get("model") or run.model,
    }
    return _tags(fields.items(), prefix="gen_ai.request.")


def _diagnosis_tags(incident: Incident) -> Tags:
    diagnosis = diagnose(incident)
    fields = {
        "request_id": incident.request_id,
        "cause": incident.cause,
        "diagnosis": diagnosis.sentence,
        "try": "; ".join(diagnosis.advice) or None,
    }
    return _tags(fields.items())


def _root_tags(incident: Incident) -> Tags:
    request = incident.request or {}
    fields = {
        "outcome": incident.outcome,
        "value": incident.value,
        "origin": incident.origin,
        **{name: incident.first.get(name) for name in _OF_THE_ORIGIN},
        **{name: request.get(name) for name in _OF_THE_REQUEST},
    }
    parameters = _tags((request.get("parameters") or {}).items(), prefix="tokensan.parameters.")
    return _diagnosis_tags(incident) | _tags(fields.items()) | parameters


def _hop_tags(hop: Record) -> Tags:
    """Return a hop's fields, with those of its objects as tags of their own to search by."""
    tags = _tags(item for item in hop.items() if item[0] not in _OBJECTS)
    for name in _OBJECTS:
        tags |= _tags((hop.get(name) or {}).items(), prefix=f"tokensan.{name}.")
    return tags


def _fault(hop: Record) -> str:
    value, bound = hop.get("value"), hop.get("bound")
    if value is None or (bound is not None and 0 <= value < bound):
        return printable(hop.get("cause") or "unknown")
    return printable(f"id {value} is outside [0, {'?' if bound is None else bound})")


def _trouble(record: Record) -> str | None:
    if record["event"] == Event.ENGINE_STOPPED:
        return printable(f"the engine stopped: {record.get('reason')}")
    if record["event"] == Event.PROBE_ERROR:
        return printable(f"{record.get('probe')} raised {record.get('error')}")
    if missing := record.get("missing"):
        return printable(f"missing probes: {', '.join(missing)}")
    return None


def _tags(fields: Iterable[tuple[str, Any]], prefix: str = "tokensan.") -> Tags:
    """Return fields as scalar tags, which every backend can search and shows as plain text."""
    tags: Tags = {}
    for name, value in fields:
        if value is None or name in _NOT_TAGS:
            continue
        kind = type(value)
        if kind is str:
            is_fit = len(value) <= MAX_TAG_LENGTH and value.isprintable()
        elif kind is list or kind is dict:
            value = codec.encode(value).decode()  # printable already
            is_fit = len(value) <= MAX_TAG_LENGTH
        else:
            is_fit = kind in _NUMBERS and -(2**63) <= value < 2**63
        key = prefix + (name if name in FIELD_TYPES else printable(name))
        tags[key] = value if is_fit else printable(value, MAX_TAG_LENGTH)
    return tags if len(tags) <= _MAX_TAGS else dict(itertools.islice(tags.items(), _MAX_TAGS))
