"""Records for these tests: from the real writer in a real process, or made on the spot."""

import itertools
import json
from datetime import datetime, timedelta, timezone

from tests.support.wrapped import python
from tokensan.tracer.records import COMMON_FIELDS

CHAIN = [
    "sample_recovered_tokens_return",
    "prepare_next_token_ids_padded",
    "set_inputs_first_pass",
    "embed_input_ids_out_of_range",
]

# A server that answers each line of its input, and writes the recovered chain for it.
SERVER = python(
    f"CHAIN = {CHAIN}",
    """
    import sys
    from tokensan.tracer.records import Event, Severity
    from tokensan.tracer.write.writer import emit

    emit(Event.PROBES, adapter="toy", mode="guard", attached=["sampler", "inputs"], model="tiny")
    for line in sys.stdin:
        name = line.strip()
        common = dict(request_id=name, engine_request_id=name, cause="nan_logits", step=3)
        emit(Event.REQUEST, parameters={"temperature": 0.5}, **common)
        for event, value in zip(CHAIN, (100, -1, -1, -1)):
            emit(event, Severity.FAULT, value=value, bound=100, action="failed", **common)
        emit(Event.OUTCOME, Severity.FAULT, outcome="request_failed", **common)
        print("served", name, flush=True)
    """,
)
SPANS_OF_ONE_REQUEST = ["probes_attached", "incident nan_logits", *CHAIN]

_START = datetime(2030, 1, 1, tzinfo=timezone.utc)
_ticks = itertools.count()


def ask(server, name):
    print(name, file=server.stdin, flush=True)
    assert server.stdout.readline() == f"served {name}\n"


def record(event, request=None, **fields):
    time = _START + timedelta(microseconds=100 * next(_ticks))
    made = dict.fromkeys(COMMON_FIELDS)
    made.update(v=1, time=time.isoformat(), event=event, severity="notice", run_id="r")
    made.update(request_id=request, engine_request_id=request, policy="drop")
    return made | fields


def hop(request, event="sampler_output", **fields):
    usual = {"severity": "fault", "value": 100, "bound": 100, "cause": "nan_logits"}
    return record(event, request, **{**usual, "action": "failed", **fields})


def outcome(request, outcome="request_failed", cause="nan_logits"):
    severity = "notice" if outcome == "past_end" else "fault"
    return record("request_outcome", request, outcome=outcome, cause=cause, severity=severity)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)
