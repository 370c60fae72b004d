"""The checks that are made when no engine's step is running, as in a plain `nn.Embedding` call."""

import atexit
import functools
import os

import torch

from tokensan.probes.guard.findings import Findings
from tokensan.probes.guard.ledger import error_for
from tokensan.probes.guard.reporter import Reporter
from tokensan.probes.guard.step import Step
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Action
from tokensan.tracer.write.switch import current_policy

_ROWS = 256
_CPU = torch.device("cpu")
_CALLS_BUFFER, _SCRATCH_BUFFER = range(2)


class Calls:
    def __init__(self) -> None:
        self.findings = Findings(Reporter(), 2, _ROWS)
        self._step = Step(self.findings, _CPU, _CALLS_BUFFER, current_policy(), is_call=True)

    @property
    def step(self) -> Step:
        """Return the step that such checks use. It has no requests, and the policy in force."""
        if self._step.policy is not (policy := current_policy()):
            earlier = self._step
            self._step = Step(self.findings, _CPU, _CALLS_BUFFER, policy, is_call=True)
            self._step.verdicts = earlier.verdicts
        return self._step

    def host_step(self, policy: Policy, *, is_call: bool) -> Step:
        """Return a new step, for checks of Python lists only."""
        return Step(self.findings, _CPU, _SCRATCH_BUFFER, policy, is_call=is_call)

    def settle(self, device: torch.device | None = None, where: str = "") -> None:
        """Report what the checks of `step` have found, and raise if the policy says so."""
        if device is not None and device.type == "cuda":
            torch.cuda.synchronize(device)
        self.findings.drain()
        verdicts, self._step.verdicts = self._step.verdicts, []
        if verdicts and verdicts[0].action is Action.RAISED:
            error = error_for(verdicts[0])
            error.args = (f"{error}{where}",)
            raise error from None


@functools.cache
def calls() -> Calls:
    state = Calls()
    atexit.register(state.findings.drain)
    return state


os.register_at_fork(after_in_child=calls.cache_clear)
