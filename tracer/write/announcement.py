"""What the operator is told in plain words: that probes attach, and where a fault lies."""

from tokensan.tracer.places import (
    describe_mismatch,
    describe_origin,
    describe_parameter,
    describe_weight,
)
from tokensan.tracer.records import Event, Record
from tokensan.tracer.text import printable


def headline(record: Record) -> str | None:
    """Return the line that says what a `probes_attached` record guards, if anything."""
    attached = record.get("attached") or ()
    if not attached:
        return None
    adapter = str(record.get("adapter"))
    subject = f"{adapter} ({record['model']})" if record.get("model") else adapter
    probes = f"{len(attached)} probe{'s' * (len(attached) != 1)}"
    untested = ", ".join(map(str, record.get("untested") or ()))
    caveat = f"; tokensan has not been tested with {untested}" if untested else ""
    if record.get("mode") == "observe":
        return f"warning: only observing {subject} with {probes}: nothing is repaired there{caveat}"
    return f"guarding {subject} with {probes}, policy {record.get('policy')}{caveat}"


def finding(record: Record) -> str | None:
    """Return the line that goes with a record in the log, if it says where a fault lies."""
    if record["event"] == Event.NAN_ORIGIN and (origin := record.get("nan_origin")):
        whose = (
            "" if record["request_id"] is None else f" in request {printable(record['request_id'])}"
        )
        line = f"origin of the NaN{whose}: {describe_origin(origin)}"
        if origin.get("parameter"):
            names = {name: origin.get(name) for name in ("parameter", "checkpoint_name")}
            return f"{line}; the parameter {describe_parameter(names)} is not finite"
        return f"{line}; it overflowed" if origin.get("kind") == "overflow" else line
    if record["event"] == Event.WEIGHT and record["request_id"] is None:
        return f"warning: {describe_weight(record.get('weight') or {})}"
    if record["event"] == Event.KV_MISMATCH:
        mismatch = describe_mismatch(record.get("kv_mismatch") or {})
        return f"warning: in request {printable(record['request_id'])}, {mismatch}"
    return None


def warnings(record: Record) -> list[str]:
    """Return warnings of what a `probes_attached` record leaves unguarded."""
    missing = record.get("missing") or {}
    return [
        *(f"warning: probe {name} is missing: {reason}" for name, reason in missing.items()),
        *(f"warning: {sentence}" for sentence in record.get("unguarded") or ()),
    ]
