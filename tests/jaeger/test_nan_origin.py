"""A NaN's origin is found in a real Jaeger by its module's name, however late it is recorded."""

import json

from tests.jaeger.tools import Jaeger
from tests.support.wrapped import python, running, wait_until, wrapped

MODULE, SERVICE = "model.layers.3.mlp.down_proj", "chat"
TRACES = {"failed": "4b" * 16, "healed": "7a" * 16}
# It writes the next records of both requests at each line of its input.
SERVER = python(
    f"MODULE, TRACES = {MODULE!r}, {TRACES}",
    """
    from tokensan.tracer.records import Event, Severity
    from tokensan.tracer.write.server_facts import ServerFacts, record_server
    from tokensan.tracer.write.writer import emit

    def write(name, event, severity=Severity.NOTICE, **fields):
        ids = dict(request_id=f"cmpl-{name}", engine_request_id=f"cmpl-{name}-0-9c2e41d0")
        emit(event, severity, cause="nan_logits", **ids, **fields)

    record_server(ServerFacts("vllm", "acme/llama", "float16", "float16", True, True))
    for name, trace in TRACES.items():
        write(name, Event.REQUEST, traceparent=f"00-{trace}-{'a0' * 8}-01")
        write(name, Event.SAMPLER_OUTPUT, Severity.FAULT, action="failed")
    write("failed", Event.OUTCOME, Severity.FAULT, outcome="request_failed")
    write("healed", Event.RETRY)
    input()
    origin = dict(module=MODULE, layer=3, kind="overflow", dtype="float16")
    for name in TRACES:
        write(name, Event.NAN_ORIGIN, nan_origin=origin)
    input()
    write("healed", Event.OUTCOME, Severity.FAULT, outcome="recovered")
    input()
    """,
)


def test_an_origin_joins_its_trace_after_the_outcome_and_before_it(tmp_path):
    def spans(name):
        found = jaeger.get(f"traces/{TRACES[name]}")
        return {span["operationName"]: span for trace in found for span in trace["spans"]}

    with (
        Jaeger(tmp_path / "log") as jaeger,
        running(wrapped(SERVER), tmp_path, OTEL_SERVICE_NAME=SERVICE, **jaeger.variables) as server,
    ):
        wait_until(lambda: spans("failed").keys() == {"incident nan_logits", "sampler_output"})
        print(file=server.stdin, flush=True)
        wait_until(lambda: len(jaeger.search(SERVICE, operation=MODULE)) == 2)
        assert spans("healed").keys() == {MODULE}
        print(file=server.stdin, flush=True)
        wait_until(lambda: len(spans("healed")) == 3)

        for name, trace in TRACES.items():
            root, origin = (spans(name)[each] for each in ("incident nan_logits", MODULE))
            assert origin["references"][0]["spanID"] == root["spanID"]
            assert root["startTime"] <= origin["startTime"]
            assert origin["startTime"] < spans(name)["sampler_output"]["startTime"]
            tags = {"gen_ai.request.id": f"cmpl-{name}-0", "tokensan.nan_origin.layer": "3"}
            (found,) = jaeger.search(SERVICE, tags=json.dumps(tags))
            assert (found["traceID"], len(found["spans"])) == (trace, 3)
