"""Records made to order, for the tests of what reads them."""

import itertools
import json
from datetime import datetime, timedelta, timezone
from pathlib import Path

from click.testing import CliRunner

from tokensan.cli.main import main
from tokensan.tracer.read.incidents import Trace
from tokensan.tracer.records import COMMON_FIELDS, Event
from tokensan.tracer.write.server_facts import ServerFacts

# Real runs: vLLM 0.17.1 under the policies trace and drop, then a PyTorch program with no adapter.
FIXTURE = Path(__file__).parents[1] / "fixtures" / "trace-v1.jsonl"

_START = datetime(2026, 1, 1, tzinfo=timezone.utc)
_ticks = itertools.count()


def at(seconds):
    return (_START + timedelta(seconds=seconds)).isoformat(timespec="microseconds")


def record(event, request=None, **fields):
    """Each is a microsecond later than the one before."""
    return dict.fromkeys(COMMON_FIELDS) | {
        "v": 1,
        "time": at(next(_ticks) / 1e6),
        "event": str(event),
        "severity": "notice",
        "run_id": "run",
        "request_id": request,
        "engine_request_id": request and f"{request}-0",
        "policy": "drop",
        **fields,
    }


def hop(event=Event.SAMPLER_OUTPUT, value=10, request="r", **fields):
    usual = {"severity": "fault", "step": 1, "bound": 10, "cause": "unknown", "action": "failed"}
    return record(event, request, value=value, **usual | fields)


def call(value=10, call_id="1-1", **fields):
    usual = {"step": None, "action": "raised", "call_id": call_id}
    return hop(Event.EMBEDDING, value, None, **usual | fields)


def outcome(name="request_failed", request="r", **fields):
    return record(Event.OUTCOME, request, outcome=name, **fields)


def described(request="r", constraints=(), **parameters):
    return record(Event.REQUEST, request, parameters=parameters, constraints=list(constraints))


def server(**changes):
    """The facts of a server on which every piece of advice applies, unless it is changed."""
    settings = dict.fromkeys(("recover", "logits", "check_indices", "launch_blocking"), False)
    settings |= {"breaker": 0, "nan_origin": True}
    facts = ServerFacts("vllm", "acme/llama", "float16", "fp8", False, True, "awq")._asdict()
    for name, value in changes.items():
        (settings if name in settings else facts)[name] = value
    return record(Event.SERVER, server=facts, settings=settings)


def jsonl(records):
    return "".join(json.dumps(each) + "\n" for each in records)


def assemble(records):
    return Trace(records)


def tokensan(*arguments, stdin=None):
    return CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)


def explain(records, *flags):
    return tokensan("explain", "-", *flags, stdin=jsonl(records))
