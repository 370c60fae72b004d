"""Computes a request from its start again, after its audit has found a mismatch.

The front end collects the tokens of a reply that is not streamed, so both halves start over. The
signal is an error, which fails the request in a front end that does not know it.
"""

import functools
from typing import Any

from tokensan.probes import Call, Probe
from tokensan.probes.diagnosis.audit.audits import REASON
from tokensan.tracer.settings import settings

SIGNAL = f"{REASON}; it is computed again"
NOBODY = "tokensan-held"  # a front end passes over the output of a request that it does not know

_AGAIN = "tokensan_again"  # an attribute, and the extra argument by which a front end offers it


def is_possible(request: Any, scheduler: Any) -> bool:
    """A connector may still hold the first try, whose id the second has too."""
    return hasattr(request, _AGAIN) and request.request_id not in scheduler.requests


def start(request: Any) -> None:
    core, arrival = getattr(request, _AGAIN)
    core.add_request(*core.preprocess_add_request(arrival))


def forget_first_try(processor: Any, output: Any) -> bool:
    """In the front end, act on the signal. Return whether the request goes on."""
    state = processor.request_states.get(output.request_id)
    if output.stop_reason != SIGNAL or not hasattr(state, _AGAIN):
        return False
    del processor.request_states[output.request_id]
    processor.external_req_ids[state.external_req_id].remove(output.request_id)
    getattr(state, _AGAIN)()
    output.request_id = NOBODY
    return True


def _offer(call: Call) -> None:
    if not (settings().audit and settings().recover):
        return
    processor, request = call["self"], call["request"]
    params = request.sampling_params
    # Images pass through a cache that only the engine's input thread may use.
    is_plain = params is not None and not (request.mm_features or request.resumable)
    if is_plain and params.output_kind.name == "FINAL_ONLY":
        params.extra_args = {**(params.extra_args or {}), _AGAIN: True}
        again = functools.partial(type(processor).add_request, *call.args, **call.kwargs)
        setattr(processor.request_states[request.request_id], _AGAIN, again)


def _keep_arrival(call: Call) -> None:
    arrival = call["request"]
    if settings().audit and _AGAIN in (getattr(arrival.sampling_params, "extra_args", None) or ()):
        setattr(call.result[0], _AGAIN, (call["self"], arrival))


# fmt: off
CORE_PROBES = [
    Probe("second tries", "vllm.v1.engine.core", "EngineCore.preprocess_add_request",
          ("request",), after=_keep_arrival, optional=True),
]
FRONT_END_PROBES = [
    Probe("second tries", "vllm.v1.engine.output_processor", "OutputProcessor.add_request",
          ("request",), after=_offer, optional=True),
]
# fmt: on
