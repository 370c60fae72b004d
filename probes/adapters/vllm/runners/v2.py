"""The sites of vLLM's V2 model runner (`gpu/model_runner.py`), in the order an id passes them."""

from collections.abc import Callable
from typing import Any

from tokensan.probes import Call, Event, Policy, Probe, Role, Rows, Sampled, Site, Stage, Step
from tokensan.probes.adapters.vllm.runners import v2_drafters
from tokensan.probes.adapters.vllm.runners.startup import Inspection, startup_probe
from tokensan.probes.adapters.vllm.runners.worker import (
    HIDDEN_STATES,
    Worker,
    before_next_call,
    in_step,
    step_probes,
)

RUNNER = "vllm.v1.worker.gpu.model_runner"
PARTITIONER = "vllm.v1.worker.gpu.pcp_manager"
POOLER = "vllm.v1.worker.gpu.pool.pooling_runner"
SHARDER = "vllm.v1.worker.gpu.sample.batch_shard"
SAMPLER = "vllm.v1.worker.gpu.sample.sampler"
LOGPROBS = "vllm.v1.worker.gpu.sample.logprob"
PENALTIES = "vllm.v1.worker.gpu.sample.penalties"

INPUTS = Site(Event.MODEL_INPUTS, "GPUModelRunner.prepare_inputs", role=Role.INPUT)
GATHERED = Site(Event.SAMPLER_OUTPUT, "compute_topk_logprobs", role=Role.SAMPLED)
SAMPLED = Site(Event.SAMPLER_OUTPUT, "GPUModelRunner.sample")
SHARD = Site(Event.SAMPLER_OUTPUT, "gather_sampler_output")
OUTPUT = Site(Event.ASYNC_OUTPUT, "AsyncOutput.get_output")


def scrub_later(worker: Worker) -> None:
    """Zero blocks where vLLM does so itself: by then a connector is done with them."""
    runner = worker.runner

    def scrub() -> None:
        if worker.orders is None or not worker.orders.to_zero:
            return
        if not hasattr(runner.kv_connector, "handle_preemptions"):  # older versions wait only later
            metadata = worker.scheduler_output.kv_connector_metadata
            runner.kv_connector.kv_connector.handle_preemptions(metadata)
        worker.scrub()

    before_next_call(runner, "update_requests", scrub)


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
    if not v2_drafters.is_partitioned(worker.runner):
        _check_inputs(call.result, worker, step, step.check_inputs)


@in_step
def inputs_to_partition(call: Call, worker: Worker, step: Step) -> None:
    """Check the whole batch. A rank embeds only pieces of it, to which these rows do not apply."""
    _check_inputs(call["input_batch"], worker, step, step.check_ids)


def _check_inputs(batch: Any, worker: Worker, step: Step, check: Callable[..., None]) -> None:
    worker.set_batch(step, batch.req_ids)
    has_drafts = batch.num_draft_tokens and v2_drafters.allows_placeholders(worker)
    rows = Rows(
        ends=worker.ends(batch.query_start_loc, batch.num_reqs),
        exempt=worker.exempt,
        logit_ends=batch.cu_num_logits[1:] if has_drafts else None,
        no_draft=v2_drafters.no_draft(worker) if has_drafts else 0,
        sequence_lengths=batch.seq_lens,
    )
    worker.watcher.ends = rows.ends
    ids, count = batch.input_ids, batch.num_tokens
    check(INPUTS, ids if ids.shape[0] == count else ids[:count], worker.vocab_size, rows)
    if step.verdicts:
        worker.handover.after_inputs(step)


@in_step
def sampling_starts(call: Call, worker: Worker, step: Step) -> None:
    batch = call["input_batch"]
    if not step.batch.request_ids:
        worker.set_batch(step, batch.req_ids)
    worker.awaits_sampled = True
    worker.scanned_logits = 0


@in_step
def processed_logits(call: Call, worker: Worker, step: Step) -> None:
    """Scan the logits after masks and penalties. A large batch comes in chunks."""
    logits = call.result[1] if isinstance(call.result, tuple) else call.result
    if worker.awaits_sampled:
        if logits is not call["logits"]:  # the sampling parameters were applied to a copy
            step.scan_model_logits(call["logits"], first_row=worker.scanned_logits)
        step.scan_logits(logits, last=False, first_row=worker.scanned_logits)
        worker.scanned_logits += len(logits)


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
def sampled_shard(call: Call, worker: Worker, step: Step) -> None:
    """Check what this rank has sampled for its share of the batch, whose logits only it has."""
    if (output := call["local_output"]) is not None:
        shard = call["local_batch"]
        step.assign_rows(SHARD, shard.req_ids)
        _check_sampled(
            SHARD, (output, output.num_sampled, output.num_rejected), shard, worker, step
        )


@in_step
def sampled_ids(call: Call, worker: Worker, step: Step) -> None:
    """Check sampled ids before the host copy, the penalties, the broadcast and the drafter."""
    worker.awaits_sampled = False
    _check_sampled(SAMPLED, call.result, batch := call["input_batch"], worker, step)
    if batch.num_tokens > batch.num_reqs or getattr(batch, "has_prefill", True):
        hidden_states(call)


def _check_sampled(site: Site, result: Any, batch: Any, worker: Worker, step: Step) -> None:
    output, counts, rejected = result
    is_plain = not batch.num_draft_tokens and output.sampled_token_ids.shape[-1] == 1
    logit_ends = worker.one_logit_each if is_plain else batch.cu_num_logits[1:]
    sampled = Sampled(counts, rejected, None, logit_ends, batch.seq_lens)
    step.check_sampled(site, output.sampled_token_ids, worker.vocab_size, sampled)


@in_step
def hidden_states(call: Call, worker: Worker, step: Step) -> None:
    """Check the tokens whose logits nobody reads: those of prompts, and rejected drafts."""
    batch = call["input_batch"]
    ends = worker.ends(batch.query_start_loc, batch.num_reqs)
    step.check_hidden_states(HIDDEN_STATES, call["hidden_states"][: batch.num_tokens], ends)


def inspect(runner: Any) -> Inspection:
    probes, unguarded = v2_drafters.inspect(getattr(runner, "speculator", None))
    idle_stages = []
    if getattr(runner, "batch_sharder", None) is not None:
        idle_stages.append(Stage.LOGITS)  # a rank may have no share of a small batch
    return Inspection(probes, unguarded, idle_stages, [probe.name for probe in probes])


SITES = [
    *step_probes(RUNNER),
    Probe("KV scrubbing", RUNNER, "GPUModelRunner.update_requests"),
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
    Probe(
        "partitioned inputs",
        PARTITIONER,
        "PCPManager.partition_batch",
        ("input_batch",),
        before=inputs_to_partition,
        optional=True,
    ),
    Probe("logits", SAMPLER, "Sampler.apply_sampling_params", after=processed_logits),
    Probe(
        "logits",
        SAMPLER,
        "Sampler.sample",
        after=processed_logits,
        unless="Sampler.apply_sampling_params",
    ),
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
    Probe(
        "sharded sampling",
        SHARDER,
        "gather_sampler_output",
        ("local_output", "local_batch"),
        before=sampled_shard,
        optional=True,
    ),
    Probe(
        "pooled states",
        POOLER,
        "PoolingRunner.pool",
        ("hidden_states", "input_batch"),
        before=hidden_states,
        optional=True,
    ),
    *v2_drafters.PROBES,
]
PROBES = [*SITES, startup_probe("vLLM's V2 runner", RUNNER, SITES, OUTPUT, scrub_later, inspect)]
