"""Tells a failed request's caller, where vLLM turns the engine's outputs into replies."""

import math
from typing import Any

from tokensan.probes import STOP_REASON_PREFIX, Call, Ledger, Probe, blamed_parameters
from tokensan.probes.adapters.vllm.frontend import health, routes
from tokensan.probes.adapters.vllm.recomputing import second_tries
from tokensan.probes.adapters.vllm.requests import client_id

MODULE = "vllm.v1.engine.output_processor"


def note_failures(call: Call) -> None:
    processor, outputs = call["self"], call["engine_core_outputs"]
    check = getattr(processor, health.ATTRIBUTE, None)
    if check is not None and check.is_in_doubt:
        check.note_outputs(outputs)
    for output in outputs:
        reason = output.stop_reason
        if reason is not None and isinstance(reason, str) and reason.startswith(STOP_REASON_PREFIX):
            if second_tries.forget_first_try(processor, output):
                continue
            if (state := processor.request_states.get(output.request_id)) is not None:
                _tell_the_caller(state, output, reason)
            if check is not None and not blamed_parameters(reason):
                check.note_failure(output.request_id)


def _tell_the_caller(state: Any, output: Any, reason: str) -> None:
    # With its `error`, this front end would leave the request out of the metrics.
    if (error := getattr(output, "error", None)) is not None:
        output.error = None
    if (http_call := getattr(state.queue, routes.ATTRIBUTE, None)) is not None:
        http_call.fail(client_id(output.request_id), reason)
    if output.pooling_output is None:
        return  # it has a finish reason
    if state.queue is not None:
        state.queue.put(RuntimeError(reason))
    elif error is not None:  # the offline `LLM` returns it, and keeps the rest of its batch
        make_output = state.make_request_output

        def make_failed_output(*args: Any, **kwargs: Any) -> Any:
            del state.make_request_output
            failed = make_output(*args, **kwargs)
            failed.error = error
            return failed

        state.make_request_output = make_failed_output


def keep_the_nan(call: Call) -> None:
    """Give a failed output a NaN where vLLM gives no numbers or, worse, a score of 0."""
    error, outputs = getattr(call.result, "error", None), call.result.outputs
    if error is not None and error.message.startswith(STOP_REASON_PREFIX):
        call.result.outputs = type(outputs)(math.nan if hasattr(outputs, "score") else [math.nan])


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
    *second_tries.FRONT_END_PROBES,
    *(
        Probe(
            "pooling outputs", "vllm.outputs", f"{kind}RequestOutput.from_base", after=keep_the_nan
        )
        for kind in ("Embedding", "Classification", "Scoring")
    ),
]
