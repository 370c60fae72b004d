"""Runs a plan on the device: inputs, target, sampler, drafter.

`launch` does not wait for its own step, and `collect` does. Under async scheduling the next launch
comes between the two, and finds -1 where the step in flight has yet to report its tokens and
drafts. The device fills those in by itself, unless the host needs them.
"""

from dataclasses import dataclass

from torch import Tensor

from tokensan.engine.batch import Batch, Row, Sequence
from tokensan.engine.config import EngineConfig
from tokensan.engine.device import HostCopy, upload
from tokensan.engine.drafters import ModelDrafter, look_up_ngram
from tokensan.engine.hooks import Hooks
from tokensan.engine.model.attention import Layout
from tokensan.engine.model.decoder import Decoder
from tokensan.engine.parts import FILLER, Parts, count_valid
from tokensan.engine.sampling.sampler import PendingLogprobs, Sampler
from tokensan.engine.scheduling.plan import Plan, Result, Work
from tokensan.kernels.sampling.torch_kernels import PLACEHOLDER


@dataclass
class Launched:
    """A step whose output may still be on its way."""

    plan: Plan
    batch: Batch
    row_of: dict[Sequence, int]  # those that sampled
    sampled: HostCopy
    top_logits: HostCopy
    logprobs: dict[int, PendingLogprobs]
    next_ids: Tensor
    drafts: Tensor | None = None
    host_drafts: HostCopy | None = None
    is_in_table: bool = False


class Runner:
    def __init__(
        self,
        config: EngineConfig,
        target: Decoder,
        draft: Decoder | None,
        num_blocks: int,
        parts: Parts,
        hooks: Hooks,
    ) -> None:
        self._config, self._target, self._parts, self._hooks = config, target, parts, hooks
        self._vocab_size = target.checkpoint.vocab_size
        slots = num_blocks * config.block_size
        self.cache = target.new_cache(slots)
        self._sampler = Sampler(parts, hooks, config.recovery_tile, config.seed, target.device)
        self._drafter: ModelDrafter | None = None
        if draft is not None:
            is_head = config.method == "eagle"
            self._drafter = ModelDrafter(draft, is_head, config.num_drafts, slots, parts, hooks)
        self._sequences: dict[str, Sequence] = {}
        self._previous: Launched | None = None

    def launch(self, plan: Plan) -> Launched:
        hooks = self._hooks
        hooks.step_begin(plan.number, [work.request.id for work in plan.work])
        batch = self._prepare_inputs(plan)
        hooks.model_inputs(batch)
        drafts, target = batch.take_drafts(), self._target
        if batch.watcher is not None:
            target = target.watched(batch.watcher)

        bounds = [row.start + row.length for row in batch.rows]
        layout = Layout(batch.slots, batch.starts, batch.lengths, bounds, target.dtype)
        hidden = target.forward(batch.input_ids, layout, self.cache)
        logits = target.logits(hidden[batch.logit_slots])
        hooks.model_logits(logits)
        samples = self._sampler.sample(logits, drafts, batch)

        backup = upload([self._parts.backup_token(row) for row in batch.rows], batch.device)
        next_ids, counts = self._parts.prepare_next_token_ids_padded(
            samples.ids, batch.discarded, backup, self._vocab_size
        )
        hooks.next_tokens(next_ids, batch)
        # These copies go before the drafter, so that the host can work while it runs.
        sampled, top_logits = HostCopy(samples.ids), HostCopy(samples.top_logits)
        row_of = {row.sequence: index for index, row in enumerate(batch.rows) if row.samples}
        step = Launched(plan, batch, row_of, sampled, top_logits, samples.logprobs, next_ids)
        if self._drafter is not None:
            step.drafts = self._drafter.propose(batch, hidden, next_ids, counts)
            if any(row.request.params.reads_history for row in batch.rows):
                step.host_drafts = HostCopy(step.drafts)
        hooks.step_end()
        self._previous = step
        return step

    def collect(self, step: Launched) -> list[Result]:
        sampled, top_logits = self._wait_for_rows(step), step.top_logits.wait()
        results = []
        for index, row in enumerate(step.batch.rows):
            result = Result(row.end, top_logit=top_logits[step.batch.logit_spans[index].start])
            if row.samples:
                ids = sampled[index][: count_valid(sampled[index], self._vocab_size)]
                result.token_ids, result.num_drafts = ids, len(row.drafts)
                result.end += len(ids) - 1
                if index in step.logprobs:
                    result.logprobs = step.logprobs[index].wait()
                if not step.is_in_table:
                    _replace_placeholders(row, ids)
            results.append(result)
        step.is_in_table = True
        return results

    def _wait_for_rows(self, step: Launched) -> list[list[int]]:
        rows = step.sampled.wait()
        if not step.is_in_table:  # the first time
            self._hooks.output_ready(step.plan.number)
        return rows

    def _prepare_inputs(self, plan: Plan) -> Batch:
        for request_id in plan.released:
            self._sequences.pop(request_id, None)
        previous = self._previous
        # With drafts, the host cannot tell where a request goes on until it has seen the row.
        needs_ids = self._config.num_drafts or any(
            work.request.params.reads_history for work in plan.work
        )
        if previous is not None and not previous.is_in_table and needs_ids:
            self._update_async_output_token_ids(previous)
        rows = [self._row(work) for work in plan.work]
        if previous is not None and previous.host_drafts is not None:
            self._update_async_spec_token_ids(rows, previous.row_of, previous.host_drafts.wait())
        batch = Batch(rows, self._config.block_size, self._target.device)
        if previous is not None:
            _fill_on_device(batch, previous)
        for row in rows:
            if row.samples:
                row.sequence.token_ids[row.end :] = [PLACEHOLDER] * row.num_placeholders
        return batch

    def _row(self, work: Work) -> Row:
        if work.token_ids is not None:
            self._sequences[work.request.id] = Sequence(work.request, work.token_ids)
        sequence = self._sequences[work.request.id]
        start = min(work.start, len(sequence.token_ids) - 1)
        drafts = []
        if work.max_drafts and self._drafter is None:
            drafts = look_up_ngram(sequence.token_ids, work.max_drafts)
        elif self._previous is not None and sequence in self._previous.row_of:
            drafts = [PLACEHOLDER] * work.max_drafts
        return Row(sequence, start, start + work.num_tokens, drafts, work.samples, work.blocks)

    def _update_async_output_token_ids(self, step: Launched) -> None:
        for row, sampled in zip(step.batch.rows, self._wait_for_rows(step), strict=True):
            if row.samples and row.request.id in self._sequences:
                ids = sampled[: self._parts.count_async_output(sampled, self._vocab_size)]
                fields = {
                    "num_sampled_ids": len(ids),
                    "num_placeholders": row.num_placeholders,
                    "first_placeholder": row.end - len(row.request.prompt),
                    "old_no_spec_end": len(row.sequence.token_ids) - len(row.drafts),
                }
                self._hooks.async_output(row.request.id, ids, fields)
                _replace_placeholders(row, ids)
        step.is_in_table = True

    def _update_async_spec_token_ids(
        self, rows: list[Row], row_of: dict[Sequence, int], drafts: list[list[int]]
    ) -> None:
        for row in rows:
            if row.drafts and row.request.params.reads_history:
                ids = drafts[row_of[row.sequence]][: len(row.drafts)]
                ids = ids[: ids.index(PLACEHOLDER)] if PLACEHOLDER in ids else ids
                self._hooks.async_drafts(row.request.id, ids)
                row.drafts[: len(ids)] = ids


def _replace_placeholders(row: Row, ids: list[int]) -> None:
    row.sequence.token_ids[row.end : row.end + row.num_placeholders] = ids or [FILLER]


def _fill_on_device(batch: Batch, previous: Launched) -> None:
    """Write the last step's tokens and drafts over the placeholders among the inputs."""
    ends = [
        (row, end, previous.row_of[row.sequence])
        for row, end in zip(batch.rows, batch.host_ends, strict=True)
        if row.sequence in previous.row_of
    ]
    if not previous.is_in_table:
        slots = [end - row.length for row, end, _ in ends]
        batch.fill(slots, previous.next_ids, [source for _, _, source in ends])
    if previous.drafts is not None:
        width = previous.drafts.shape[1]
        slots = [slot for row, end, _ in ends for slot in range(end - len(row.drafts), end)]
        indices = [source * width + n for row, _, source in ends for n in range(len(row.drafts))]
        batch.fill(slots, previous.drafts, indices)
