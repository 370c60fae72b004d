"""The probe in vLLM's front end, where the engine's outputs become replies."""

from tokensan.probes import STOP_REASON_PREFIX, Call, Ledger, Probe
from tokensan.probes.adapters.vllm.requests import client_id

MODULE = "vllm.v1.engine.output_processor"


def fail_pooling_requests(call: Call) -> None:
    """Turn a failed pooling request into an error: its output has no finish reason."""
    for output in call["engine_core_outputs"]:
        if output.pooling_output is None or not isinstance(output.stop_reason, str):
            continue
        state = call["self"].request_states.get(output.request_id)
        # The offline `LLM` has no queue; its caller gets the NaN.
        if output.stop_reason.startswith(STOP_REASON_PREFIX) and state and state.queue is not None:
            state.queue.put(RuntimeError(output.stop_reason))


def crashed(call: Call) -> None:
    """Record an error in the detokenizer or the logprobs, which ends the server too."""
    request_ids = [client_id(output.request_id) for output in call["engine_core_outputs"]]
    Ledger().crashed(call.result, 0, request_ids)


PROBES = [
    Probe(
        "pooling failure",
        MODULE,
        "OutputProcessor.process_outputs",
        ("engine_core_outputs",),
        before=fail_pooling_requests,
        failed=crashed,
    )
]
