"""The JSON report, written one incident at a time so that its size costs no memory."""

from collections.abc import Callable

from tokensan.tracer import codec
from tokensan.tracer.read.incidents import Incident, Trace

Write = Callable[[bytes], object]


def write_json(trace: Trace, write: Write, request: str | None = None) -> int:
    """Writes `{"incidents": [...], "notices": [...]}`, and returns the number of incidents."""
    faults = 0
    notices: list[range] = []  # their rows: they are loaded again once the incidents are out
    write(b'{"incidents": [')
    for incident in trace:
        if request is not None and not incident.concerns(request):
            continue
        if not incident.is_notice:
            _write_incident(incident, write, is_first=not faults)
            faults += 1
        elif incident.rows not in notices[-1:]:
            notices.append(incident.rows)
    write(b'\n], "notices": [' if faults else b'], "notices": [')
    for index, notice in enumerate(each for each in trace.at(notices) if each.is_notice):
        _write_incident(notice, write, is_first=not index)
    write(b"\n]}\n" if notices else b"]}\n")
    return faults


def _write_incident(incident: Incident, write: Write, *, is_first: bool) -> None:
    fields: dict[str, object] = {
        "request_id": incident.request_id,
        "value": incident.value,
        "cause": incident.cause,
        "origin": incident.origin,
        "outcome": incident.outcome,
        "hops": [],
    }
    opening = (b"\n" if is_first else b",\n") + codec.encode(fields).removesuffix(b"]}")
    if not incident.more_hops:  # one write is quicker, but the others may not fit in memory
        write(opening + b",".join([codec.compact(hop.json) for hop in incident.all_hops()]) + b"]}")
        return
    write(opening)
    for index, hop in enumerate(incident.all_hops()):
        write(b"," * (index > 0) + codec.compact(hop.json))
    write(b"]}")
