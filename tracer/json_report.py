"""The JSON report, written one incident at a time so that its size costs no memory."""

from collections.abc import Callable

from tokensan.tracer import codec
from tokensan.tracer.incidents import Incident, Trace

Write = Callable[[bytes], object]


def write_json(trace: Trace, write: Write, request: str | None = None) -> int:
    """Writes `{"incidents": [...], "notices": [...]}`, and returns the number of incidents."""
    faults = 0
    notices: list[int] = []  # their numbers: they are loaded again once the incidents are out
    write(b'{"incidents": [')
    for incident in trace:
        if request is not None and not incident.concerns(request):
            continue
        if not incident.is_notice:
            _write_incident(trace, incident, write, is_first=not faults)
            faults += 1
        elif incident.number not in notices[-1:]:
            notices.append(incident.number)
    write(b'\n], "notices": [' if faults else b'], "notices": [')
    again = (each for number in notices for each in trace.numbered(number) if each.is_notice)
    for index, notice in enumerate(again):
        _write_incident(trace, notice, write, is_first=not index)
    write(b"\n]}\n" if notices else b"]}\n")
    return faults


def _write_incident(trace: Trace, incident: Incident, write: Write, *, is_first: bool) -> None:
    fields = {
        "request_id": incident.request_id,
        "value": incident.value,
        "cause": incident.cause,
        "origin": incident.origin,
        "outcome": incident.outcome,
        "hops": [] if incident.more_hops else incident.hops,
    }
    encoded = (b"\n" if is_first else b",\n") + codec.encode(fields)
    if not incident.more_hops:
        write(encoded)
        return
    write(encoded.removesuffix(b"]}"))
    for index, hop in enumerate(trace.all_hops(incident)):
        write(b"," * (index > 0) + codec.encode(hop))
    write(b"]}")
