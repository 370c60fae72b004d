"""Makes the request that computes another one's tokens again, and that no client sees."""

import dataclasses
import secrets
import sys
from typing import Any

from tokensan.probes.adapters.vllm.requests import INTERNAL

# The keys by which vLLM's offloading and LMCache are told to store nothing.
_STORE_NOTHING = {"max_offload_tokens": 0, "lmcache.skip_save": True}


def obstacle(scheduler: Any, request: Any, length: int) -> str | None:
    """Return why a request's first `length` tokens cannot be computed again, if they cannot."""
    if scheduler.vllm_config.parallel_config.prefill_context_parallel_size > 1:
        return "under prefill context parallelism no rank has all of a request's tokens"
    if not all(map(_is_at_hand, request.mm_features)) or (
        request.mm_features and getattr(scheduler, "ec_connector", None) is not None
    ):
        return "the scheduler does not hold this request's images or sounds, to encode them again"
    has_output = length > request.num_prompt_tokens
    needs_own_prompt = (
        request.prompt_embeds is not None or scheduler.vllm_config.model_config.uses_mrope
    )
    if has_output and needs_own_prompt and not _takes_output_tokens(scheduler):
        return "vLLM's V1 runner cannot be given this request's output as a part of its prompt"
    return None


def recomputation_of(scheduler: Any, request: Any, length: int) -> Any:
    """Return a request for the first `length` tokens of `request`, in blocks of its own."""
    name = f"tokensan-recomputation-{secrets.token_hex(8)}"
    prompt, output = (
        request.prompt_token_ids,
        request.all_token_ids[request.num_prompt_tokens : length],
    )
    if output and not _takes_output_tokens(scheduler):
        prompt, output = [*prompt, *output], []
    mixed = getattr(request, "prompt_is_token_ids", None)
    hidden = type(request)(
        request_id=name,
        prompt_token_ids=None if prompt is None else list(prompt),
        **_parameters(scheduler, request, max_tokens=len(output) + 1),
        client_index=request.client_index,
        arrival_time=request.arrival_time - 1e-6,  # ahead of the request's second try
        priority=request.priority,
        prompt_embeds=request.prompt_embeds,
        # Under new names, so that the encoder runs again.
        mm_features=[
            dataclasses.replace(each, identifier=f"{name}-{each.identifier}")
            for each in request.mm_features
        ],
        lora_request=request.lora_request,
        cache_salt=name,  # no other request can find its blocks in any cache
        block_hasher=request._block_hasher,
        **({} if mixed is None else {"prompt_is_token_ids": mixed}),
    )
    hidden.num_preemptions = 1  # vLLM leaves such a request out of a connector's hit rate
    if output:
        hidden.append_output_token_ids(list(output))
    return hidden


def _parameters(scheduler: Any, request: Any, max_tokens: int) -> dict[str, Any]:
    if request.pooling_params is not None:
        pooling = request.pooling_params.clone()
        pooling.skip_reading_prefix_cache = True
        pooling.extra_kwargs = {**(pooling.extra_kwargs or {}), **INTERNAL}
        return {"sampling_params": None, "pooling_params": pooling}
    extras: dict[str, Any] = dict(INTERNAL)
    if scheduler.connector is not None:
        extras["kv_transfer_params"] = dict(_STORE_NOTHING)
    sampling = sys.modules["vllm.sampling_params"].SamplingParams(
        temperature=0, max_tokens=max_tokens, skip_reading_prefix_cache=True, extra_args=extras
    )
    return {"sampling_params": sampling, "pooling_params": None}


def _takes_output_tokens(scheduler: Any) -> bool:
    """The V2 runner is sent a preempted request as a new one, so a new one may have output."""
    return bool(getattr(scheduler, "use_v2_model_runner", True))


def _is_at_hand(feature: Any) -> bool:
    """An input in shared memory may have been freed since its first reading."""
    has_input = feature.data is not None and not getattr(feature, "is_metadata_only", False)
    is_shared = getattr(feature, "shm_encoder_input_source", None) is not None
    return has_input and not is_shared and "address" not in feature.data
