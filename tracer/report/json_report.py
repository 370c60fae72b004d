"""The JSON report: `{"incidents": [...], "notices": [...]}`, with one of them on each line."""

from collections.abc import Iterable, Iterator

from tokensan.tracer import codec
from tokensan.tracer.read.incidents import Incident
from tokensan.tracer.report.nan_origin import origin_of

_DETAILS = (
    "index",
    "argument",
    "row",
    "column",
    "sample",
    "weight",
    "kv_mismatch",
)  # only where recorded


def render_json(incidents: list[Incident]) -> Iterator[bytes]:
    yield b'{"incidents": ['
    yield from _lines(each for each in incidents if not each.is_notice)
    yield b'], "notices": ['
    yield from _lines(each for each in incidents if each.is_notice)
    yield b"]}\n"


def _lines(incidents: Iterable[Incident]) -> Iterator[bytes]:
    separator = b"\n"
    for incident in incidents:
        yield separator + codec.encode(summary(incident))
        separator = b",\n"
    yield separator[1:]


def summary(incident: Incident) -> dict[str, object]:
    return {
        "request_id": incident.request_id,
        "value": incident.value,
        "cause": incident.cause,
        "origin": incident.origin,
        "outcome": incident.outcome,
        **{name: value for name in _DETAILS if (value := incident.detail(name)) is not None},
        **({"nan_origin": origin} if (origin := origin_of(incident)) else {}),
        "hops": incident.hops,
    }
