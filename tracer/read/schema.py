"""Turns a decoded JSON object into a record whose known fields have their proper types."""

import contextlib
from datetime import datetime, timezone
from typing import Any

from tokensan.tracer.records import COMMON_FIELDS, FORMAT_VERSION, Record


class TraceError(ValueError):
    """A trace that cannot be read. The message says why, and what to do."""


_FIELDS_BY_TYPE = {
    str: """time severity run_id request_id engine_request_id cause policy action host function
        model_role logits_max slot module caller model endpoint traceparent outcome adapter mode
        previous probe error site site_severity reason supplied_as wording message
        index argument computed_by added_token generated_by logits_processor""",
    int: "v step position value bound pid rank rows vocab_size replacement prompt_length count "
    "exit_status id_reuse row column incidents first_layer bad_count calls suspects "
    "passed skipped length limit label_count bad_labels",
    float: "largest_error",
    list: "stack constraints attached unguarded prompt_token_ids request_ids at other_vocabularies "
    "earlier_processors bad_range untested packed",
    dict: "parameters constraint_values versions missing nan_origin causes server settings weight "
    "kv_mismatch",
}
FIELD_TYPES = {name: kind for kind, names in _FIELDS_BY_TYPE.items() for name in names.split()}
MAX_DEPTH = 100
_CONTAINERS = (list, dict)
_COMMON = frozenset(COMMON_FIELDS)


def is_record(value: Any) -> bool:
    """Return whether `value` is ours, and not another program's JSON in the same log."""
    if type(value) is not dict or "event" not in value:
        return False
    if "run_id" not in value and "severity" not in value:
        return False
    version = value.get("v")
    if type(version) is str:
        version = _converted(version, int)
    if version == FORMAT_VERSION:
        return type(value["event"]) is str
    if isinstance(version, int | float) and version > FORMAT_VERSION:
        raise TraceError(
            f"the trace has format version {version}, and this tokensan reads version "
            f"{FORMAT_VERSION}; upgrade tokensan to read it"
        )
    return False


def is_shallow(value: Any, room: int = MAX_DEPTH) -> bool:
    """Return whether `value` is nested little enough for what handles the record next."""
    for item in value.values() if type(value) is dict else value:
        if type(item) in _CONTAINERS and (room == 1 or not is_shallow(item, room - 1)):
            return False
    return True


def conform(record: Record) -> list[str]:
    """Adds missing common fields, nulls those of a wrong type, and returns the latter's names."""
    if not record.keys() >= _COMMON:  # some log stores leave nulls out
        record.update({name: None for name in COMMON_FIELDS if name not in record})
    mistyped = [
        name
        for name, value in record.items()
        if value is not None and type(value) is not FIELD_TYPES.get(name, type(value))
    ]
    for name in mistyped:
        record[name] = _converted(record[name], FIELD_TYPES[name])
    return [name for name in mistyped if record[name] is None]


def _converted(value: object, kind: type) -> object:
    """Convert a number back that a data frame or a log store gave another type."""
    if kind is str and type(value) is int:
        return str(value)
    if kind is float and type(value) in (int, str):
        with contextlib.suppress(ValueError, OverflowError):
            return float(str(value))
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    if kind is int and type(value) is str and len(value) < 32:
        return int(value) if value.removeprefix("-").isdecimal() else None
    return None


def seconds(time: str | None) -> float | None:
    """Return a record's `time`, in seconds since the epoch."""
    if time is None:
        return None
    try:
        moment = datetime.fromisoformat(time.replace("Z", "+00:00"))  # for Python 3.10
        return (moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)).timestamp()
    except (ValueError, OverflowError):
        return None
