"""The checks that are made when no engine's step is running, as in a plain `nn.Embedding` call.

There is no request to drop here. So under `drop` a fault is recorded, and PyTorch then does with
it whatever it would have done.
"""

import atexit
import functools
import os
import re
import traceback
from types import CodeType
from typing import NamedTuple

import torch

from tokensan.probes.diagnosis.reporter import Reporter
from tokensan.probes.guard.errors import InvalidTokenError, RuntimeInvalidTokenError
from tokensan.probes.guard.verdict import Label, Verdict
from tokensan.probes.guard.workers.findings import Findings
from tokensan.probes.guard.workers.judge import Judge
from tokensan.probes.guard.workers.sighting import Sighting
from tokensan.probes.guard.workers.step import Step
from tokensan.probes.guard.workers.step_state import StepState
from tokensan.probes.pytorch.checks.faults import Fault, shows_reports
from tokensan.probes.pytorch.context.ranks import note_rank
from tokensan.probes.pytorch.context.reading import text_of
from tokensan.probes.pytorch.context.stack import current_stack, outside_pytorch
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Action
from tokensan.tracer.write.switch import current_policy

# How PyTorch's CPU kernels refuse an index or a row of probabilities.
REFUSAL = re.compile(
    r"out of bounds|out of DATA bounds|index out of range in self|out of range: tried to access"
    r"|Class values must|probability tensor contains|invalid multinomial|Expected idx >= 0"
    r"|but found idx|of input takes value|INDICES element is out|Expected i < index_size"
    r"|select\(\): index -?\d+ out of range"
)
_OF_A_ROW = re.compile("probability tensor contains|invalid multinomial")
_ON_A_GPU = "device-side assert"
_ROWS = 256
_CPU = torch.device("cpu")
_CALLS_BUFFER, _SCRATCH_BUFFER = range(2)


def policy_of_a_call(raised: BaseException | None = None, *, is_on_a_gpu: bool = False) -> Policy:
    """Return the policy that a check acts by. `raised` is PyTorch's error, if that came first."""
    if (policy := current_policy()) is not Policy.DROP:
        return policy
    # A device-side assert would end a notebook's CUDA context, so `activate` raises before it.
    is_raised = raised is not None or (is_on_a_gpu and shows_reports.is_set())
    return Policy.DROP if is_raised else Policy.TRACE


class _PassedOn(NamedTuple):
    fault: Fault
    frame: tuple[int, CodeType] | None  # that made the call; the frame itself would hold tensors


class _CallReporter(Reporter):
    def explain(self, verdict: Verdict, seen: Sighting) -> Label:
        note_rank()
        return super().explain(verdict, seen)

    def policy_of(self, step: StepState) -> str:
        """Return the policy in force, whichever the step acts by."""
        return current_policy()


class Calls:
    def __init__(self) -> None:
        self.findings = Findings(Judge(_CallReporter()), 2, _ROWS)
        self._step = Step(self.findings, _CPU, _CALLS_BUFFER, Policy.TRACE, is_call=True)
        self._passed_on: _PassedOn | None = None

    def step(self, policy: Policy) -> Step:
        """Return the step that checks of tensors use. It has no requests."""
        if self._step.policy is not policy:
            self.take_fault()  # what a CUDA graph found under the earlier policy
            self._step = Step(self.findings, _CPU, _CALLS_BUFFER, policy, is_call=True)
        return self._step

    def host_step(self, policy: Policy, *, is_call: bool) -> Step:
        """Return a new step, for checks of Python lists only."""
        return Step(self.findings, _CPU, _SCRATCH_BUFFER, policy, is_call=is_call)

    def take_fault(self, step: Step | None = None) -> Fault | None:
        """Record what the checks of tensors, or of a `host_step`, found, and return the first."""
        with self.findings.lock:
            if step is None:
                step = self._step
                self.findings.drain()
            if not step.verdicts:
                return None
            fault, step.verdicts = Fault(step.verdicts[0], step.first_record), []
            if fault.verdict.action is Action.OBSERVED:
                callers = [(id(each), each.f_code) for each, _ in outside_pytorch(current_stack())]
                self._passed_on = _PassedOn(fault, next(iter(callers), None))
            return fault

    def settle(
        self,
        step: Step | None = None,
        raised: BaseException | None = None,
        kind: type[InvalidTokenError] = RuntimeInvalidTokenError,
    ) -> Fault | None:
        """Take a step's fault and act on it: join it to PyTorch's error, or raise one of `kind`."""
        fault = self.take_fault(step)
        if fault is None or fault.verdict.action is Action.CLAMPED:
            return fault
        if raised is not None:
            self._passed_on = None
            fault.join(raised)
        elif fault.verdict.action is Action.RAISED:
            raise fault.error(kind) from None
        return fault

    def fault_behind(self, error: BaseException) -> Fault | None:
        """Return the fault that was passed on to PyTorch and came back as `error`, if one did."""
        self.take_fault()
        if (passed_on := self._passed_on) is None:
            return None
        frames = {(id(each), each.f_code) for each, _ in traceback.walk_tb(error.__traceback__)}
        frames.update((id(each), each.f_code) for each, _ in outside_pytorch(current_stack())[:1])
        text, is_a_row = text_of(error), passed_on.fault.verdict.value is None
        is_of_that_call = passed_on.frame in frames and REFUSAL.search(text)
        if _ON_A_GPU in text or (is_of_that_call and bool(_OF_A_ROW.search(text)) == is_a_row):
            self._passed_on = None
            return passed_on.fault
        return None

    def join_passed_on(self, error: BaseException) -> None:
        """Add to `error`, which PyTorch has just raised, the fault that a check let through."""
        if (fault := self.fault_behind(error)) is not None:
            fault.join(error)


@functools.cache
def calls() -> Calls:
    state = Calls()
    atexit.register(state.findings.drain)
    return state


os.register_at_fork(after_in_child=calls.cache_clear)
