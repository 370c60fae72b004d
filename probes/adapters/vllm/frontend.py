"""The probe in vLLM's front end, where the engine's outputs become replies."""

from tokensan.probes import STOP_REASON_PREFIX, Call, Ledger, Probe
from tokensan.probes.adapters.vllm import routes
from tokensan.probes.adapters.vllm.requests import client_id

MODULE = "vllm.v1.engine.output_processor"


def note_failures(call: Call) -> None:
    """Tell a failed request's HTTP call, and raise for a pooling one: it has no finish reason."""
    for output in call["engine_core_outputs"]:
        reason = output.stop_reason
        if reason is None or not (
            isinstance(reason, str) and reason.startswith(STOP_REASON_PREFIX)
        ):
            continue
        state = call["self"].request_states.get(output.request_id)
        # The offline `LLM` has no queue; its caller gets the finish reason, or the NaN.
        if state is None or state.queue is None:
            continue
        if (http_call := getattr(state.queue, routes.ATTRIBUTE, None)) is not None:
            http_call.fail(client_id(output.request_id), reason)
        if output.pooling_output is not None:
            state.queue.put(RuntimeError(reason))


def crashed(call: Call) -> None:
    """Record an error in the detokenizer or the logprobs, which ends the server too."""
    request_ids = [client_id(output.request_id) for output in call["engine_core_outputs"]]
    Ledger().crashed(call.result, 0, request_ids)


PROBES = [
    Probe(
        "failed requests",
        MODULE,
        "OutputProcessor.process_outputs",
        ("engine_core_outputs",),
        before=note_failures,
        failed=crashed,
    ),
    Probe("request queues", MODULE, "RequestOutputCollector.__init__", after=routes.note_call),
    *routes.PROBES,
]
