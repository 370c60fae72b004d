"""Describes one of SGLang's requests to the guard, in the names that vLLM's requests have."""

import functools
from array import array
from collections.abc import Sized
from typing import Any

from tokensan.probes import Request
from tokensan.tracer.parameters import extreme_bias, extreme_parameters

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
_MARKERS = """im_token_id im_start_id im_end_id slice_start_id slice_end_id video_token_id
    audio_token_id audio_start_id audio_end_id"""


def describe(req: Any, model: str, scheduler: Any) -> Request:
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
            "endpoint": "generate" if scheduler.is_generation else "pooling",
            "parameters": parameters,
            "constraints": list(constraints),
            "constraint_values": constraints,
            "lora": req.lora_id,
            "traceparent": headers.get("traceparent") if isinstance(headers, dict) else None,
        }

    def without_markers() -> "array[int]":
        return text_of(req, scheduler.tokenizer)

    prompt, is_multimodal = req.origin_input_ids, not has_plain_prompt(req)
    return Request(req.rid, prompt, len(prompt), is_multimodal, details, without_markers)


def may_overflow(req: Any) -> bool:
    """Return whether a request's parameters are far enough out to make a NaN of sound logits."""
    params = req.sampling_params
    scales = {name: getattr(params, name) for name in ("temperature", "repetition_penalty")}
    is_extreme = extreme_parameters(scales | extreme_bias(params.logit_bias))
    return bool(is_extreme) or req.custom_logit_processor is not None


def misfit_of_embeds(req: Any, width: int) -> str | None:
    """Return why a prompt of embeddings cannot enter the model, if it cannot."""
    if req.input_embeds is None:
        return None
    widths = {len(row) if isinstance(row, Sized) else 0 for row in req.input_embeds} - {width}
    return f"input_embeds has a row of {min(widths)} numbers, not {width}" if widths else None


def has_plain_prompt(req: Any) -> bool:
    """Return whether every id of the prompt is a token, and none a marker or a filler."""
    return req.multimodal_inputs is None and req.input_embeds is None


def tokens_of(req: Any) -> "array[int]":
    return array("q", req.origin_input_ids) + array("q", req.output_ids)


def text_of(req: Any, tokenizer: Any) -> "array[int]":
    """Return a copy of a prompt's ids, with 0 wherever one stands for an image, audio or video."""
    ids, media = array("q", req.origin_input_ids), req.multimodal_inputs
    if media is None:
        return ids
    # A marker may lie past the embedding, since SGLang clamps all ids of such a prompt.
    markers = {getattr(media, name) for name in _MARKERS.split()}
    markers.update(_added_tokens(tokenizer))
    for item in media.mm_items:
        markers.update([item.pad_value, *(item.pad_values or ())])
    return array("q", [0 if each in markers else each for each in ids])


@functools.cache
def _added_tokens(tokenizer: Any) -> frozenset[int]:
    return frozenset(getattr(tokenizer, "added_tokens_decoder", ()))
