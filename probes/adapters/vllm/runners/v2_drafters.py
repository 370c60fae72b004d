"""The sites in the speculators of vLLM's V2 model runner."""

import functools
import sys
from typing import Any

from tokensan.probes import PLACEHOLDER, Call, Event, Probe, Role, Rows, Site, Stage, Step
from tokensan.probes.adapters.vllm.runners.worker import Worker, in_step
from tokensan.probes.attaching.patching import attach, coverage

_MODULE = "vllm.v1.worker.gpu.spec_decode.{}.speculator"
VERIFIER = "vllm.v1.worker.gpu.spec_decode.rejection_sampler"
DFLASH = _MODULE.format("dflash")

ROTATION = Site(Event.ROTATION, "prepare_prefill_inputs", drafter=True)
MTP_ROTATION = Site(Event.ROTATION, "prepare_input_buffers", drafter=True)
QUERIES = Site(Event.ROTATION, "prepare_dflash_inputs", drafter=True, role=Role.INPUT)
DRAFTS = Site(Event.DRAFT_OUTPUT, "Speculator.propose", drafter=True)


@functools.cache
def _verifier_rejects_placeholders() -> bool:
    return hasattr(sys.modules.get(VERIFIER), "gather_draft_sampled")


def is_partitioned(runner: Any) -> bool:
    """Return whether each rank runs pieces of the prompts, in rows that are not the batch's."""
    return getattr(runner, "pcp_manager", None) is not None


def allows_placeholders(worker: Worker) -> bool:
    """Return whether vLLM's own drafts of -1 may stay among the model's inputs.

    The verifier reads them there. Only the embedding's probe keeps them from the table.
    """
    knows_drafts = Stage.EMBEDDING not in worker.session.stages.missing
    return _verifier_rejects_placeholders() and knows_drafts and not is_partitioned(worker.runner)


def no_draft(worker: Worker) -> int:
    """Return the id that takes a bad draft's place.

    Id 0 is safe for every reader, and is verified like any draft. But a verifier that weighs the
    drafter's probabilities would accept it too often, so that one gets -1 if the model can bear it.
    Otherwise the step is computed again.
    """
    runner = worker.runner
    if getattr(getattr(runner, "speculator", None), "draft_logits", None) is None:
        return 0
    reads_ids_itself = getattr(runner.model, "requires_raw_input_tokens", False)
    is_hidden = Stage.EMBEDDING in worker.session.stages.proven or not worker.is_first_stage
    return PLACEHOLDER if allows_placeholders(worker) and is_hidden and not reads_ids_itself else 0


@in_step
def drafter_starts(call: Call, worker: Worker, step: Step) -> None:
    speculator = call["self"]
    if getattr(speculator, "model", None) is not None:
        step.begin_drafter(worker.device)
    if step.watched and _has_probed_inputs(type(speculator)) and not is_partitioned(worker.runner):
        skips = call["num_speculative_tokens"] == 0 or getattr(speculator, "context_kv_only", False)
        step.expect([] if skips else [Stage.ROTATION, Stage.DRAFTER_EMBEDDING])


@in_step
def rotated_ids(call: Call, worker: Worker, step: Step) -> None:
    if is_partitioned(worker.runner):
        return  # they are still checked at the embedding, which names no request
    batch, buffers = call["input_batch"], call["input_buffers"]
    if (expanded := call["expanded_input_ids"]) is not None:
        ids, starts = expanded[: call.result], buffers.query_start_loc
    else:
        ids, starts = buffers.input_ids[: batch.num_tokens], batch.query_start_loc
    site = ROTATION if call["cached_draft_input_ids"] is None else MTP_ROTATION
    # The slots of rejected drafts keep what an earlier pass left there, for any request.
    last_live = call["last_token_indices"]
    rows = Rows(starts[1 : batch.num_reqs + 1], worker.exempt, last_live=last_live)
    step.check_inputs(site, ids, worker.drafter_vocab_size, rows)


@in_step
def query_ids(call: Call, worker: Worker, step: Step) -> None:
    """Check DFlash's inputs: for each request its last token, then a mask token for each draft."""
    if is_partitioned(worker.runner):
        return
    count, width = call["input_batch"].num_reqs, call["num_query_per_req"]
    ids = call["input_buffers"].input_ids[: count * width].view(count, width)
    bound = max(worker.drafter_vocab_size, call["parallel_drafting_token_id"] + 1)
    # Subclasses such as DSpark also look up ids in other shapes, which this layout would misname.
    is_plain = type(worker.runner.speculator).__module__ == DFLASH
    check = step.check_inputs if is_plain else step.check_ids
    check(QUERIES, ids, bound, Rows(exempt=worker.exempt))


@in_step
def later_passes_start(call: Call, worker: Worker, step: Step) -> None:
    step.begin_drafter(worker.device, decoding=not is_partitioned(worker.runner))


@in_step
def draft_ids(call: Call, worker: Worker, step: Step) -> None:
    drafts = call.result[: len(step.batch.request_ids)]
    rows = Rows(all_drafts=True, no_draft=no_draft(worker))
    if getattr(call["self"], "draft_logits", None) is not None:
        worker.handover.note_weighed_drafts(step, can_reject=rows.no_draft == PLACEHOLDER)
    step.check_ids(DRAFTS, drafts, worker.vocab_size, rows)


_INPUTS = [
    Probe(
        Stage.ROTATION,
        _MODULE.format(package),
        function,
        ("input_buffers", "input_batch", *arguments),
        after=hook,
        optional=True,
    )
    for package, function, hook, *arguments in (
        ("target_dependent_ar", "prepare_prefill_inputs", rotated_ids),
        ("standalone_ar", "prepare_prefill_inputs", rotated_ids),
        ("autoregressive", "prepare_prefill_inputs", rotated_ids),
        ("eagle", "prepare_eagle_inputs", rotated_ids),
        ("multi_module_mtp", "prepare_input_buffers", rotated_ids),
        (
            "dflash",
            "prepare_dflash_inputs",
            query_ids,
            "num_query_per_req",
            "parallel_drafting_token_id",
        ),
    )
]
PROBES = [
    *_INPUTS,
    *(
        Probe(
            "drafter's later passes",
            _MODULE.format(package),
            path,
            before=later_passes_start,
            optional=True,
        )
        for package, path in (
            ("autoregressive", "AutoRegressiveSpeculator._run_multi_step_decode"),
            ("autoregressive", "prepare_decode_inputs"),
            ("eagle", "prepare_eagle_decode"),
        )
    ),
]


def _has_probed_inputs(speculator: type) -> bool:
    modules = {each.__module__ for each in speculator.__mro__}
    return bool(coverage([each for each in _INPUTS if each.module in modules]).attached)


@functools.cache
def _propose_probe(speculator: type) -> Probe:
    """Probe the `propose` of the speculator in use. Each kind has its own."""
    path = f"{speculator.__name__}.propose"
    probe = Probe(Stage.DRAFTS, speculator.__module__, path, before=drafter_starts, after=draft_ids)
    attach([probe], sys.modules[speculator.__module__])
    return probe


def inspect(speculator: Any) -> tuple[list[Probe], list[str]]:
    """Probe the speculator in use. Returns that probe, and what stays unguarded."""
    kind = type(speculator)
    proposers = [each for each in kind.__mro__ if "propose" in vars(each)]
    unguarded = []
    if getattr(speculator, "model", None) is not None and not _has_probed_inputs(kind):
        unguarded.append(
            f"the inputs of {kind.__name__} are checked only at its embedding, and name no request"
        )
    return [_propose_probe(each) for each in proposers[:1]], unguarded
