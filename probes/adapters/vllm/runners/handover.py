"""Puts a step's verdicts on the output that a worker returns, once the host has waited for it."""

import contextvars
import copy
import sys
from collections.abc import Callable
from typing import Any

import torch

from tokensan.probes import Event, Policy, Probe, Session, Site, Step, Verdict, contained
from tokensan.probes.adapters.vllm import messages, ranks
from tokensan.probes.adapters.vllm.messages import Answer
from tokensan.probes.adapters.vllm.ranks import Route
from tokensan.probes.adapters.vllm.requests import RequestBook
from tokensan.probes.diagnosis.audit.comparison import Result
from tokensan.probes.diagnosis.nan.conclusion import RankReport

POOLED = Site(Event.RESULT, "ModelRunnerOutput.pooler_output")
PROMPT_LOGPROBS = Site(Event.RESULT, "ModelRunnerOutput.prompt_logprobs_dict")

_OUTPUTS = "vllm.v1.outputs"
_SCORES = "prompt_token_id_logprobs_dict"
_EARLIER_STAGES = "tokensan_answers"
_WHERE_DRAFTS_ARE_REPLACED = (Event.DRAFT_OUTPUT, Event.MODEL_INPUTS)
_NEED_NO_RELAY = (Route.ALONE, Route.REPLIES, Route.PEERS)
_FAIL_REQUESTS = (Policy.DROP, Policy.ASSERT)
_contains_nans = contextvars.ContextVar("tokensan_contains_nans", default=False)


class Handover:
    def __init__(self, session: Session, book: RequestBook, site: Site, vocab_size: int) -> None:
        self.envelope = messages.Envelope()
        self.reports: dict[Step, list[tuple[int, RankReport]]] = {}  # on recomputations
        self.comparisons: dict[Step, list[tuple[int, Result]]] = {}
        self._session, self._book, self._site, self._vocab_size = session, book, site, vocab_size
        self._stage, self._is_last_stage = ranks.stage(), ranks.is_last_stage()
        self._returns_output = ranks.returns_output()
        self._has_answered = False
        self._ended: Step | None = None
        self._passed_on: list[Answer] = []  # by earlier stages, in Ray's compiled graph
        self._zeros_weighed_until = -1  # the last step whose verifier could accept a substitute
        self._deliver = contained("the step's output", self.deliver)

    def note_weighed_drafts(self, step: Step, *, can_reject: bool) -> None:
        """Note that the verifier weighs this step's drafts by the drafter's probabilities."""
        if step.policy is Policy.CLAMP or (step.policy is Policy.DROP and not can_reject):
            self._zeros_weighed_until = (step.number or 0) + 1

    def after_inputs(self, step: Step) -> None:
        """Send the verdicts so far, so that on the side channel they are ahead of the tokens."""
        self._session.relay(step, forward_only=True)

    def after_forward(self, step: Step, output: Any, scheduler_output: Any) -> Any:
        if output is None and self.envelope.route in _NEED_NO_RELAY:
            return None
        if hasattr(output, "get_output") or getattr(output, "req_ids", None):
            output = self.after_step(step, output)  # nothing is left to sample
        else:
            self._session.relay(step, forward_only=True)
        if self.envelope.route == Route.RAY_GRAPH:
            self._pass_on(step, scheduler_output)
        return output

    def after_step(self, step: Step, output: Any) -> Any:
        """Return the output to give vLLM in place of `output`."""
        if step is self._ended or self._session.relay(step):
            return output
        self._ended = step
        if not hasattr(output, "get_output"):
            if self._is_last_stage:
                return self.deliver(step, output) if output is not None else None
            if self.envelope.route == Route.RAY_GRAPH:
                return output
            output = _Unfinished(output, self._session.device)
        self._deliver_when_read(step, output)
        return output

    def deliver(self, step: Step, output: Any) -> Any:
        """Return a step's output with its verdicts. The host has waited, so nothing syncs."""
        is_kept = self._returns_output or self.envelope.route == Route.PEERS
        if not getattr(output, "req_ids", None) or not is_kept:
            output = _without_results(output)
        try:
            self._check(step, output)
        finally:  # ids that were repaired earlier must get their verdicts
            if self.envelope.stamp is not None:
                answers, self._passed_on = [*self._passed_on, *self._answer(step)], []
                if answers:
                    messages.put_answers(output, answers)
            else:
                self._session.collect(step)
        return output

    def _deliver_when_read(self, step: Step, pending: Any) -> None:
        """Hook the object itself, and not its class: vLLM wraps outputs in ever more kinds."""
        get_output = pending.get_output

        def get_guarded_output() -> Any:
            del pending.get_output
            fails_requests = step.policy in _FAIL_REQUESTS
            token = _contains_nans.set(fails_requests and self._session.checks_logits)
            try:
                output = get_output()
            except Exception as error:
                contained("the record of a crash", self._session.crashed)(error)
                raise
            finally:
                _contains_nans.reset(token)
            return self._deliver(step, output) or output

        pending.get_output = get_guarded_output

    def _check(self, step: Step, output: Any) -> None:
        rows, tokenizer_size = output.sampled_token_ids or (), self.envelope.tokenizer_size
        step.check_output(self._site, output.req_ids, rows, self._vocab_size, tokenizer_size)
        if output.pooler_output or output.prompt_logprobs_dict or getattr(output, _SCORES, None):
            self._check_results(step, output)

    def _check_results(self, step: Step, output: Any) -> None:
        for request_id, pooled in zip(output.req_ids, output.pooler_output or (), strict=False):
            if isinstance(pooled, torch.Tensor):
                step.check_result(POOLED, request_id, pooled)
        for field in ("prompt_logprobs_dict", _SCORES):
            for request_id, each in (getattr(output, field, None) or {}).items():
                if each is not None:
                    logprobs = getattr(each, "logprobs", each)
                    step.check_result(PROMPT_LOGPROBS, request_id, logprobs, may_be_masked=True)

    def _answer(self, step: Step) -> list[Answer]:
        verdicts, reports = self._session.collect(step), self.reports.pop(step, ())
        comparisons = self.comparisons.pop(step, ())
        # The first output always answers, or the scheduler warns that nobody guards it.
        if not (verdicts or reports or comparisons) and self._has_answered:
            return []
        self._has_answered = True
        return [
            Answer(
                self._stage,
                [self._with_consequences(each) for each in verdicts],
                reports,
                comparisons,
            )
        ]

    def _with_consequences(self, verdict: Verdict) -> Verdict:
        """Have a step computed again if its verifier may accept a substitute too readily."""
        spoils_step = (
            verdict.is_of_a_draft
            and verdict.site in _WHERE_DRAFTS_ARE_REPLACED
            and (verdict.step or 0) <= self._zeros_weighed_until
            and not self._book.is_greedy(verdict.request_id)
        )
        return verdict._replace(spoils_step=spoils_step)

    def _pass_on(self, step: Step, scheduler_output: Any) -> None:
        """Send answers down the pipeline with the scheduler's output, which Ray passes along."""
        earlier = getattr(scheduler_output, _EARLIER_STAGES, [])
        if self._is_last_stage:
            self._passed_on += earlier
        else:
            _Unfinished(None, self._session.device).get_output()
            setattr(scheduler_output, _EARLIER_STAGES, [*earlier, *self._answer(step)])


class _Unfinished:
    """The reply of an early pipeline stage, made to wait for the device as a real output does."""

    def __init__(self, output: Any, device: torch.device) -> None:
        sys.modules[_OUTPUTS].AsyncModelRunnerOutput.register(type(self))
        self._output = output
        self._done = torch.cuda.Event(blocking=True) if device.type == "cuda" else None
        if self._done is not None:
            self._done.record()

    def get_output(self) -> Any:
        if self._done is not None:
            self._done.synchronize()
        return self._output

    def get_kv_connector_output(self) -> Any:
        return getattr(self._output, "kv_connector_output", None)


def _without_results(output: Any) -> Any:
    """Return a copy to write on, without the bulk that only the kept output needs."""
    output = copy.copy(output or sys.modules[_OUTPUTS].EMPTY_MODEL_RUNNER_OUTPUT)
    output.sampled_token_ids, output.logprobs, output.pooler_output = [], None, []
    output.prompt_logprobs_dict = {}
    return output


def _unless_contained(raise_if_nan_logits: Callable[..., None]) -> Callable[..., None]:
    def probed(*args: Any, **kwargs: Any) -> None:
        if not _contains_nans.get():
            raise_if_nan_logits(*args, **kwargs)

    return probed


NAN_PROBE = Probe(
    "vLLM's own NaN check",
    "vllm.v1.worker.utils",
    "raise_if_nan_logits",
    wrap=_unless_contained,
    if_present=True,
)
