"""Runs in a rig: changes vLLM 0.24.0 as a fork or a later release might, before probes attach."""

import torch
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import SamplerOutput
from vllm.v1.worker.gpu_input_batch import InputBatch
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

_bad_table_entries = set()


def like_a_fork():
    """The V1 runner differs from stock in the four ways that matter to the probes."""
    _mirror_history_into_the_token_table()
    _name_the_owners_of_drafts()
    _move_the_sampler_and_add_a_fast_path()


def bad_table_entries(llm):
    return _bad_table_entries


def _write_table(batch, row, start, ids):
    batch.token_ids_cpu[row, start : start + len(ids)] = ids
    _bad_table_entries.update(id_ for id_ in ids if id_ >= batch.vocab_size)


def _mirror_history_into_the_token_table():
    stock = InputBatch.update_async_output_token_ids

    def update_async_output_token_ids(self):
        stock(self)
        for row, history in enumerate(self.sampling_metadata.output_token_ids):
            _write_table(self, row, self.num_prompt_tokens[row], history)

    InputBatch.update_async_output_token_ids = update_async_output_token_ids


def _name_the_owners_of_drafts():
    def update_async_spec_token_ids(self, draft_token_ids, draft_token_req_ids=None):
        drafts = dict(zip(draft_token_req_ids, draft_token_ids, strict=True))
        for row, slots in enumerate(self.sampling_metadata.spec_token_ids or ()):
            if slots and self.req_ids[row] in drafts:
                slots[:] = drafts[self.req_ids[row]][: len(slots)]
                _write_table(self, row, self.num_tokens_no_spec[row], slots)

    InputBatch.update_async_spec_token_ids = update_async_spec_token_ids


def _move_the_sampler_and_add_a_fast_path():
    stock_init = GPUModelRunner.__init__

    def _sample(self, scheduler_output, logits, spec_decode_metadata):
        batch, sampling = self.input_batch, self.input_batch.sampling_metadata
        batch.update_async_output_token_ids()
        if spec_decode_metadata is None:
            if not sampling.all_greedy:
                return self.sampler(logits, sampling)
            ids = self.sampler.greedy_sample(logits)  # passes by `Sampler.sample`
            return SamplerOutput(ids.to(torch.int32).unsqueeze(-1), None)
        drafts, owners = self._get_draft_token_ids_cpu()
        batch.update_async_spec_token_ids(drafts[::-1], owners[::-1])  # not in the batch's order
        return self.rejection_sampler(spec_decode_metadata, None, logits, sampling)

    def init(self, *args, **kwargs):
        stock_init(self, *args, **kwargs)
        # The stock caller knows nothing of the new first argument.
        self._sample = lambda *rest: GPUModelRunner._sample(self, None, *rest)

    GPUModelRunner._sample, GPUModelRunner.__init__ = _sample, init


def with_a_renamed_draft_argument():
    stock = InputBatch.update_async_spec_token_ids
    InputBatch.update_async_spec_token_ids = lambda self, proposals: stock(self, proposals)


def with_a_renamed_sampler_argument():
    stock = GPUModelRunner._sample
    GPUModelRunner._sample = lambda self, logits, speculation: stock(self, logits, speculation)


def with_a_renamed_step_argument():
    stock = GPUModelRunner.execute_model
    GPUModelRunner.execute_model = lambda self, step, *rest: stock(self, step, *rest)


def with_a_renamed_scheduler_argument():
    stock = Scheduler.update_from_output
    Scheduler.update_from_output = lambda self, step, result: stock(self, step, result)
