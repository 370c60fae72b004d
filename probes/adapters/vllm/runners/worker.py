"""The life of a step in a vLLM worker, which is the same under both model runners."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any
from unittest import mock

import torch

from tokensan.probes import (
    Adapter,
    Batch,
    Call,
    Event,
    Ledger,
    Probe,
    Site,
    Stage,
    Step,
    contained,
    dispensable,
)
from tokensan.probes.adapters.vllm import messages, ranks
from tokensan.probes.adapters.vllm.kv import layouts
from tokensan.probes.adapters.vllm.kv.orders import Copy, Orders, Watch
from tokensan.probes.adapters.vllm.recomputing.comparer import Comparer
from tokensan.probes.adapters.vllm.recomputing.watcher import Watcher
from tokensan.probes.adapters.vllm.requests import RequestBook
from tokensan.probes.adapters.vllm.runners.arrivals import Arrivals
from tokensan.probes.adapters.vllm.runners.handover import NAN_PROBE, Handover
from tokensan.probes.adapters.vllm.weights import changes
from tokensan.probes.attaching.patching import attach
from tokensan.probes.diagnosis.audit import audits
from tokensan.probes.guard.workers.step import running
from tokensan.tracer.settings import settings

HIDDEN_STATES = Site(Event.HIDDEN_STATES, "GPUModelRunner.execute_model")

_GPU_WORKER = "vllm.v1.worker.gpu_worker"
_ATTRIBUTE = "tokensan_worker"
_CACHED_VIEWS = 4096
_scrub = contained("KV scrubbing", layouts.scrub)


class Worker:
    def __init__(
        self,
        adapter: Adapter,
        runner: Any,
        output_site: Site,
        stages: set[str],
        unguarded: list[str],
        carry_out_later: Callable[["Worker"], None],
    ) -> None:
        """`stages` names those that each step of this rank should pass.

        `carry_out_later` arranges for what is left of a step's orders to be done in time.
        """
        self._carry_out_later = contained("KV scrubbing", carry_out_later)
        config = runner.vllm_config
        model, returns_output = str(config.model_config.served_model_name), ranks.returns_output()
        self.runner = runner
        self.vocab_size: int = config.model_config.get_vocab_size()
        draft_config = getattr(config.speculative_config, "draft_model_config", None)
        # A drafter's inputs may hold ids of its own, such as a mask token.
        self.drafter_vocab_size = max(
            self.vocab_size, draft_config.get_vocab_size() if draft_config else 0
        )
        self.is_async = bool(config.scheduler_config.async_scheduling)
        self.is_first_stage = ranks.is_first_stage()
        self.arrivals = Arrivals(self.vocab_size)
        self.step: Step | None = None
        self.previous_step: Step | None = None
        # These last for one step.
        self.scheduler_output: Any = None
        self.orders: Orders | None = None
        self.exempt: torch.Tensor | None = None
        self.sequence_lengths: torch.Tensor | None = None
        self.scanned_logits = 0  # rows so far, while the sampler runs
        self.awaits_sampled = False
        self.verifying = False
        self.drafter_passes = 0

        self._book = RequestBook(model)
        self.watcher, self.comparer = Watcher(runner), Comparer(runner)
        self.weights = changes.follow(runner)
        self._stages = stages | {Stage.OUTPUT} if stages and returns_output else stages
        self.session = adapter.session(
            runner,
            runner.device,
            model=model,
            unguarded=unguarded,
            audits=True,
            max_requests=config.scheduler_config.max_num_seqs,
            vocab_size=self.vocab_size,
            find_request=self._book.find,
            steps_in_flight=config.parallel_config.pipeline_parallel_size + 1,
            max_sampled_width=getattr(runner, "decode_query_len", None)
            or getattr(config.speculative_config, "num_speculative_tokens", 0) + 1,
            returns_output=returns_output,
            decodes=config.model_config.runner_type != "pooling",
        )
        self.device = self.session.device
        self.handover = Handover(self.session, self._book, output_site, self.vocab_size)
        self._views: dict[tuple[int, int], torch.Tensor] = {}
        with torch.inference_mode(False):
            rows = config.scheduler_config.max_num_seqs
            self.one_logit_each = torch.arange(1, rows + 1, dtype=torch.int32, device=self.device)
        if runner.is_pooling_model and (module := sys.modules.get(_GPU_WORKER)):
            attach([_POOLING_STAGE], module)
        setattr(runner, _ATTRIBUTE, self)

    def begin(self, scheduler_output: Any) -> None:
        """Begin a step, unless it is empty or a warm-up."""
        self.previous_step = self.step or self.previous_step
        self.step = self.exempt = None
        envelope, self.scheduler_output = messages.read_envelope(scheduler_output), scheduler_output
        self.orders = Orders(*envelope.orders) if envelope.orders else None
        if self.orders is not None:
            for fields in self.orders.watches:
                self.watcher.add(Watch(*fields))
            for fields in self.orders.copies:
                contained(audits.WHAT, self.comparer.copy)(Copy(*fields))
            if self.runner.vllm_config.kv_transfer_config is None:
                self.scrub()
            self._carry_out_later(self)
        scheduled = scheduler_output.num_scheduled_tokens
        if scheduler_output.scheduled_new_reqs or scheduler_output.finished_req_ids:
            self.session.new_requests(self._book.update(scheduler_output, envelope.traceparents))
            self.arrivals.forget(scheduler_output.finished_req_ids)
            self.comparer.forget(scheduler_output.finished_req_ids)
        if not scheduled or (envelope.stamp is None and all(each[:1] == "_" for each in scheduled)):
            return  # a warm-up's requests are made up, and no scheduler has seen them
        self.handover.envelope = envelope
        is_decode = _is_decode(scheduler_output) if self.session.stages.is_open else None
        step = self.step = self.session.step(stamp=envelope.stamp, is_decode=is_decode)
        step.memo = self
        if self.weights.are_in_doubt:
            new_ids = [each.req_id for each in scheduler_output.scheduled_new_reqs]
            self.weights.before_step(step, scheduled if step.repair else new_ids)
        for new in scheduler_output.scheduled_new_reqs:
            self.arrivals.check(step, new)
        if step.watched:
            has_no_ids = not is_decode and any(self.arrivals.suspects.values())  # prompt embeddings
            step.expect(self._stages - {Stage.EMBEDDING} if has_no_ids else self._stages)

    def set_batch(
        self, step: Step, request_ids: Sequence[str], discarded: Sequence[Any] | None = None
    ) -> None:
        drafts = self.scheduler_output.scheduled_spec_decode_tokens
        step.batch = Batch(request_ids, drafts, discarded)
        if self._book.unchecked_prompts and (
            exempt := self._book.exempt(self.scheduler_output, request_ids)
        ):
            pinned = self.device.type == "cuda"
            counts = torch.tensor(exempt, dtype=torch.int32, device="cpu", pin_memory=pinned)
            self.exempt = counts.to(self.device, non_blocking=True)

    def ends(self, starts: torch.Tensor, count: int) -> torch.Tensor:
        """Return `starts[1 : count + 1]`. vLLM reuses that buffer, and a slice takes a while."""
        view = self._views.get(key := (starts.data_ptr(), count))
        if view is None:
            if len(self._views) > _CACHED_VIEWS:
                self._views.clear()
            view = self._views[key] = starts[1 : count + 1]
        return view

    def scrub(self) -> None:
        """Zero the blocks that this step's orders name, unless that has been done."""
        if self.orders is not None:
            _scrub(self.runner, self.orders.to_zero)
            self.orders = self.orders._replace(to_zero=[])


def before_next_call(runner: Any, method: str, hook: Callable[[], None]) -> None:
    """Run `hook` before the next call of a runner's method, at no cost to other steps."""

    def once(*args: Any, **kwargs: Any) -> Any:
        patch.stop()
        contained(f"GPUModelRunner.{method}", hook)()
        return getattr(runner, method)(*args, **kwargs)

    patch = mock.patch.object(runner, method, once)
    patch.start()


def in_step(hook: Callable[[Call, Worker, Step], None]) -> Callable[[Call], None]:
    """Run `hook` only inside a real step: warm-up and profile runs call the same functions."""

    @functools.wraps(hook)
    def run(call: Call) -> None:
        step = running.get(get_ident())
        if step is not None and step.memo is not None:
            hook(call, step.memo, step)

    return run


def step_probes(runner_module: str) -> list[Probe]:
    """Return the probes that begin and end steps."""

    def on_runner(name: str, method: str, **hooks: Any) -> Probe:
        return Probe(name, runner_module, f"GPUModelRunner.{method}", failed=_crash, **hooks)

    return [
        on_runner(
            "step start",
            "execute_model",
            arguments=("scheduler_output",),
            around=_new_step,
            after=_end_forward_pass,
            essential=True,
        ),
        on_runner("step end", "sample_tokens", around=_same_step, after=_end_step, essential=True),
        on_runner("step end", "pool", around=_same_step, after=_end_step, optional=True),
        on_runner("dummy runs", "_dummy_run", around=_dummy_run),
        on_runner("dummy runs", "capture_model", around=_dummy_run),
        # A device-side assert shows at whichever call next waits for the device.
        on_runner("crashes", "take_draft_token_ids", optional=True),
        Probe("crashes", _GPU_WORKER, "Worker.execute_model", failed=_crash, optional=True),
        Probe(
            "KV layout",
            _GPU_WORKER,
            "Worker.initialize_from_config",
            after=_has_a_cache,
            optional=True,
        ),
        NAN_PROBE,
        *changes.PROBES,
    ]


def worker_of(owner: Any) -> Worker | None:
    """Return the worker of a runner, or of vLLM's own worker."""
    return getattr(getattr(owner, "model_runner", owner), _ATTRIBUTE, None)


def _new_step(call: Call) -> contextlib.AbstractContextManager[Any] | None:
    worker: Worker | None = getattr(call.args[0], _ATTRIBUTE, None)
    if worker is None:
        return None
    worker.begin(output := call["scheduler_output"])
    if worker.watcher.watched and (due := worker.watcher.in_step(output)) and worker.step:
        call.memo = due
        return worker.watcher.watching(worker.step, output, due)
    return worker.step or worker.session.dummy


def _same_step(call: Call) -> Step | None:
    worker = getattr(call.args[0], _ATTRIBUTE, None)
    return worker and (worker.step or worker.session.dummy)


def _has_a_cache(call: Call) -> None:
    if settings().audit and (worker := worker_of(call["self"])):
        worker.comparer.announce()


def _dummy_run(call: Call) -> Step | None:
    worker = getattr(call["self"], _ATTRIBUTE, None)
    return worker and worker.session.dummy


@in_step
def _end_forward_pass(call: Call, worker: Worker, step: Step) -> None:
    if call.memo:
        with dispensable("the search for a NaN's origin"):
            worker.handover.reports[step] = worker.watcher.reports(
                worker.scheduler_output, call.memo
            )
    if due := worker.handover.envelope.to_compare:
        worker.handover.comparisons[step] = worker.comparer.results(due)
    call.result = worker.handover.after_forward(step, call.result, worker.scheduler_output)


@in_step
def _end_step(call: Call, worker: Worker, step: Step) -> None:
    call.result = worker.handover.after_step(step, call.result)


def _end_pooling_stage(call: Call) -> None:
    """End the step of an early pipeline stage whose runner gets no further call."""
    worker = worker_of(call["self"])
    if call.result is None and worker and worker.step and worker.runner.is_pooling_model:
        call.result = worker.handover.after_step(worker.step, None)


_POOLING_STAGE = Probe(
    "pooling stages", _GPU_WORKER, "Worker.execute_model", after=_end_pooling_stage
)


def _crash(call: Call) -> None:
    scheduled = getattr(call["scheduler_output"], "num_scheduled_tokens", ())
    request_ids = [name for name in scheduled if not name.startswith("_dummy")]
    if worker := worker_of(call["self"]):
        worker.session.crashed(call.result, request_ids)
    else:
        Ledger().crashed(call.result, 0, request_ids)


def _is_decode(scheduler_output: Any) -> bool:
    drafts = sum(map(len, scheduler_output.scheduled_spec_decode_tokens.values()))
    tokens = scheduler_output.total_num_scheduled_tokens - drafts
    is_one_each = tokens == len(scheduler_output.num_scheduled_tokens)
    return bool(is_one_each and not scheduler_output.scheduled_new_reqs)
