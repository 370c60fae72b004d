"""The sites of vLLM's V2 model runner (`gpu/model_runner.py`), in the order an id passes them."""

from typing import Any

from tokensan.probes import Call, Event, Policy, Probe, Role, Rows, Sampled, Site, Stage, Step
from tokensan.probes.adapters.vllm.runners import v2_drafters
from tokensan.probes.adapters.vllm.runners.startup import Inspection, startup_probe
from tokensan.probes.adapters.vllm.runners.worker import Worker, in_step, step_probes

RUNNER = "vllm.v1.worker.gpu.model_runner"
OUTPUTS = "vllm.v1.worker.gpu.async_utils"
SAMPLER = "vllm.v1.worker.gpu.sample.sampler"
LOGPROBS = "vllm.v1.worker.gpu.sample.logprob"
PENALTIES = "vllm.v1.worker.gpu.sample.penalties"

INPUTS = Site(Event.MODEL_INPUTS, "GPUModelRunner.prepare_inputs")
GATHERED = Site(Event.SAMPLER_OUTPUT, "compute_topk_logprobs", role=Role.SAMPLED)
SAMPLED = Site(Event.SAMPLER_OUTPUT, "GPUModelRunner.sample")
OUTPUT = Site(Event.ASYNC_OUTPUT, "AsyncOutput.get_output")


def _is_partitioned(runner: Any) -> bool:
    return getattr(runner, "pcp_manager", None) is not None


def _is_sharded(runner: Any) -> bool:
    return getattr(runner, "batch_sharder", None) is not None


@in_step
def penalised_prompts(call: Call, worker: Worker, step: Step) -> None:
    """Hide bad ids from `bincount`, which marks each new prompt's in a row of its own."""
    call.memo = []
    for new in worker.scheduler_output.scheduled_new_reqs if worker.arrivals.suspects else ():
        if new.req_id in worker.arrivals.suspects:
            row = worker.runner.req_states.req_id_to_index[new.req_id]
            stored = call["all_token_ids"][row, : len(new.prompt_token_ids or ())]
            if (original := worker.arrivals.mask_v2_penalties(step, new, stored)) is not None:
                call.memo.append((stored, original))


def restore_prompts(call: Call) -> None:
    for stored, original in call.memo or ():
        stored.copy_(original)


@in_step
def model_inputs(call: Call, worker: Worker, step: Step) -> None:
    if _is_partitioned(call["self"]):
        return
    batch = call.result
    worker.set_batch(step, batch.req_ids)
    has_drafts = batch.num_draft_tokens and v2_drafters.allows_placeholders(worker)
    rows = Rows(
        ends=batch.query_start_loc[1 : batch.num_reqs + 1],
        exempt=worker.exempt,
        logit_ends=batch.cu_num_logits[1:] if has_drafts else None,
        no_draft=v2_drafters.no_draft(worker) if has_drafts else 0,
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
    """Scan the logits after masks and penalties. A large batch comes in chunks."""
    logits = call.result[1] if isinstance(call.result, tuple) else call.result
    if worker.awaits_sampled and worker.scanned_logits is not None:
        step.scan_logits(logits, last=False, first_row=worker.scanned_logits)
        worker.scanned_logits += len(logits)


def logits_of_older_samplers(call: Call) -> None:
    if not hasattr(call["self"], "apply_sampling_params"):
        processed_logits(call)


@in_step
def gathered_ids(call: Call, worker: Worker, step: Step) -> None:
    """Give logprobs a clamped copy of the ids that they index by.

    The id itself is dealt with by `sampled_ids` or, in a prompt, by `Arrivals`.
    """
    ids, batch = call["sampled_token_ids"], step.batch
    if step.policy is not Policy.TRACE:
        call["sampled_token_ids"] = ids.clamp(0, worker.vocab_size - 1)
    elif worker.awaits_sampled and len(ids) == len(batch.request_ids) and not batch.drafts:
        step.observe_ids(GATHERED, ids, worker.vocab_size, Rows())  # the gather may be fatal


@in_step
def sampled_ids(call: Call, worker: Worker, step: Step) -> None:
    """Check sampled ids before the host copy, the penalties, the broadcast and the drafter."""
    output, counts, rejected = call.result
    worker.awaits_sampled = False
    sampled = Sampled(
        counts=counts,
        rejected=rejected,
        logit_ends=call["input_batch"].cu_num_logits[1:],
        sequence_lengths=worker.sequence_lengths,
    )
    step.check_sampled(SAMPLED, output.sampled_token_ids, worker.vocab_size, sampled)


def inspect(runner: Any) -> Inspection:
    probes, unguarded = v2_drafters.inspect(getattr(runner, "speculator", None))
    idle_stages = []
    if _is_sharded(runner):
        unguarded.append("logits are not checked under batch-sharded sampling, only ids")
        idle_stages.append(Stage.LOGITS)
    if _is_partitioned(runner):
        unguarded.append("under prefill context parallelism a bad input id fails no request")
        idle_stages.append(Stage.INPUTS)
    return Inspection(probes, unguarded, idle_stages, [probe.name for probe in probes])


SITES = [
    *step_probes(RUNNER, OUTPUTS, ("AsyncOutput", "AsyncPoolingOutput")),
    Probe(
        "penalties",
        PENALTIES,
        "bincount",
        ("all_token_ids",),
        before=penalised_prompts,
        after=restore_prompts,
    ),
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
    *v2_drafters.PROBES,
]
PROBES = [*SITES, startup_probe("vLLM's V2 runner", RUNNER, SITES, OUTPUT, inspect)]
