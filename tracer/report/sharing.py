"""Takes out of a report what must not reach a public tracker: folders, and the names of hosts."""

import re
from collections.abc import Iterable
from typing import Any

from tokensan.tracer.read.history import Run
from tokensan.tracer.read.incidents import Incident
from tokensan.tracer.records import Record
from tokensan.tracer.report.facts import short_frame
from tokensan.tracer.text import counted, hub_name, printable

_MAX_LISTED = 8
_FRAMES, _ROUTES = ("stack", "caller"), ("endpoint",)
_PATHS = ("model", "lora", "adapter", "checkpoint", "draft_checkpoint")
_ROOT = r"(?:/|~[\w.-]*/|\.\.?/|[A-Za-z]:\\|\w+://)"
# A folder's name may hold spaces, but does not begin or end with one.
_FOLDERS = re.compile(
    rf"(?<![\w./\\~-]){_ROOT}/?(?:[^\s/\\]{{1,255}}(?: [^\s/\\]{{1,255}}){{0,4}}[/\\]+)*(?=[\w.<])"
)


def shareable_incident(incident: Incident) -> Incident:
    request, ending, birth = (
        record and shareable(record)
        for record in (incident.request, incident.ending, incident.birth)
    )
    shared = Incident([*map(shareable, incident.hops)], request, ending, birth)
    shared.outcome, shared.stop = incident.outcome, incident.stop
    shared.was_retried, shared.setup = incident.was_retried, shareable(incident.setup)
    return shared


def shareable_model(model: str | None, run: Run) -> str | None:
    """Return the name that a model was served under, which by default is its checkpoint's path.

    Only the server knew whether `a/b` was a folder or a name on the hub, so its facts decide.
    """
    if not model:
        return None
    names = [(each.get("server") or {}).get("checkpoint") for each in run.servers]
    *folders, last = model.rstrip("/").split("/")
    is_a_path = last in names or (len(folders) > 1 and not re.match(_ROOT, model))
    return hub_name(model) or _shareable("model", last if is_a_path else model)


def shareable(record: Record) -> Record:
    """Return a copy of `record` whose paths have lost their folders."""
    return {without_folders(name): _shareable(name, value) for name, value in record.items()}


def _shareable(name: str, value: Any) -> Any:
    if name == "owner":  # another request's id
        return None
    if isinstance(value, dict):
        return shareable(value)
    if isinstance(value, list):
        return [_shareable(name, each) for each in value]
    if not isinstance(value, str) or name in _ROUTES:
        return value
    if name in _FRAMES:
        value = short_frame(value) if "-packages/" in value else value
    if name in (*_FRAMES, *_PATHS) and re.match(_ROOT, value):
        cached = name in _PATHS and hub_name(value)
        return cached or re.split(r"[/\\]", value.rstrip("/"))[-1]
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
