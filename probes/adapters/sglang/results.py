"""Finds a NaN among the numbers that SGLang returns with no sampler in between.

Those are embeddings, scores, prompt logprobs, and the logprobs by which beams are picked.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tokensan.probes import Call, Event, Probe, Site, Step
from tokensan.probes.adapters.sglang.checks import in_step
from tokensan.probes.adapters.sglang.scheduler import Launch

_EMBEDDINGS = Site(Event.RESULT, "EmbeddingBatchResult.embeddings")
_LOGPROBS = Site(Event.RESULT, "LogitsProcessorOutput")
_BEAMS = Site(Event.RESULT, "BeamCoordinator.select_group")


def check(step: Step, scheduler: Any, batch: Any, result: Any) -> None:
    """Check a step's results, which the host has waited for."""
    for request_id, logprobs in step.memo.beam_logprobs:
        step.check_result(_BEAMS, request_id, logprobs, may_be_masked=True)
    if not scheduler.is_generation:
        for req, embedding in _embeddings(batch, result.embeddings):
            step.check_result(_EMBEDDINGS, req.rid, embedding)
    elif batch.return_logprob and batch.forward_mode.is_extend():
        processor = scheduler.batch_result_processor.logprob_result_processor
        for req, logprobs in _logprobs(batch, result, processor):
            if req.return_logprob:
                step.check_result(_LOGPROBS, req.rid, logprobs, may_be_masked=True)


def _embeddings(batch: Any, embeddings: Tensor | list[Tensor]) -> Iterator[tuple[Any, Tensor]]:
    if isinstance(embeddings, Tensor):
        values = embeddings.coalesce().values() if embeddings.is_sparse else embeddings
        if values.isfinite().all():
            return
    for req, embedding in zip(batch.reqs, embeddings, strict=False):
        if req is not batch.chunked_req:  # nobody reads that of an unfinished prompt
            yield req, embedding.to_dense()


def _logprobs(batch: Any, result: Any, processor: Any) -> Iterator[tuple[Any, Tensor]]:
    output = result.logits_output
    if output is None:  # an early pipeline stage
        return
    if output.input_logprobs_copy_done is not None:
        output.input_logprobs_copy_done.synchronize()
    if output.input_token_logprobs is not None:
        spans = result.extend_input_len_per_req, result.extend_logprob_start_len_per_req
        start = 0
        for req, *span in zip(batch.reqs, *spans, strict=True):
            count = max(processor.calculate_num_input_logprobs(req, *span), 0)
            yield req, output.input_token_logprobs[start : start + count]
            start += count
    if batch.is_prefill_only:  # as in scoring: no sampler has seen the last row
        for rows in (output.next_token_token_ids_logprobs_val, output.next_token_top_logprobs_val):
            for req, row in zip(batch.reqs, () if rows is None else rows, strict=False):
                if row is not None and req is not batch.chunked_req:
                    yield req, torch.as_tensor(row)


@in_step
def _note_beams(call: Call, step: Step, launch: Launch) -> None:
    launch.beam_logprobs.append((call["group"].leader.rid, call["top_logprobs"]))


PROBES = [
    Probe(
        "beams",
        "sglang.srt.beam_search.coordinator",
        "BeamCoordinator.select_group",
        ("group", "top_logprobs"),
        before=_note_beams,
        needs=("BeamCoordinator._free_member_rows",),
    )
]
