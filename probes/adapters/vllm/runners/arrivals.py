"""Checks the ids that a new request brings, for the code that indexes by them besides the model.

vLLM's front end bounds some of them by the tokenizer, which may be larger than the logits, and
older versions leave others unchecked. They are read once, as the request reaches the worker.
"""

import copy
from typing import Any

import numpy as np
from torch import Tensor

from tokensan.probes import Event, Role, Site, Step

PARAMETERS = Site(Event.PARAMETERS, "GPUModelRunner.execute_model", role=Role.PROMPT)
PROMPT = Site(Event.PROMPT, "GPUModelRunner.execute_model", role=Role.PROMPT)
V1_PENALTIES = Site(Event.PENALTIES, "apply_penalties", role=Role.PENALTY)
V2_PENALTIES = Site(Event.PENALTIES, "bincount", role=Role.PENALTY)

# Each parameter whose ids pick logits, and the field of `SamplingParams` that holds them.
_INDEXING = {
    "allowed_token_ids": "allowed_token_ids",
    "logprob_token_ids": "logprob_token_ids",
    "logit_bias": "logit_bias",
    "stop_token_ids": "_all_stop_token_ids",
    "bad_words": "_bad_words_token_ids",
}
_INT32 = range(-(2**31), 2**31)


class Arrivals:
    def __init__(self, vocab_size: int) -> None:
        self._bound = vocab_size
        # Running requests whose prompt is no list of valid ids, and whether it is embeddings.
        self.suspects: dict[str, bool] = {}
        self._reported: set[str] = set()
        self._masked: object = None

    def forget(self, request_ids: set[str]) -> None:
        self._reported -= request_ids
        for request_id in request_ids & self.suspects.keys():
            del self.suspects[request_id]

    def check(self, step: Step, new: Any) -> None:
        """Check one `NewRequestData`. Its fields are replaced, as the scheduler may share them."""
        prompt, params = new.prompt_token_ids, new.sampling_params
        if params is not None:
            self._check_parameters(step, new)
        if not prompt:
            self.suspects[new.req_id] = True
            return
        low, high = min(prompt), max(prompt)
        if low >= 0 and high < self._bound:
            return
        self.suspects[new.req_id] = False
        # Otherwise the check of the model's inputs deals with it, and knows a marker from a fault.
        overflows = low not in _INT32 or high not in _INT32
        if overflows or getattr(params, "prompt_logprobs", None) is not None:
            step.check_host_ids(PROMPT, new.req_id, list(prompt), self._bound)
        for field in ("prompt_token_ids", "prefill_token_ids") if overflows and step.repair else ():
            if ids := getattr(new, field, None):
                safe = [id_ if id_ in _INT32 else step.replacement(id_, self._bound) for id_ in ids]
                setattr(new, field, safe)

    def mask_v1_penalties(self, step: Step, batch: Any) -> None:
        """Turn the bad ids in the prompts that the V1 penalties scatter into their padding, V.

        A prompt of embeddings has no ids, and its row holds whatever an earlier request left there.
        """
        metadata, bound = batch.sampling_metadata, self._bound
        if metadata.no_penalties or metadata is self._masked:
            return
        self._masked = metadata
        for request_id in self.suspects.keys() & batch.req_id_to_index.keys():
            row = batch.req_id_to_index[request_id]
            ids = batch.token_ids_cpu[row, : batch.num_prompt_tokens[row]]
            if ids.min() < 0 or ids.max() > bound:
                unpadded = np.where(ids == bound, 0, ids).tolist()
                self._report_penalty(step, V1_PENALTIES, request_id, unpadded)
                if step.repair:
                    prompt = metadata.prompt_token_ids[row]
                    prompt.masked_fill_((prompt < 0) | (prompt > bound), bound)

    def mask_v2_penalties(self, step: Step, new: Any, stored: Tensor) -> Tensor | None:
        """Hide a prompt's bad ids from the V2 `bincount`, which would mark another request's row.

        `stored` is the prompt on the device. Returns what to copy back into it afterwards.
        """
        prompt, params, bound = new.prompt_token_ids, new.sampling_params, self._bound
        if params is None or not _has_penalties(params) or not prompt:
            return None
        self._report_penalty(step, V2_PENALTIES, new.req_id, list(prompt))
        if not step.repair:
            return None
        original = stored.clone()
        repeated = next((id_ for id_ in prompt if 0 <= id_ < bound), 0)  # marks nothing new
        stored.masked_fill_((stored < 0) | (stored >= bound), repeated)
        return original

    def _report_penalty(self, step: Step, site: Site, request_id: str, ids: list[int]) -> None:
        if request_id not in self._reported:
            self._reported.add(request_id)
            embeds = self.suspects[request_id]
            step.check_host_ids(site, request_id, ids, self._bound, prompt_embeds=embeds)

    def _check_parameters(self, step: Step, new: Any) -> None:
        params = new.sampling_params
        for name, field in _INDEXING.items():
            given = getattr(params, field, None)
            if not given or (name == "stop_token_ids" and not params.min_tokens):
                continue  # only `min_tokens` masks the stop tokens
            ids = [word[-1] for word in given] if name == "bad_words" else list(given)
            is_bad = step.check_host_ids(PARAMETERS, new.req_id, ids, self._bound, supplied_as=name)
            if is_bad and step.repair:
                params = new.sampling_params = copy.copy(params)
                setattr(params, field, _with_ids(given, ids))


def _with_ids(given: Any, ids: list[int]) -> Any:
    """Return a parameter's value with `ids` in the places from which they were taken."""
    if isinstance(given, dict):
        return dict(zip(ids, given.values(), strict=True))
    if isinstance(given, list) and isinstance(given[0], list):
        return [[*word[:-1], last] for word, last in zip(given, ids, strict=True)]
    return type(given)(ids)


def _has_penalties(params: Any) -> bool:
    others = params.frequency_penalty or params.presence_penalty
    return bool(params.repetition_penalty != 1 or others)
