"""The life of a step in a vLLM worker, which is the same under both model runners."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tokensan.probes.adapters.vllm import messages
from tokensan.probes.adapters.vllm.requests import RequestBook
from tokensan.probes.adapters.vllm.runners.arrivals import Arrivals
from tokensan.probes.adapters.vllm.runners.output_ids import OutputIds
from tokensan.probes.attaching.patching import Call, Coverage, Hook, Probe, announce
from tokensan.probes.guard import audit
from tokensan.probes.guard.ranks.relay import Relay
from tokensan.probes.guard.session import the_guard
from tokensan.probes.guard.sites import Batch, Site
from tokensan.probes.guard.step import Step
from tokensan.tracer.policies import Policy
from tokensan.tracer.write.writer import set_rank, warn_once

_GPU_WORKER = "vllm.v1.worker.gpu_worker"
_GROUPS = "vllm.distributed.parallel_state"
_ATTRIBUTE = "tokensan_worker"
_PENDING = "tokensan_step"
# Without one of these, a repaired id's request is not known, or its verdict goes nowhere.
_NEEDED_FOR_REPAIR = {audit.INPUTS, audit.OUTPUT}

_stepping: Worker | None = None


class Worker:
    def __init__(
        self, adapter: str, runner: Any, output_site: Site, can_repair: bool, sites: set[str]
    ) -> None:
        """`sites` names those that each step of this rank should pass."""
        config = runner.vllm_config
        self.runner = runner
        self.model = str(config.model_config.served_model_name)
        self.vocab_size: int = config.model_config.get_vocab_size()
        draft_config = getattr(config.speculative_config, "draft_model_config", None)
        # A drafter's inputs may hold ids of its own, such as a mask token.
        self.drafter_vocab_size = max(
            self.vocab_size, draft_config.get_vocab_size() if draft_config else 0
        )
        self.device = torch.empty(0, device=runner.device).device
        self.is_async = bool(config.scheduler_config.async_scheduling)
        self.is_first_stage = is_first_stage()
        self.arrivals = Arrivals(self.vocab_size)
        self.audit = audit.Audit(the_guard(), decodes=config.model_config.runner_type != "pooling")
        self.step: Step | None = None
        self.previous_step: Step | None = None
        # The rest lasts for one step.
        self.scheduler_output: Any = None
        self.exempt: torch.Tensor | None = None
        self.sequence_lengths: torch.Tensor | None = None
        self.scanned_logits: int | None = None  # rows so far, while the sampler runs
        self.awaits_sampled = False
        self.verifying = False
        self.drafter_passes = 0

        self._adapter = adapter
        self._output_ids = OutputIds(output_site, self.vocab_size)
        self._can_repair = can_repair
        self._book = RequestBook(self.model)
        self._unstamped_steps = itertools.count(1)
        self._reports = False
        self._has_answered = False
        self._relay: Relay | None = None
        self._returns_output = _returns_output()
        self._sites = sites | {audit.OUTPUT} if sites and self._returns_output else sites
        if torch.distributed.is_initialized():
            set_rank(torch.distributed.get_rank())
        the_guard().adapt(
            self.device,
            max_requests=config.scheduler_config.max_num_seqs,
            vocab_size=self.vocab_size,
            find_request=self._book.find,
            steps_in_flight=config.parallel_config.pipeline_parallel_size + 1,
            max_sampled_width=getattr(runner, "decode_query_len", None)
            or getattr(config.speculative_config, "num_speculative_tokens", 0) + 1,
        )
        setattr(runner, _ATTRIBUTE, self)

    def begin(self, scheduler_output: Any) -> None:
        guard = the_guard()
        self.previous_step = self.step or self.previous_step
        self.step = self.exempt = None
        stamp = messages.read_stamp(scheduler_output)
        scheduled = scheduler_output.num_scheduled_tokens
        guard.reporter.find_request = self._book.find
        guard.reporter.forget(
            self._book.update(scheduler_output, stamp.traceparents if stamp else {})
        )
        if self.arrivals.suspects:
            self.arrivals.forget(scheduler_output.finished_req_ids)
        if stamp is None and all(request_id.startswith("_") for request_id in scheduled):
            return  # a warm-up, whose made-up requests no scheduler has seen
        self._reports = stamp is not None
        if stamp is None:
            warn_once(
                "no stamp", "warning: vLLM's scheduler is not probed, so this worker only observes"
            )
            stamp = messages.Stamp(next(self._unstamped_steps), Policy.TRACE, None, {})
        self._output_ids.tokenizer_size = stamp.tokenizer_size
        if stamp.side_channel and not self._returns_output and self._relay is None:
            self._relay = Relay(stamp.side_channel, self.device)
        if scheduled:
            watched = self.audit.is_open and self._continue_audit(scheduler_output)
            policy = Policy(stamp.policy) if self._can_repair else Policy.TRACE
            self.scheduler_output = scheduler_output
            self.step = guard.begin(stamp.step, policy, self.device, watched=watched)
            if watched:
                self.audit.watch(self.step)
            for new in scheduler_output.scheduled_new_reqs:
                self.arrivals.check(self.step, new)

    def _continue_audit(self, scheduler_output: Any) -> bool:
        """Report the sites that turned out not to run. Returns whether to watch this step."""
        if missing := self.audit.judge():
            self._can_repair &= _NEEDED_FOR_REPAIR.isdisjoint(missing)
            reasons = dict.fromkeys(
                missing, "it did not run in the first steps, so it is unguarded"
            )
            loss = [] if self._can_repair else ["from now on this worker only observes"]
            announce(self._adapter, Coverage([], reasons, self._can_repair), loss, model=self.model)
        drafts = sum(map(len, scheduler_output.scheduled_spec_decode_tokens.values()))
        tokens = scheduler_output.total_num_scheduled_tokens - drafts
        is_decode = tokens == len(scheduler_output.num_scheduled_tokens)
        is_decode &= not scheduler_output.scheduled_new_reqs
        if not (self.audit.is_open and self.audit.wants(is_decode)):
            return False
        has_no_ids = not is_decode and any(self.arrivals.suspects.values())  # prompt embeddings
        self.audit.expect(self._sites - {audit.EMBEDDING} if has_no_ids else self._sites)
        return True

    def set_batch(
        self, step: Step, request_ids: Sequence[str], discarded: Sequence[Any] | None = None
    ) -> None:
        drafts = self.scheduler_output.scheduled_spec_decode_tokens
        step.batch = Batch(request_ids, drafts, discarded)
        if (exempt := self._book.exempt(self.scheduler_output, request_ids)) is not None:
            pinned = self.device.type == "cuda"
            counts = torch.tensor(exempt, dtype=torch.int32, device="cpu", pin_memory=pinned)
            self.exempt = counts.to(self.device, non_blocking=True)

    def relay_early(self, step: Step) -> None:
        """Before the forward pass, so that the verdict is ahead of the token that it concerns."""
        if self._relay is not None and not the_guard().is_late(self.device):
            self._relay.send_when_done(step, forward_only=True)

    def hand_over(self, step: Step, output: Any, *, forward_only: bool) -> None:
        if self._relay is not None:
            self._relay.send_when_done(step, forward_only=forward_only)
        elif hasattr(output, "get_output"):
            setattr(output, _PENDING, (self, step))
        elif getattr(output, "req_ids", None):  # never the shared empty output
            self.deliver(step, output)

    def deliver(self, step: Step, output: Any) -> None:
        """The host has waited for `output`, so the step's findings can be read with no sync."""
        guard = the_guard()
        verdicts = guard.collect(step)
        if self._output_ids.check(step, output):
            verdicts += guard.collect(step)
        # The first output always says something, or the scheduler warns that nobody guards it.
        if self._reports and (verdicts or not self._has_answered):
            self._has_answered = True
            messages.put_verdicts(output, verdicts)


def in_step(hook: Callable[[Call, Worker, Step], None]) -> Hook:
    """Run `hook` only inside a real step: warm-up and profile runs call the same functions."""

    @functools.wraps(hook)
    def run(call: Call) -> None:
        worker = _stepping
        if worker is not None and worker.step is not None:
            hook(call, worker, worker.step)

    return run


def step_probes(runner_module: str, outputs_module: str, outputs: Sequence[str]) -> list[Probe]:
    """`outputs` names the asynchronous output classes: for generation, then for pooling."""

    def on_runner(name: str, method: str, **hooks: Any) -> Probe:
        return Probe(name, runner_module, f"GPUModelRunner.{method}", **hooks)

    around_step = {"after": _leave_step, "failed": _crash_step}
    around_dummy = {"before": _enter_dummy, "after": _leave_dummy, "failed": _crash_dummy}
    around_output: dict[str, Any] = {"after": _deliver, "failed": _crash}
    generation, pooling = (f"{name}.get_output" for name in outputs)
    return [
        on_runner(
            "step start",
            "execute_model",
            arguments=("scheduler_output",),
            before=_begin_step,
            essential=True,
            **around_step,
        ),
        on_runner("step end", "sample_tokens", before=_enter_step, essential=True, **around_step),
        on_runner("step end", "pool", before=_enter_step, optional=True, **around_step),
        on_runner("dummy runs", "_dummy_run", **around_dummy),
        on_runner("dummy runs", "capture_model", **around_dummy),
        Probe("step output", outputs_module, generation, essential=True, **around_output),
        Probe("step output", outputs_module, pooling, optional=True, **around_output),
        # A device-side assert shows at whichever call next waits for the device.
        on_runner("crashes", "take_draft_token_ids", failed=_crash, optional=True),
        Probe("crashes", _GPU_WORKER, "Worker.execute_model", failed=_crash, optional=True),
    ]


def _begin_step(call: Call) -> None:
    worker = getattr(call["self"], _ATTRIBUTE, None)
    if worker is not None:
        worker.begin(call["scheduler_output"])
        _enter_step(call)


def _enter_step(call: Call) -> None:
    global _stepping
    guard = the_guard()
    worker = getattr(call["self"], _ATTRIBUTE, None)
    if worker is not None:
        call.memo = _stepping, guard.step  # a dummy run may be around this call
        _stepping = worker
        guard.enter(worker.step or guard.dummy, worker.device)


def _leave_step(call: Call) -> None:
    global _stepping
    worker = _stepping
    if call.memo is not None and worker is not None:
        _stepping, the_guard().step = call.memo
        if worker.step is not None:
            forward_only = call["scheduler_output"] is not None
            worker.hand_over(worker.step, call.result, forward_only=forward_only)


def _crash_step(call: Call) -> None:
    global _stepping
    _stepping = None
    the_guard().leave()
    _crash(call)


def _crash(call: Call) -> None:
    scheduled = getattr(call["scheduler_output"], "num_scheduled_tokens", ())
    the_guard().crashed(call.result, [name for name in scheduled if not name.startswith("_dummy")])


def _enter_dummy(call: Call) -> None:
    guard = the_guard()
    call.memo = guard.step
    worker = getattr(call["self"], _ATTRIBUTE, None)
    if worker is not None:
        guard.enter(guard.dummy, worker.device)


def _leave_dummy(call: Call) -> None:
    the_guard().step = call.memo


def _crash_dummy(call: Call) -> None:
    _leave_dummy(call)
    _crash(call)


def _deliver(call: Call) -> None:
    worker, step = vars(call["self"]).pop(_PENDING, (None, None))
    if worker is not None:
        worker.deliver(step, call.result)


def is_first_stage() -> bool:
    return bool(sys.modules[_GROUPS].get_pp_group().is_first_rank)


def is_last_stage() -> bool:
    return bool(sys.modules[_GROUPS].get_pp_group().is_last_rank)


def _returns_output() -> bool:
    """vLLM keeps the output of the last pipeline stage's first rank."""
    groups = sys.modules[_GROUPS]
    context_parallel = getattr(groups, "_PCP", None)
    return bool(
        is_last_stage()
        and groups.get_tp_group().rank_in_group == 0
        and (context_parallel is None or context_parallel.rank_in_group == 0)
    )
