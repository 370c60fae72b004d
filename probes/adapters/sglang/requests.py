"""Describes one of SGLang's requests to the guard, in the names that vLLM's requests have."""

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


def has_plain_prompt(req: Any) -> bool:
    """Return whether every id of the prompt is a token, and none a marker or a filler."""
    return req.multimodal_inputs is None and req.input_embeds is None
