"""Describes one of SGLang's requests to the guard, in the names that vLLM's requests have."""

from collections.abc import Sized
from typing import Any

from tokensan.probes import Request

# Each name in a record, with SGLang's name and the value at which it is not worth recording.
_PARAMETERS = {
    "temperature": ("temperature", None),
    "max_tokens": ("max_new_tokens", None),
    "min_tokens": ("min_new_tokens", 0),
    "top_p": ("top_p", 1),
    "top_k": ("top_k", 1 << 30),
    "min_p": ("min_p", 0),
    "seed": ("sampling_seed", None),
    "presence_penalty": ("presence_penalty", 0),
    "frequency_penalty": ("frequency_penalty", 0),
    "repetition_penalty": ("repetition_penalty", 1),
    "ignore_eos": ("ignore_eos", False),
}
_TAME = 1e6
_CONSTRAINTS = ("regex", "json_schema", "ebnf", "structural_tag", "logit_bias")


def describe(req: Any, model: str, *, generates: bool) -> Request:
    def details() -> dict[str, Any]:
        params = req.sampling_params
        parameters = {
            name: value
            for name, (field, default) in _PARAMETERS.items()
            if (value := getattr(params, field, None)) not in (None, default)
        }
        if parameters.get("top_k") == 1:  # how SGLang keeps temperature 0
            parameters["temperature"] = 0.0
            del parameters["top_k"]
        constraints = {name: getattr(params, name, None) for name in _CONSTRAINTS}
        constraints["stop"] = params.stop_strs
        constraints["stop_token_ids"] = sorted(params.stop_token_ids or ())
        constraints = {name: value for name, value in constraints.items() if value}
        headers = getattr(req.time_stats.trace_ctx, "external_trace_header", None)
        return {
            "model": model,
            "endpoint": "generate" if generates else "pooling",
            "parameters": parameters,
            "constraints": list(constraints),
            "constraint_values": constraints,
            "lora": req.lora_id,
            "traceparent": headers.get("traceparent") if isinstance(headers, dict) else None,
        }

    prompt = req.origin_input_ids
    return Request(req.rid, prompt, len(prompt), not has_plain_prompt(req), details)


def may_overflow(req: Any) -> bool:
    """Return whether a request's parameters are far enough out to make a NaN of sound logits."""
    params = req.sampling_params
    scales = params.temperature, params.repetition_penalty
    biases = (params.logit_bias or {}).values()
    is_tame = all(1 / _TAME <= each <= _TAME for each in scales) and max(biases, default=0) <= _TAME
    return not is_tame or req.custom_logit_processor is not None


def misfit_of_embeds(req: Any, width: int) -> str | None:
    """Return why a prompt of embeddings cannot enter the model, if it cannot."""
    if req.input_embeds is None:
        return None
    widths = {len(row) if isinstance(row, Sized) else 0 for row in req.input_embeds} - {width}
    return f"input_embeds has a row of {min(widths)} numbers, not {width}" if widths else None


def has_plain_prompt(req: Any) -> bool:
    """Return whether every id of the prompt is a token, and none a marker or a filler."""
    return req.multimodal_inputs is None and req.input_embeds is None
