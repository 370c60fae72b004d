"""The sites of vLLM's V2 model runner (`gpu/model_runner.py`), in the order an id passes them."""

import functools
import sys
from typing import Any

from tokensan.kernels.guard_board import PLACEHOLDER
from tokensan.kernels.guard_interface import Rows, Sampled
from tokensan.probes import patching
from tokensan.probes.patching import Call, Probe
from tokensan.probes.sites import Site
from tokensan.probes.step import Step
from tokensan.probes.vllm import embedding
from tokensan.probes.vllm.startup import startup_probe
from tokensan.probes.vllm.worker import Worker, in_step, step_probes
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Event

RUNNER = "vllm.v1.worker.gpu.model_runner"
OUTPUTS = "vllm.v1.worker.gpu.async_utils"
SAMPLER = "vllm.v1.worker.gpu.sample.sampler"
LOGPROBS = "vllm.v1.worker.gpu.sample.logprob"
VERIFIER = "vllm.v1.worker.gpu.spec_decode.rejection_sampler"
ROTATIONS = {
    f"vllm.v1.worker.gpu.spec_decode.{package}.speculator": function
    for package, function in (
        ("target_dependent_ar", "prepare_prefill_inputs"),
        ("standalone_ar", "prepare_prefill_inputs"),
        ("autoregressive", "prepare_prefill_inputs"),
        ("eagle", "prepare_eagle_inputs"),
    )
}

INPUTS = Site(Event.MODEL_INPUTS, "GPUModelRunner.prepare_inputs")
GATHERED = Site(Event.SAMPLER_OUTPUT, "compute_topk_logprobs")
SAMPLED = Site(Event.SAMPLER_OUTPUT, "GPUModelRunner.sample")
ROTATION = Site(Event.ROTATION, "prepare_prefill_inputs", drafter=True)
DRAFTS = Site(Event.DRAFT_OUTPUT, "Speculator.propose", drafter=True)
OUTPUT = Site(Event.ASYNC_OUTPUT, "AsyncOutput.get_output")


@functools.cache
def _placeholder_is_no_draft() -> bool:
    """Whether a draft of -1 is safe: the verifier rejects it, and the embedding probe hides it."""
    rejects = hasattr(sys.modules.get(VERIFIER), "gather_draft_sampled")
    return rejects and not any(embedding.attached().values())


def _no_draft() -> int:
    return PLACEHOLDER if _placeholder_is_no_draft() else 0


def _is_partitioned(runner: Any) -> bool:
    return getattr(runner, "pcp_manager", None) is not None


def _is_sharded(runner: Any) -> bool:
    return getattr(runner, "batch_sharder", None) is not None


@in_step
def model_inputs(call: Call, worker: Worker, step: Step) -> None:
    if _is_partitioned(call["self"]):
        return
    batch = call.result
    worker.set_batch(step, batch.req_ids)
    rows = Rows(
        ends=batch.query_start_loc[1 : batch.num_reqs + 1],
        exempt=worker.exempt,
        logit_ends=batch.cu_num_logits[1:] if _placeholder_is_no_draft() else None,
        no_draft=_no_draft(),
        sequence_lengths=batch.seq_lens,
    )
    step.check_inputs(INPUTS, batch.input_ids[: batch.num_tokens], worker.vocab_size, rows)
    worker.relay_early(step)


@in_step
def sampling_starts(call: Call, worker: Worker, step: Step) -> None:
    batch = call["input_batch"]
    if not step.batch.request_ids:
        worker.set_batch(step, batch.req_ids)
    worker.awaits_sampled = True
    worker.sequence_lengths = batch.seq_lens
    # A rank's shard of the batch has other rows than the gathered output that is checked below.
    worker.scanned_logits = None if _is_sharded(call["self"]) else 0


@in_step
def processed_logits(call: Call, worker: Worker, step: Step) -> None:
    """Many rows come in chunks."""
    logits = call.result[1] if isinstance(call.result, tuple) else call.result
    if worker.awaits_sampled and worker.scanned_logits is not None:
        step.scan_logits(logits, last=False, first_row=worker.scanned_logits)
        worker.scanned_logits += len(logits)


def logits_of_older_samplers(call: Call) -> None:
    if not hasattr(call["self"], "apply_sampling_params"):
        processed_logits(call)


@in_step
def gathered_ids(call: Call, worker: Worker, step: Step) -> None:
    """Logprobs index by id, unchecked, before the sampler returns. They get a harmless copy, and
    `sampled_ids` then deals with the id itself."""
    if not worker.awaits_sampled:
        return
    ids = call["sampled_token_ids"]
    if step.policy is not Policy.TRACE:
        call["sampled_token_ids"] = ids.clamp(0, worker.vocab_size - 1)
    elif len(ids) == len(step.batch.request_ids) and not step.batch.drafts:
        step.observe_ids(GATHERED, ids, worker.vocab_size, Rows())  # the gather may be fatal


@in_step
def sampled_ids(call: Call, worker: Worker, step: Step) -> None:
    """Before the host copy, the penalty counters, the pipeline's broadcast and the drafter."""
    output, counts, rejected = call.result
    worker.awaits_sampled = False
    sampled = Sampled(
        counts=counts,
        rejected=rejected,
        logit_ends=call["input_batch"].cu_num_logits[1:],
        sequence_lengths=worker.sequence_lengths,
    )
    step.check_sampled(SAMPLED, output.sampled_token_ids, worker.vocab_size, sampled)


@in_step
def rotated_ids(call: Call, worker: Worker, step: Step) -> None:
    batch, buffers = call["input_batch"], call["input_buffers"]
    if (expanded := call["expanded_input_ids"]) is not None:
        ids, starts = expanded[: call.result], buffers.query_start_loc
    else:
        ids, starts = buffers.input_ids[: batch.num_tokens], batch.query_start_loc
    rows = Rows(starts[1 : batch.num_reqs + 1], worker.exempt)
    step.check_inputs(ROTATION, ids, worker.drafter_vocab_size, rows)


@in_step
def draft_ids(call: Call, worker: Worker, step: Step) -> None:
    drafts = call.result[: len(step.batch.request_ids)]
    step.check_ids(DRAFTS, drafts, worker.vocab_size, Rows(all_drafts=True, no_draft=_no_draft()))


@functools.cache
def _draft_probe(speculator: type) -> Probe:
    """Each speculator has a `propose` of its own, so the one in use is probed when it is met."""
    probe = Probe(
        "draft output", speculator.__module__, f"{speculator.__name__}.propose", after=draft_ids
    )
    patching.attach([probe], sys.modules[speculator.__module__])
    return probe


def inspect(runner: Any) -> tuple[list[Probe], list[str]]:
    classes = type(getattr(runner, "speculator", None)).__mro__
    proposers = [each for each in classes if "propose" in vars(each)]
    unguarded = []
    if proposers and not any(each.__module__ in ROTATIONS for each in classes):
        unguarded.append(f"the inputs of {classes[0].__name__} are checked only at its embedding")
    if _is_sharded(runner):
        unguarded.append("logits are not checked under batch-sharded sampling, only ids")
    if _is_partitioned(runner):
        unguarded.append("under prefill context parallelism a bad input id fails no request")
    return [_draft_probe(each) for each in proposers[:1]], unguarded


SITES = [
    *step_probes(RUNNER, OUTPUTS, ("AsyncOutput", "AsyncPoolingOutput")),
    Probe(
        "model inputs", RUNNER, "GPUModelRunner.prepare_inputs", after=model_inputs, essential=True
    ),
    Probe("logits", SAMPLER, "Sampler.apply_sampling_params", after=processed_logits),
    Probe("logits", SAMPLER, "Sampler.sample", after=logits_of_older_samplers),
    *(
        Probe("logprobs", LOGPROBS, function, ("sampled_token_ids",), before=gathered_ids)
        for function in ("compute_topk_scores", "compute_topk_logprobs")
    ),
    Probe(
        "sampler output",
        RUNNER,
        "GPUModelRunner.sample",
        ("input_batch",),
        before=sampling_starts,
        after=sampled_ids,
        essential=True,
    ),
    *(
        Probe(
            "drafter rotation",
            module,
            function,
            ("input_buffers", "input_batch"),
            after=rotated_ids,
            optional=True,
        )
        for module, function in ROTATIONS.items()
    ),
]
PROBES = [*SITES, startup_probe("vLLM's V2 runner", RUNNER, SITES, OUTPUT, inspect)]
