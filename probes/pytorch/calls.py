"""The checks that are made when no engine's step is running, as in a plain `nn.Embedding` call."""

import atexit
import functools
import json
import os
import threading

import torch

from tokensan.probes.errors import InvalidTokenError, dispensable
from tokensan.probes.guard.findings import Findings
from tokensan.probes.guard.ledger import error_for
from tokensan.probes.guard.reporter import Reporter
from tokensan.probes.guard.sites import Index, Verdict
from tokensan.probes.guard.step import Step
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Action
from tokensan.tracer.write.processors import json_line
from tokensan.tracer.write.switch import current_policy

_ROWS = 256
_NOUNS: dict[object, str] = {Index.LABEL: "label", Index.OTHER: "index"}
_CPU = torch.device("cpu")
_CALLS_BUFFER, _SCRATCH_BUFFER = range(2)

shows_reports = threading.Event()  # set by `activate`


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
        if (error := self.error_of(verdicts, where)) is not None:
            raise error from None

    def error_of(self, verdicts: list[Verdict], where: str = "") -> InvalidTokenError | None:
        """Return the error for the latest finding, if its verdict is to raise one."""
        if not verdicts or verdicts[0].action is not Action.RAISED:
            return None
        error = error_for(verdicts[0])
        noun = _NOUNS.get(self.findings.reporter.latest.get("index"), "token id")
        error.args = (f"{error}{where}".replace("token id", noun, 1),)
        self.add_report(error)
        return error

    def add_report(self, error: BaseException) -> None:
        """Put the latest finding's report on `error`, if no supervisor is going to print it."""
        if not shows_reports.is_set():
            return
        with dispensable("the report on an error"):
            from tokensan.tracer.read.incidents import Incident  # a wrapped command may lack it
            from tokensan.tracer.report.text_report import render_incident

            record = json.loads(json_line(self.findings.reporter.latest))
            report = render_incident(Incident([record], None, None))
            error.args = (f"{error}\n\n{report}",)
            error.report = report  # type: ignore[attr-defined]


@functools.cache
def calls() -> Calls:
    state = Calls()
    atexit.register(state.findings.drain)
    return state


os.register_at_fork(after_in_child=calls.cache_clear)
