"""Takes out of a report what must not reach a public tracker: folders, and the names of hosts."""

import re
from collections.abc import Iterable
from typing import Any

from tokensan.tracer.read.incidents import Incident
from tokensan.tracer.records import Record
from tokensan.tracer.report.facts import short_frame
from tokensan.tracer.text import counted, printable

_MAX_LISTED = 8
_FRAMES, _PATHS, _ROUTES = ("stack", "caller"), ("model", "lora"), ("endpoint",)
_ROOT = r"(?:/|~[\w.-]*/|\.\.?/|[A-Za-z]:\\|\w+://)"
# A folder's name may hold spaces, but does not begin or end with one.
_FOLDERS = re.compile(
    rf"(?<![\w./\\~-]){_ROOT}/?(?:[^\s/\\]{{1,255}}(?: [^\s/\\]{{1,255}}){{0,4}}[/\\]+)*(?=[\w.<])"
)
_IN_THE_HUBS_CACHE = re.compile(r"models--([^/]+?)--([^/]+)")


def shareable_incident(incident: Incident) -> Incident:
    request, ending, birth = (
        record and shareable(record)
        for record in (incident.request, incident.ending, incident.birth)
    )
    shared = Incident([*map(shareable, incident.hops)], request, ending, birth)
    shared.outcome, shared.stop = incident.outcome, incident.stop
    return shared


def shareable(record: Record) -> Record:
    """Return a copy of `record` whose paths have lost their folders."""
    return {without_folders(name): _shareable(name, value) for name, value in record.items()}


def _shareable(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return shareable(value)
    if isinstance(value, list):
        return [_shareable(name, each) for each in value]
    if not isinstance(value, str) or name in _ROUTES:
        return value
    if name in _FRAMES:
        value = short_frame(value) if "-packages/" in value else value
    if name in (*_FRAMES, *_PATHS) and re.match(_ROOT, value):
        cached = name in _PATHS and _IN_THE_HUBS_CACHE.search(value)
        return "/".join(cached.groups()) if cached else re.split(r"[/\\]", value.rstrip("/"))[-1]
    return without_folders(value)


def without_folders(text: str) -> str:
    """Return `text` with each path in it cut down to its last name."""
    return _FOLDERS.sub("", text)


def listed(names: Iterable[object], noun: str, *, to_share: bool) -> str:
    """Return the first few of `names`, or only how many there are."""
    ordered = sorted({*map(str, names)})
    if to_share:
        return counted(len(ordered), noun)
    more = f" and {len(ordered) - _MAX_LISTED:,} more" if len(ordered) > _MAX_LISTED else ""
    return ", ".join(map(printable, ordered[:_MAX_LISTED])) + more
