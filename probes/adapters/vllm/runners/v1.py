"""The sites of vLLM's V1 model runner (`gpu_model_runner.py`), in the order an id passes them."""

import torch

from tokensan.probes import Call, Event, Probe, Role, Rows, Sampled, Site, Stage, Step
from tokensan.probes.adapters.vllm.runners import v1_history
from tokensan.probes.adapters.vllm.runners.startup import startup_probe
from tokensan.probes.adapters.vllm.runners.worker import (
    HIDDEN_STATES,
    Worker,
    before_next_call,
    in_step,
    step_probes,
)

RUNNER = "vllm.v1.worker.gpu_model_runner"
BATCH = "vllm.v1.worker.gpu_input_batch"
SAMPLER = "vllm.v1.sample.sampler"
VERIFIER = "vllm.v1.sample.rejection_sampler"
PROPOSERS = ("vllm.v1.spec_decode.llm_base_proposer", "vllm.v1.spec_decode.eagle")
DFLASH = "vllm.v1.spec_decode.dflash"

INPUTS = Site(Event.MODEL_INPUTS, "GPUModelRunner._prepare_input_ids")
SAMPLED = Site(Event.SAMPLER_OUTPUT, "Sampler.sample")
RECOVERED = Site(Event.RECOVERED, "sample_recovered_tokens")
VERIFIED = Site(Event.SAMPLER_OUTPUT, "rejection_sample")
OTHER_SAMPLERS = Site(Event.SAMPLER_OUTPUT, "GPUModelRunner._sample")
NEXT_TOKEN = Site(
    Event.NEXT_TOKEN, "SpecDecodeBaseProposer.prepare_next_token_ids_padded", role=Role.NEXT_TOKEN
)
ROTATION = Site(Event.ROTATION, "SpecDecodeBaseProposer.set_inputs_first_pass", drafter=True)
DRAFTS = Site(
    Event.DRAFT_OUTPUT, "GPUModelRunner.propose_draft_token_ids", drafter=True, role=Role.DRAFT
)
OUTPUT = Site(Event.STEP_OUTPUT, "ModelRunnerOutput")


def carry_out_later(worker: Worker) -> None:
    """Carry out the orders where vLLM zeroes blocks itself: a connector is done with them."""
    runner = worker.runner

    def carry_out() -> None:
        worker.scrub()
        for request_id in worker.orders.restarted if worker.orders else ():
            params = getattr(runner.requests.get(request_id), "sampling_params", None)
            # This runner gives prompt logprobs only once.
            if (count := getattr(params, "prompt_logprobs", None)) is not None:
                runner.num_prompt_logprobs[request_id] = worker.vocab_size if count == -1 else count

    before_next_call(runner, "_update_states", carry_out)


@in_step
def model_inputs(call: Call, worker: Worker, step: Step) -> None:
    runner = call["self"]
    count = runner.input_batch.num_reqs
    discarded = runner.discard_request_mask.np[:count].copy()
    worker.set_batch(step, runner.input_batch.req_ids[:count], discarded)
    worker.sequence_lengths = getattr(runner.seq_lens, "gpu", runner.seq_lens)
    rows = Rows(
        ends=worker.ends(runner.query_start_loc.gpu, count),
        exempt=worker.exempt,
        sequence_lengths=worker.sequence_lengths,
    )
    ids = runner.input_ids.gpu[: call["total_num_scheduled_tokens"]]
    worker.watcher.ends = rows.ends
    step.check_inputs(INPUTS, ids, worker.vocab_size, rows)
    if step.verdicts:
        worker.handover.after_inputs(step)


@in_step
def sampling_starts(call: Call, worker: Worker, step: Step) -> None:
    worker.verifying = call["spec_decode_metadata"] is not None
    worker.awaits_sampled = True
    if call["logits"] is not None:
        step.scan_model_logits(call["logits"])
    if worker.arrivals.suspects:
        worker.arrivals.mask_v1_penalties(step, call["self"].input_batch)


@in_step
def last_logits(call: Call, worker: Worker, step: Step) -> None:
    if worker.awaits_sampled:
        step.scan_logits(call["logits"])


@in_step
def sampled_ids(call: Call, worker: Worker, step: Step) -> None:
    # While verifying these are bonus tokens, which count only if every draft is accepted.
    if not worker.verifying:
        _check_sampled(SAMPLED, call.result[0].unsqueeze(-1), None, worker, step)


@in_step
def verified_logits(call: Call, worker: Worker, step: Step) -> None:
    step.scan_logits(call["target_logits"], last=False)


@in_step
def recovered_ids(call: Call, worker: Worker, step: Step) -> None:
    rows = Rows(ends=call["cu_num_draft_tokens"])
    step.observe_ids(RECOVERED, call.result, worker.vocab_size, rows)


@in_step
def verified_ids(call: Call, worker: Worker, step: Step) -> None:
    _check_sampled(VERIFIED, call.result, call["cu_num_draft_tokens"], worker, step)


@in_step
def other_samplers_ids(call: Call, worker: Worker, step: Step) -> None:
    """Check the ids of forks whose fast paths pass by both samplers above."""
    _check_sampled(OTHER_SAMPLERS, call.result.sampled_token_ids, None, worker, step)


def _check_sampled(
    site: Site, ids: torch.Tensor, logit_ends: torch.Tensor | None, worker: Worker, step: Step
) -> None:
    if worker.awaits_sampled:
        worker.awaits_sampled = False
        sampled = Sampled(logit_ends=logit_ends, sequence_lengths=worker.sequence_lengths)
        step.check_sampled(site, ids, worker.vocab_size, sampled)


@in_step
def hidden_states(call: Call, worker: Worker, step: Step) -> None:
    """Check the tokens whose logits nobody reads: those of prompts, and rejected drafts."""
    runner, count = call["self"], len(step.batch.request_ids)
    tokens = worker.scheduler_output.total_num_scheduled_tokens
    if tokens > count or runner.discard_request_mask.np[:count].any():
        ends = runner.query_start_loc.gpu[1 : count + 1]
        step.check_hidden_states(HIDDEN_STATES, call["hidden_states"][:tokens], ends)


@in_step
def gathered_ids(call: Call, worker: Worker, step: Step) -> None:
    """Clamp the prompt ids that logprobs index by. `Arrivals` has failed a bad one's request."""
    if worker.arrivals.suspects and step.repair:
        call["token_ids"] = call["token_ids"].clamp(0, worker.vocab_size - 1)


@in_step
def drafter_starts(call: Call, worker: Worker, step: Step) -> None:
    worker.drafter_passes = 0
    if hasattr(call["self"].drafter, "set_inputs_first_pass"):  # it has a model with an embedding
        step.begin_drafter(worker.device)
        if step.watched:
            step.expect([Stage.ROTATION, Stage.DRAFTER_EMBEDDING])


@in_step
def drafter_pads(call: Call, worker: Worker, step: Step) -> None:
    """Note the start of the drafter's later passes, for which it pads its batch a second time."""
    worker.drafter_passes += 1
    if worker.drafter_passes == 2:
        step.begin_drafter(worker.device, decoding=True)


@in_step
def next_ids(call: Call, worker: Worker, step: Step) -> None:
    # Under async scheduling the target reads these as well as the drafter.
    site = NEXT_TOKEN if worker.is_async else NEXT_TOKEN._replace(drafter=True)
    step.check_ids(site, call.result[0], worker.vocab_size, Rows(exempt=worker.exempt))


@in_step
def rotated_ids(call: Call, worker: Worker, step: Step) -> None:
    count, _, attention = call.result
    ends = attention.query_start_loc[1 : len(step.batch.request_ids) + 1]
    ids = call["self"].input_ids[:count]
    mask_token = getattr(call["self"], "parallel_drafting_token_id", 0)
    bound = max(worker.drafter_vocab_size, mask_token + 1)
    step.check_inputs(ROTATION, ids, bound, Rows(ends, worker.exempt))


@in_step
def draft_ids(call: Call, worker: Worker, step: Step) -> None:
    drafts, request_ids = call.result, step.batch.request_ids
    if getattr(call["self"], "_draft_probs", None) is not None:
        worker.handover.note_weighed_drafts(step, can_reject=False)
    if isinstance(drafts, torch.Tensor):
        rows = Rows(all_drafts=True)
        step.check_ids(DRAFTS, drafts[: len(request_ids)], worker.vocab_size, rows)
    elif drafts:
        for request_id, row in zip(request_ids, drafts, strict=False):
            step.check_host_ids(DRAFTS, request_id, row, worker.vocab_size)


SITES = [
    *step_probes(RUNNER),
    Probe("KV scrubbing", RUNNER, "GPUModelRunner._update_states"),
    Probe(
        "model inputs",
        RUNNER,
        "GPUModelRunner._prepare_input_ids",
        ("total_num_scheduled_tokens",),
        after=model_inputs,
        essential=True,
    ),
    Probe(
        "async output ids",
        BATCH,
        "InputBatch.update_async_output_token_ids",
        before=v1_history.output_ids,
    ),
    Probe(
        "async draft ids",
        BATCH,
        "InputBatch.update_async_spec_token_ids",
        ("draft_token_ids",),
        before=v1_history.draft_ids,
    ),
    Probe("logits", SAMPLER, "Sampler.sample", ("logits",), before=last_logits, after=sampled_ids),
    Probe(
        "recovered tokens",
        VERIFIER,
        "sample_recovered_tokens",
        ("cu_num_draft_tokens",),
        after=recovered_ids,
    ),
    Probe(
        "verified logits",
        VERIFIER,
        "rejection_sample",
        ("target_logits", "cu_num_draft_tokens"),
        before=verified_logits,
        after=verified_ids,
    ),
    Probe(
        "sampler output",
        RUNNER,
        "GPUModelRunner._sample",
        ("spec_decode_metadata",),
        before=sampling_starts,
        after=other_samplers_ids,
        essential=True,
    ),
    *(
        Probe("hidden states", RUNNER, path, ("hidden_states",), before=hidden_states)
        for path in ("GPUModelRunner._bookkeeping_sync", "GPUModelRunner._pool")
    ),
    Probe("logprobs", SAMPLER, "Sampler.gather_logprobs", ("token_ids",), before=gathered_ids),
    *(
        Probe(name, module, f"SpecDecodeBaseProposer.{method}", after=hook)
        for name, method, hook in (
            ("next tokens", "prepare_next_token_ids_padded", next_ids),
            ("drafter rotation", "set_inputs_first_pass", rotated_ids),
            ("drafter's later passes", "_determine_batch_execution_and_padding", drafter_pads),
        )
        for module in PROPOSERS
    ),
    Probe(
        "DFlash inputs",
        DFLASH,
        "DFlashProposer.set_inputs_first_pass",
        after=rotated_ids,
        optional=True,
    ),
    Probe(
        "draft output",
        RUNNER,
        "GPUModelRunner.propose_draft_token_ids",
        before=drafter_starts,
        after=draft_ids,
    ),
]
PROBES = [*SITES, startup_probe("vLLM's V1 runner", RUNNER, SITES, OUTPUT, carry_out_later)]
