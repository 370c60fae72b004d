"""Turns a failed pooling request into an error: vLLM's pooling outputs have no finish reason."""

from tokensan.probes.ledger import STOP_REASON_PREFIX
from tokensan.probes.patching import Call, Probe

MODULE = "vllm.v1.engine.output_processor"


def fail_pooling_requests(call: Call) -> None:
    for output in call["engine_core_outputs"]:
        if output.pooling_output is None or not isinstance(output.stop_reason, str):
            continue
        state = call["self"].request_states.get(output.request_id)
        # The offline `LLM` has no queue; its caller gets the NaN.
        if output.stop_reason.startswith(STOP_REASON_PREFIX) and state and state.queue is not None:
            state.queue.put(RuntimeError(output.stop_reason))


PROBES = [
    Probe(
        "pooling failure",
        MODULE,
        "OutputProcessor.process_outputs",
        ("engine_core_outputs",),
        before=fail_pooling_requests,
    )
]
