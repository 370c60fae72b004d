"""Where the ids and logits are in one step of SGLang: its models, its sampler and its verifier."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tokensan.probes import Batch, Call, Event, Probe, Role, Rows, Sampled, Site, Step, current_step
from tokensan.probes.adapters.sglang.kv import srt
from tokensan.probes.adapters.sglang.scheduler import Launch
from tokensan.probes.pytorch.embeddings.layers import guard_layer

_INPUTS = Site(Event.MODEL_INPUTS, "ModelRunner.forward")
_ROTATION = Site(Event.ROTATION, "ModelRunner.forward", drafter=True)
DRAFTS = Site(Event.DRAFT_OUTPUT, "SamplingPipeline.bind_verify", drafter=True)
_VERIFY_INPUTS = Site(Event.MODEL_INPUTS, "SamplingPipeline.bind_verify")
_HIDDEN_STATES = Site(Event.HIDDEN_STATES, "ModelRunner.forward")
_SAMPLED = Site(Event.SAMPLER_OUTPUT, "Sampler.forward")
_ACCEPTED = Site(Event.SAMPLER_OUTPUT, "VerifyStep.commit")
_FUTURE_TOKENS = Site(Event.NEXT_TOKEN, "FutureMap.relay", role=Role.NEXT_TOKEN)


def in_step(check: Callable[[Call, Step, Launch], None]) -> Callable[[Call], None]:
    """Make a hook of `check` that runs only in a step with requests."""

    @functools.wraps(check)
    def hook(call: Call) -> None:
        step = current_step()
        # Under data-parallel attention, an idle rank's step has no requests.
        if step is not None and isinstance(step.memo, Launch) and step.memo.reqs:
            check(call, step, step.memo)

    return hook


@in_step
def check_inputs(call: Call, step: Step, launch: Launch) -> None:
    runner, batch = call["self"], call["forward_batch"]
    ids, mode, count = batch.input_ids, batch.forward_mode, len(step.batch.request_ids)
    if ids is None or mode.is_target_verify():  # `check_drafts` has seen those
        return
    rows = Rows(sequence_lengths=batch.seq_lens)
    if mode.is_extend() and not mode.is_draft_extend_v2():
        lengths = batch.extend_seq_lens
        may_hold_markers = batch.contains_mm_inputs() or batch.input_embeds is not None
        rows = rows._replace(ends=lengths.cumsum(0), exempt=lengths if may_hold_markers else None)
    elif runner.is_draft_worker and len(ids) % count == 0:
        ids = ids.view(count, -1)
    if not runner.is_draft_worker:
        launch.lengths, launch.prompt_ends = batch.seq_lens, rows.ends
        launch.prompt_tokens = len(ids)
        step.check_inputs(_INPUTS, ids, launch.vocab_size, rows)
    elif launch.drafts_a_tree:
        step.check_inputs(_ROTATION, ids, launch.vocab_size, rows)


@in_step
def check_hidden_states(call: Call, step: Step, launch: Launch) -> None:
    """The KV of a prompt is published even if no logits are read from it, or none shows its NaN."""
    states, ends, launch.prompt_ends = call["hidden_states"], launch.prompt_ends, None
    if ends is not None and isinstance(states, Tensor) and len(states) >= launch.prompt_tokens:
        step.check_hidden_states(_HIDDEN_STATES, states[: launch.prompt_tokens], ends)


def _outside_compiled_code(hook: Callable[[Call], None]) -> Callable[[Call], None]:
    return lambda call: None if torch.compiler.is_compiling() else hook(call)


@in_step
def check_drafts(call: Call, step: Step, launch: Launch) -> None:
    rows, request_ids = call["rows"], step.batch.request_ids
    ids, launch.lengths = rows.draft_tokens, call["batch"].seq_lens + rows.width
    step.batch = Batch(request_ids, dict.fromkeys(request_ids, range(rows.width - 1)))
    if not rows.is_block:  # a block's model has already run
        step.check_ids(DRAFTS, ids[:, 1:], launch.vocab_size, Rows(all_drafts=True))
        layout = Rows(sequence_lengths=launch.lengths)
        step.check_inputs(_VERIFY_INPUTS, ids, launch.vocab_size, layout)


@in_step
def scan_logits(call: Call, step: Step, launch: Launch) -> None:
    logits = call["logits_output"].next_token_logits
    if launch.may_overflow and step.repair:
        _show_overflow(logits, call["sampling_info"])
    step.scan_logits(logits, repair=True)  # `torch.multinomial` would die of a broken row


@in_step
def scan_model_logits(call: Call, step: Step, launch: Launch) -> None:
    if launch.may_overflow:  # or a parameter would be blamed for the model's NaN
        step.scan_model_logits(call["logits_output"].next_token_logits)


@in_step
def note_model_peaks(call: Call, step: Step, launch: Launch) -> None:
    """Keep what `scan_model_logits` needs of a verify step, until the accepted rows are known."""
    logits = call["logits_output"].next_token_logits
    if launch.may_overflow and logits is not None and logits.shape[-1] >= launch.vocab_size:
        launch.model_peaks = logits.amax(dim=-1)


def _show_overflow(logits: Tensor, sampling_info: Any) -> None:
    """Put an infinity into each row that is sound until SGLang divides it by its temperature."""
    if not sampling_info.facts.all_greedy:
        temperatures = sampling_info.temperatures
        temperatures = temperatures.repeat_interleave(len(logits) // len(temperatures), dim=0)
        probabilities = srt("layers.sampler").sampler_softmax(logits, temperatures)
        overflows = probabilities.isnan().any(dim=-1) & logits.amax(dim=-1).isfinite()
        logits[:, 0].masked_fill_(overflows, math.inf)


@in_step
def check_sampled(call: Call, step: Step, launch: Launch) -> None:
    """Runs before logprobs are gathered by the ids or, if none are, after the sampler."""
    ids = call["batch_next_token_ids"] if call.result is None else call.result
    if step.awaits_sampled:
        sampled = Sampled(discarded=launch.discarded, sequence_lengths=launch.lengths)
        step.check_sampled(_SAMPLED, ids, launch.vocab_size, sampled)


@in_step
def scan_verified_logits(call: Call, step: Step, launch: Launch) -> None:
    logits = call.result[0]
    # One rank's shard of the vocabulary would give it another verdict than the rest get.
    if logits is not None and logits.shape[-1] >= launch.vocab_size:
        if launch.may_overflow and step.repair:
            _show_overflow(logits, call.result[1])
        step.scan_logits(logits, last=False, repair=True)


@in_step
def check_accepted(call: Call, step: Step, launch: Launch) -> None:
    accept, ends = call["accept"], None
    places = accept.accept_rows()
    if launch.model_peaks is not None:
        step.scan_model_logits(launch.model_peaks[places.flatten().clamp(min=0), None])
        ends = torch.arange(1, len(places) + 1, device=places.device) * places.shape[1]
    sampled = Sampled(
        accept.accept_lens,
        logit_ends=ends,
        sequence_lengths=launch.lengths,
        places=places,
        source=accept.tokens.view(-1),
    )
    step.check_sampled(_ACCEPTED, accept.accept_tokens(), launch.vocab_size, sampled)
    if launch.drafts_a_tree:  # a replayed graph passes no `ModelRunner.forward`
        step.begin_drafter(step.device)


@in_step
def check_future_tokens(call: Call, step: Step, launch: Launch) -> None:
    if (ids := call["payload"].bonus_tokens) is not None:
        step.check_ids(_FUTURE_TOKENS, ids, launch.vocab_size)


def verify_eagerly(find_graph: Callable[..., Any]) -> Callable[..., Any]:
    """A graph would hand on accepted ids before they are checked. SGLang can do without one."""

    def probed(*args: Any, **kwargs: Any) -> Any:
        step = current_step()
        return None if step is not None and step.repair else find_graph(*args, **kwargs)

    return probed


def guard_embedding(forward: Callable[..., Any]) -> Callable[..., Any]:
    def probed(self: Any, input_: Tensor, *args: Any, **kwargs: Any) -> Any:
        table, weight = self, getattr(self, "weight", None)
        if weight is not None and weight.shape[0] > self.num_embeddings_padded:
            table = SimpleNamespace(num_embeddings=weight.shape[0])  # the target's, lent to EAGLE
        return guard_layer(lambda ids: forward(self, ids, *args, **kwargs), input_, table, LAYER)

    return probed


LAYER, LAYER_MODULE = "VocabParallelEmbedding", "sglang.srt.layers.vocab_parallel_embedding"
_RUNNER, _SAMPLER = "sglang.srt.model_executor.model_runner", "sglang.srt.layers.sampler"
_PIPELINE = "sglang.srt.sampling.sampling_pipeline"

# fmt: off
PROBES = [
    Probe("model inputs", _RUNNER, "ModelRunner.forward", ("forward_batch",),
          before=check_inputs, essential=True),
    Probe("embedding", LAYER_MODULE, f"{LAYER}.forward", ("input_",), wrap=guard_embedding),
    Probe("hidden states", "sglang.srt.layers.logits_processor", "LogitsProcessor.forward",
          ("hidden_states",), before=_outside_compiled_code(check_hidden_states)),
    Probe("pooled states", "sglang.srt.layers.pooler", "Pooler.forward", ("hidden_states",),
          before=_outside_compiled_code(check_hidden_states), optional=True),
    Probe("model's logits", _PIPELINE, "SamplingPipeline.sample", ("logits_output",),
          before=scan_model_logits),
    Probe("sampler", _SAMPLER, "Sampler.forward", ("logits_output", "sampling_info"),
          needs=("sampler_softmax",), before=scan_logits, after=check_sampled),
    Probe("logprobs", "sglang.srt.layers.logprob_processor",
          "OutputLogprobProcessor.compute_logprobs", ("batch_next_token_ids",),
          before=check_sampled),
    Probe("drafts", _PIPELINE, "SamplingPipeline.bind_verify", ("batch", "rows"),
          before=check_drafts, essential=True),
    Probe("verified logits", _PIPELINE, "VerifyStep.adjust", ("logits_output",),
          before=note_model_peaks, after=scan_verified_logits),
    Probe("verification in a graph", "sglang.srt.speculative.eagle_post_verify_graphs",
          "EaglePostVerifyGraphs._key", wrap=verify_eagerly, optional=True),
    Probe("accepted tokens", _PIPELINE, "VerifyStep.commit", ("accept",), before=check_accepted),
    Probe("future tokens", "sglang.srt.managers.overlap_utils", "FutureMap.relay", ("payload",),
          before=check_future_tokens),
]
# fmt: on
