"""Checks the prompts and the steps of one `ContinuousBatchProcessor`."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tokensan.probes import (
    Adapter,
    Batch,
    Event,
    InvalidTokenError,
    Policy,
    Request,
    Rows,
    Sampled,
    Site,
    dispensable,
)
from tokensan.probes.adapters.transformers.batching import kv
from tokensan.probes.adapters.transformers.batching.peaks import Peaks
from tokensan.probes.adapters.transformers.batching.scheduler import Launched, Requests, describe
from tokensan.probes.adapters.transformers.batching.server import client_ids_of

PROMPT = Site(Event.PROMPT, "Scheduler.add_waiting_request")
INPUTS = Site(Event.MODEL_INPUTS, "ModelRunner.compute_batch")
SAMPLER = Site(Event.SAMPLER_OUTPUT, "ModelRunner._sample")
_WITH_RANKS = "with tensor parallelism, only a bad id in a prompt fails its request alone"


class Steps:
    def __init__(self, adapter: Adapter, manager: Any, processor: Any) -> None:
        model, ranks = manager.model, manager.distributed_helper
        self._processor, self._io = processor, processor.inputs_and_outputs
        self._stop: InvalidTokenError | None = None
        self._client_ids = client_ids_of(manager)
        rows = getattr(model.get_input_embeddings(), "num_embeddings", 0)
        self._vocab_size = rows or model.config.get_text_config().vocab_size
        self.requests = Requests(processor)
        max_requests = processor.cb_config.max_requests_per_batch
        self._peaks = Peaks(processor.logit_processor, max_requests, model.device)
        # Each rank has a scheduler and a part of the KV, so they could disagree on a NaN's source.
        is_sharded = ranks.tp_size > 1
        self.session = adapter.session(
            self.requests,
            model.device,
            found=dataclasses.replace(adapter.coverage(), can_repair=not is_sharded),
            unguarded=[_WITH_RANKS] * is_sharded,
            max_requests=max_requests,
            vocab_size=self._vocab_size,
            find_request=self._find,
            model=model.name_or_path or type(model).__name__,
            is_copy=not ranks.is_tp_driver,
        )

    def check_prompt(self, state: Any) -> None:
        if state._true_initial_tokens:
            return  # it was preempted, and has been checked
        ids = state.remaining_prefill_tokens
        try:
            self.session.check_prompt(PROMPT, state.request_id, ids, self._vocab_size)
        except InvalidTokenError as error:  # the policy `assert`. Here the engine would catch it
            self._stop = error
            return
        if state.error is None and ids != state.initial_tokens:
            state.initial_tokens = ids[:]  # clamped. The prefix cache goes by these

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        with contextlib.ExitStack() as entered:
            with self._on_compute_stream():  # only for our own launch, not the engine's copies
                entered.enter_context(self.session.dummy)
            yield

    def begin(self) -> None:
        """Begin the step whose inputs have just been prepared."""
        if (stop := self._stop) is not None:
            self._stop = None
            raise stop
        pairs = getattr(self._io, "io_pairs", None)
        host_io = pairs[self._io.current_pair].host_io if pairs else self._io
        futures = host_io.requests_in_batch
        step = self.session.step([each.state.request_id for each in futures])
        lengths = [each.state.position_offset for each in futures if each.has_new_token]
        self.requests.launched.append(Launched(step, host_io, futures, lengths))

    @contextlib.contextmanager
    def computing(self, batch: dict[str, Any]) -> Iterator[None]:
        """Run the model and the sampler as the latest step."""
        step, _, futures, lengths = self.requests.launched[-1]
        with self._on_compute_stream(), step:
            self._peaks.set_repair(step.policy is not Policy.TRACE and self.session.checks_logits)
            # With async batching the ids in flight are still -1. To fill them twice does no harm.
            self._io.carry_over_tokens(batch["input_ids"], *self._io.get_cb_kwargs()[:2])
            rows = Rows(batch["cu_seq_lens_q"][1 : len(futures) + 1])
            step.check_inputs(INPUTS, batch["input_ids"][0], self._vocab_size, rows)
            yield
            step.memo = self._peaks.to_host(len(lengths))

    @contextlib.contextmanager
    def delivering(self) -> Iterator[None]:
        """Judge the oldest step's output, around the code that hands it out."""
        requests, processor = self.requests, self._processor
        launched, is_async = requests.launched[0], processor.use_async_batching
        if is_async:
            self._io.prepare_batch_update()  # waits for the output
        try:
            with self._on_compute_stream():
                with dispensable("the check of a step's output"):
                    self._check_output(launched)
                with self.session.delivery(launched.step):
                    requests.served = [each for each in _sampled(launched) if _is_live(each)]
                    # Only in this mode does the engine skip the row of a request that has ended.
                    processor.use_async_batching = True
                    yield
        finally:
            processor.use_async_batching = is_async
            requests.launched.popleft()

    def _check_output(self, launched: Launched) -> None:
        step, states = launched.step, _sampled(launched)
        if step.memo is None or not states:
            return
        self.session.withheld(step)  # reads what the lookups found, while the rows are still theirs
        from_the_model, as_sampled = step.memo
        is_contained = step.policy is not Policy.TRACE and self.session.checks_logits
        if is_contained and self.requests.spreads_nan(launched) and from_the_model.isnan().all():
            with dispensable("the search for the request that spread a NaN"):
                self._recompute_bystanders(launched)
        names = [each.request_id for each in states]
        step.batch = Batch(names, discarded=[not _is_live(each) for each in states])
        output: Tensor = launched.host_io.output_ids[0, : len(states)]
        step.scan_model_logits(from_the_model)
        step.scan_logits(as_sampled)
        sampled = Sampled(sequence_lengths=torch.tensor(launched.lengths, dtype=torch.int32))
        step.check_sampled(SAMPLER, ids := output.cpu(), self._vocab_size, sampled)
        if step.policy is Policy.CLAMP:
            output.copy_(ids)

    def _recompute_bystanders(self, launched: Launched) -> None:
        """Take the step back for the requests that only read another's NaN. They have no incident.

        A request's NaN lies in its own KV one layer before it lies in that of its readers.
        """
        cache = self._processor.cache
        names = [each.state.request_id for each in launched.futures if _is_live(each.state)]
        layers = {name: kv.first_broken_layer(cache, name) for name in names}
        first = min(layers.values(), default=math.inf)
        for name in (name for name in names if layers[name] > first):
            self.requests.scrub(name)
            self.requests.recompute(name)

    def _on_compute_stream(self) -> contextlib.AbstractContextManager[Any]:
        stream = self._io.compute_stream
        if stream is None:
            return contextlib.nullcontext()
        manager: contextlib.AbstractContextManager[Any] = torch.get_device_module().stream(stream)
        return manager

    def _find(self, request_id: str) -> Request | None:
        state = self.requests.find(request_id)
        return state and describe(state, self._client_ids, self.session.model)


def _sampled(launched: Launched) -> list[Any]:
    """Return the states that a step samples a token for, in the order of its logits."""
    return [each.state for each in launched.futures if each.has_new_token]


def _is_live(state: Any) -> bool:
    """Return whether a request has neither ended nor been preempted since its step began."""
    return state.status.name in ("PREFILLING", "DECODING")
