"""Plants the faults that no ordinary request provokes, below every probe.

A request asks for one in its `extra_args` (`vllm_xargs` over HTTP; `extra_kwargs` if it pools):

    fault        logits      every logit of the row becomes `fault_value` ("-inf")
                 logit       one logit of the row becomes `fault_value` ("nan" or "inf")
                 hidden      the first layer's output for one token becomes it
                 last_hidden the same for the last layer's, which is not in the KV cache
                 image       the encoding of the step's first image becomes it
                 sampled     the innermost sampling function gives the id `fault_value`
                 prompt      the worker's copy of the prompt holds it, the scheduler's does not
                 host_row    V1: the host copy of the sampled row becomes [value, -1, -1, ...]
                 host_draft  V1: the host copy of the first draft holds it
                 crash       the sampler gathers by it from a tensor that no probe knows
                 input       V2: it enters the model's inputs after they have been checked
                 padding     V2: likewise, just past the last request of a padded batch
                 draft       0.36.0: the drafter samples it for each of the request's drafts
                 query       0.36.0: it is the first of the request's inputs to DFlash
    fault_at     the output position, negative in the prompt (for `prompt`, an index into it); the
                 first from there on for the host faults, `input` and `padding`; unused by some
    fault_once   if set, a second try at that position is left alone
    fault_rank   if set, other ranks are left alone
"""

import contextlib
import sys
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from cpu_rig import graphs


@dataclass(eq=False)
class Fault:
    kind: str
    value: int | str
    at: int
    once: bool
    prompt_length: int
    spent: bool = False


class Due(NamedTuple):
    """A fault whose position this step samples."""

    fault: Fault
    batch_row: int
    column: int
    logits_row: int


class Planter:
    def __init__(self, runner, rank):
        self.runner = runner
        self.rank = rank
        self.faults = {}
        self.spent_prompts = set()
        self.due = []
        self.speculating = False
        if runner.model_config.enforce_eager:
            for name, module in runner.get_model().named_modules():
                if name.endswith("model.layers.0.mlp"):
                    module.register_forward_hook(partial(self.break_states, "hidden"))
                elif name.endswith("model.norm"):
                    module.register_forward_hook(partial(self.break_states, "last_hidden"))
                elif name == "multi_modal_projector":
                    module.register_forward_hook(self.break_image)

    def break_states(self, kind, _module, _inputs, output):
        if not any(fault.kind == kind for fault in self.faults.values()):
            return
        states = output[0] if isinstance(output, tuple) else output
        request_ids, starts, positions = self.layout()
        positions = positions if positions.dim() == 1 else positions[0]
        for row, fault in self.rows_with(kind, request_ids):
            for token in range(starts[row], starts[row + 1]):
                if positions[token] == fault.prompt_length + fault.at:
                    states[token], fault.spent = float(fault.value), fault.once

    def break_image(self, _module, _inputs, output):
        for _, fault in self.rows_with("image", list(self.faults)):
            output[0], fault.spent = float(fault.value), fault.once

    def rows_with(self, kind, request_ids):
        faults = enumerate(map(self.faults.get, request_ids))
        return [(row, one) for row, one in faults if one and one.kind == kind and not one.spent]

    def before_forward(self, scheduler_output):
        for request_id in scheduler_output.finished_req_ids:
            self.faults.pop(request_id, None)
        for request in scheduler_output.scheduled_new_reqs:
            asked = getattr(request.sampling_params, "extra_args", None)
            asked = asked or getattr(request.pooling_params, "extra_kwargs", None) or {}
            if "fault" not in asked or asked.get("fault_rank", self.rank) != self.rank:
                continue
            fault = Fault(
                asked["fault"],
                asked["fault_value"],
                asked["fault_at"],
                bool(asked.get("fault_once")),
                len(request.prompt_token_ids),
            )
            self.faults.setdefault(request.req_id, fault)  # V2 is sent a preempted request anew.
            if fault.kind == "prompt" and request.req_id not in self.spent_prompts:
                self.spent_prompts.update([request.req_id] * fault.once)
                for field in ("prompt_token_ids", "prefill_token_ids"):
                    if ids := list(getattr(request, field, None) or ()):
                        ids[fault.at] = fault.value
                        setattr(request, field, ids)

    @contextlib.contextmanager
    def sampling(self):
        if self.faults and self.runner.execute_model_state is not None:
            self.prepare_step(self.runner.execute_model_state)
        try:
            yield
        finally:
            self.due = []

    def find_due(self, request_ids, row_counts, positions):
        """`positions` holds the sequence position of the input behind each logits row."""
        self.speculating = max(row_counts) > 1
        first_row = 0
        for batch_row, (request_id, count) in enumerate(zip(request_ids, row_counts, strict=True)):
            if (fault := self.faults.get(request_id)) and not fault.spent:
                column = fault.at - (int(positions[first_row]) + 1 - fault.prompt_length)
                if fault.kind.startswith("host"):
                    column = max(column, 0)
                if 0 <= column < count:
                    self.due.append(Due(fault, batch_row, column, first_row + column))
            first_row += count

    def due_of(self, kind):
        return [due for due in self.due if due.fault.kind == kind]

    def break_logits(self, logits):
        for kind, entries in (("logits", slice(None)), ("logit", -2)):
            for due in self.due_of(kind):
                logits[due.logits_row, entries] = float(due.fault.value)
                due.fault.spent = due.fault.once

    def break_sampled(self, ids):
        """One id for each request. With drafts these are bonus tokens, which may go unused."""
        for due in self.due_of("crash"):
            ids.gather(0, torch.tensor([due.fault.value]))
        for due in [] if self.speculating else self.due_of("sampled"):
            ids[due.batch_row] = due.fault.value
            due.fault.spent = due.fault.once
        return ids


class V1Planter(Planter):
    def __init__(self, runner, rank):
        from vllm.v1.sample import rejection_sampler

        super().__init__(runner, rank)
        if sampler := getattr(runner, "sampler", None):
            run_after(sampler, "greedy_sample", self.break_sampled)
            run_after(sampler.topk_topp_sampler, "forward", lambda out: self.break_sampled(out[0]))
        for name in ("rejection_greedy_sample_kernel", "rejection_random_sample_kernel"):
            run_after_kernel(rejection_sampler, name, self.break_verified)

    def layout(self):
        runner = self.runner
        positions = getattr(runner.positions, "gpu", runner.positions)
        return runner.input_batch.req_ids, runner.query_start_loc.gpu.tolist(), positions

    def prepare_step(self, state):
        runner = self.runner
        request_ids = runner.input_batch.req_ids
        drafts = state.scheduler_output.scheduled_spec_decode_tokens
        counts = [1 + len(drafts.get(request_id, ())) for request_id in request_ids]
        positions = getattr(runner.positions, "gpu", runner.positions)
        ends = runner.query_start_loc.gpu[1:].tolist()
        sampled_from = [positions[end - n : end] for end, n in zip(ends, counts, strict=False)]
        self.find_due(request_ids, counts, torch.cat(sampled_from))
        with torch.inference_mode():
            self.break_logits(state.logits)
            self.break_host_copies(runner.input_batch)

    def break_verified(self, rows, *_):
        for due in self.due_of("sampled"):
            if rows[due.batch_row, due.column] != -1:
                rows[due.batch_row, due.column :] = -1
                rows[due.batch_row, due.column] = due.fault.value
                due.fault.spent = due.fault.once

    def break_host_copies(self, batch):
        for due in self.due_of("host_row") + self.due_of("host_draft"):
            row = (batch.prev_req_id_to_index or {}).get(batch.req_ids[due.batch_row])
            if row is None or due.column:
                continue
            if due.fault.kind == "host_row":
                # Without a GPU the host copy is the device tensor itself.
                batch.sampled_token_ids_cpu = batch.sampled_token_ids_cpu.clone()
                batch.sampled_token_ids_cpu[row] = -1
                batch.sampled_token_ids_cpu[row, 0] = due.fault.value
            else:
                self.runner.draft_token_ids_cpu[row, 0] = due.fault.value
            due.fault.spent = True


class V2Planter(Planter):
    def __init__(self, runner, rank):
        from vllm.v1.worker.gpu.sample import sampler
        from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

        super().__init__(runner, rank)
        self.logits_pending = False
        self.request_ids = []
        if hasattr(runner.model, "compute_logits"):
            run_after(runner.model, "compute_logits", self.break_first_logits)
        if sharder := getattr(runner, "batch_sharder", None):
            run_after(sharder, "shard_sampler_inputs", lambda out: self.keep_own_shard(out[0]))
        run_after(sampler, "gumbel_sample", self.break_sampled)
        run_after_kernel(rejection_sampler_utils, "_insert_resampled_kernel", self.break_verified)
        run_before(runner, "prepare_attn", self.break_inputs)
        if hasattr(runner.speculator, "sample_draft"):
            self.plant_drafts(runner.speculator)
        if dflash := sys.modules.get("vllm.v1.worker.gpu.spec_decode.dflash.speculator"):
            run_after_kernel(dflash, "_prepare_dflash_inputs_kernel", self.break_queries)

    def layout(self):
        return self.batch.req_ids, self.batch.query_start_loc.tolist(), self.batch.positions

    def break_inputs(self, batch):
        self.batch = batch
        for kind in ("input", "padding"):
            for row, fault in self.rows_with(kind, batch.req_ids):
                start = int(batch.query_start_loc[row])
                index = start if kind == "input" else batch.num_tokens
                is_due = batch.positions[start] + 1 - fault.prompt_length >= fault.at
                if is_due and index < batch.num_tokens_after_padding:
                    batch.input_ids[index], fault.spent = fault.value, True

    def plant_drafts(self, speculator):
        sample_draft = speculator.sample_draft

        @graphs.kernel  # Drafts are sampled inside the drafter's graphs.
        def break_drafts(ids, state_indices):
            indices = self.runner.req_states.req_id_to_index
            for request_id, fault in self.faults.items():
                if fault.kind == "draft" and request_id in indices:
                    ids[state_indices[: len(ids)] == indices[request_id]] = fault.value

        def sample_and_break(hidden_states, positions, state_indices, *args, **kwargs):
            ids = sample_draft(hidden_states, positions, state_indices, *args, **kwargs)
            break_drafts(ids, state_indices)
            return ids

        speculator.sample_draft = sample_and_break

    def break_queries(self, ids, *_):
        for row, fault in self.rows_with("query", self.request_ids):
            ids[row * self.runner.speculator.num_query_per_req] = fault.value

    def prepare_step(self, state):
        batch = state.input_batch
        self.request_ids = batch.req_ids
        counts = batch.cu_num_logits[: batch.num_reqs + 1].diff().tolist()
        self.find_due(batch.req_ids, counts, batch.positions[batch.logits_indices])
        self.logits_pending = True

    def keep_own_shard(self, shard):
        rows = {self.faults.get(request_id): row for row, request_id in enumerate(shard.req_ids)}
        self.due = [
            due._replace(batch_row=rows[due.fault]) for due in self.due if due.fault in rows
        ]

    def break_first_logits(self, logits):
        """Later calls in a step are for prompt logprobs."""
        if self.logits_pending:
            self.break_logits(logits)
        self.logits_pending = False

    def break_verified(self, rows, _stride, num_sampled, *_):
        for due in self.due_of("sampled"):
            if due.column < num_sampled[due.batch_row]:
                rows[due.batch_row, due.column] = due.fault.value
                due.fault.spent = due.fault.once


def planter_for(runner, rank):
    return (V2Planter if hasattr(runner, "req_states") else V1Planter)(runner, rank)


def run_before(owner, name, edit_arguments):
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        edit_arguments(*args)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def run_after(owner, name, edit_result):
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        result = original(*args, **kwargs)
        edit_result(result)
        return result

    setattr(owner, name, wrapper)


def run_after_kernel(module, name, edit_arguments):
    kernel = getattr(module, name)

    class Launcher:
        def __getitem__(self, grid):
            def launch(*args, **kwargs):
                kernel[grid](*args, **kwargs)
                edit_arguments(*args)

            return launch

    setattr(module, name, Launcher())
