"""What the operator is told when probes attach."""

from tokensan.tracer.records import Record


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


def warnings(record: Record) -> list[str]:
    """Return warnings of what a `probes_attached` record leaves unguarded."""
    missing = record.get("missing") or {}
    return [
        *(f"warning: probe {name} is missing: {reason}" for name, reason in missing.items()),
        *(f"warning: {sentence}" for sentence in record.get("unguarded") or ()),
    ]
