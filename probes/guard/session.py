"""The guard of one process: its steps in flight, their kernels, and the reading of findings.

An adapter calls `begin`, makes its checks on the step that it gets, and calls `collect` where the
engine has waited for that step's output anyway. The verdicts go to the scheduler's `Ledger`.
"""

import atexit
import functools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tokensan.kernels.guard.board import Finding
from tokensan.probes.errors import report_own_error
from tokensan.probes.guard.crashes import CrashLog
from tokensan.probes.guard.device import Device
from tokensan.probes.guard.reporter import Reporter
from tokensan.probes.guard.site_numbers import SiteNumbers
from tokensan.probes.guard.sites import Request, Site, Verdict
from tokensan.probes.guard.step import Step
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Action, Event
from tokensan.tracer.write.switch import current_policy

_DUMMY_BUFFER, _CALLS_BUFFER, _UNATTENDED_BUFFER, _FIRST_STEP_BUFFER = range(4)
_CALL_ROWS = 256
_FORWARD_PASS = (Event.MODEL_INPUTS, Event.EMBEDDING)

SiteFilter = Callable[[Site], bool]


class Guard:
    def __init__(self) -> None:
        self.reporter = Reporter()
        self.step: Step | None = None  # set while the engine is inside one, or a dummy run
        self.thread: int | None = None  # the one that entered it
        self.adapted = False
        self._rows = _CALL_ROWS
        self._devices: dict[torch.device, Device] = {}
        self._sites = SiteNumbers()
        self._verdicts: list[Verdict] = []
        self._call_verdict: Verdict | None = None
        self.lock = threading.RLock()  # outputs may be collected on another thread
        self._steps_begun = 0
        self._last_number = 0
        self._crashes = CrashLog()
        self._buffers: list[Step | None] = [None] * _FIRST_STEP_BUFFER

    def adapt(
        self,
        device: torch.device,
        *,
        max_requests: int,
        vocab_size: int,
        find_request: Callable[[str], Request | None],
        steps_in_flight: int = 2,
        max_sampled_width: int = 1,
    ) -> None:
        """Size the buffers for an engine and compile the kernels, before it captures any graph.

        Here and below, `device` is as the engine's tensors give it: `cuda:0`, not `cuda`.
        """
        with self.lock:
            self.drain()
            self.adapted = True
            self.reporter.find_request = find_request
            self.reporter.vocab_size = vocab_size
            self._rows = max_requests + 1
            self._crashes, self._last_number = CrashLog(), 0
            # Two more: a drafter's findings are read a step late, and one step is being begun.
            self._buffers += [None] * (
                _FIRST_STEP_BUFFER + steps_in_flight + 2 - len(self._buffers)
            )
            for known, state in tuple(self._devices.items()):
                if state.board.rows < self._rows or state.board.buffers < len(self._buffers):
                    _outgrown.append(self._devices.pop(known))
            self.on(device).warm_up(max_sampled_width)

    @property
    def step_buffers(self) -> int:
        """Return how many steps begin before one of them reuses a buffer."""
        return len(self._buffers) - _FIRST_STEP_BUFFER

    @property
    def calls(self) -> Step:
        """The standing step of checks made outside any engine."""
        return self._standing(_CALLS_BUFFER, current_policy())

    @property
    def dummy(self) -> Step:
        """The standing step of warm-up, profile and capture runs, which no request owns."""
        return self._standing(_DUMMY_BUFFER, current_policy())

    @property
    def unattended(self) -> Step:
        """The standing step of an engine's layer that runs outside any step or dummy run. With no
        adapter to fail a request, a repair would only turn a crash into wrong text."""
        return self._standing(_UNATTENDED_BUFFER, Policy.TRACE)

    def begin(
        self, number: int, policy: Policy, device: torch.device, *, watched: bool = False
    ) -> Step:
        """Start a step. A `watched` one keeps evidence of the sites that ran, for an `Audit`."""
        buffer = _FIRST_STEP_BUFFER + self._steps_begun % self.step_buffers
        self._steps_begun += 1
        self._last_number = number
        if not self.is_clean():
            self._read(self._buffers[buffer])  # left over on a rank that returns no output
        step = self._buffers[buffer] = Step(self, buffer, policy, number, watched)
        return self.enter(step, device)

    def enter(self, step: Step, device: torch.device) -> Step:
        """Make `step` current, on the device too, since a replayed graph runs no Python."""
        self.on(device).enter(step)
        self.step, self.thread = step, threading.get_ident()
        return step

    def enter_calls(self) -> None:
        """Bring the policy in force to graphs that were captured with no adapter."""
        for state in tuple(self._devices.values()):
            state.enter(self.calls)

    def leave(self) -> None:
        self.step = None

    def collect(self, step: Step, *, forward_only: bool = False) -> list[Verdict]:
        """Return the verdicts up to `step`, whose output the caller has waited for.

        Its drafter may still be running, so those findings wait for the next step. A caller that
        has waited only for the model's forward pass says `forward_only`.
        """
        step.is_collected |= not forward_only
        if not self._verdicts and self.is_clean():
            return []
        number = step.number or 0
        with self.lock:
            self.report_up_to(step, forward_only=forward_only)
            due = [verdict for verdict in self._verdicts if (verdict.step or 0) <= number]
            self._verdicts = [verdict for verdict in self._verdicts if (verdict.step or 0) > number]
        return due

    def report_up_to(self, step: Step, *, forward_only: bool = False) -> None:
        """Write the records that `collect` would, and keep the verdicts for it."""
        with self.lock:
            for earlier in self._in_order():
                if earlier.number is not None and earlier.number < (step.number or 0):
                    self._read(earlier)
            for buffer in (_DUMMY_BUFFER, _UNATTENDED_BUFFER):
                self._read(self._buffers[buffer])
            self._read(step, _is_in_forward_pass if forward_only else _is_before_output)

    def collect_calls(self) -> Verdict | None:
        """The first verdict on the checks of `calls` since this was last asked.

        On the device path the caller has synchronised, or accepts a finding that comes late.
        """
        if not self.is_clean():
            self._read(self._buffers[_CALLS_BUFFER])
        verdict, self._call_verdict = self._call_verdict, None
        return verdict

    def drain(self) -> None:
        """Read every buffer, when the device is idle or dead."""
        if not self.is_clean():
            for step in self._in_order():
                self._read(step)

    def crashed(self, error: BaseException, scheduled: Iterable[str] = ()) -> None:
        """Write what is unread as the engine dies, and whether an id or an index was the reason.

        `scheduled` names the last step's requests, if its batch may not do so yet.
        """
        self.drain()
        in_flight = [step for step in self._in_order() if not step.is_collected]
        names = [*scheduled, *(name for step in in_flight for name in step.batch.request_ids)]
        self._crashes.record(error, self._last_number, map(self.reporter.client_id, names))

    def launch(
        self, step: Step, check: str, site: Site, ids: torch.Tensor, *args: Any, **kw: Any
    ) -> Any:
        """Run one of `GuardKernels`' checks of ids for a `Step`."""
        if step.watched:
            step.ran.add(site)
        number = self._sites.number(site)
        found = self.on(ids.device).launch(step, check, number, ids, *args, **kw)
        result, found = found if check == "check_lookup" else (None, found)
        if found:
            self._read(step)
        return result

    def is_late(self, device: torch.device) -> bool:
        """Whether findings on `device` wait for `collect` or `drain`."""
        return self.on(device).kernels.late

    def take_lookups(self) -> list[Site]:
        """Return the sites whose lookups have run in watched steps since this was last asked."""
        numbers = [each for state in self._devices.values() for each in state.board.take_lookups()]
        return [site for _, site in self._sites.in_hop_order(numbers)]

    def report(
        self,
        step: Step,
        site: Site,
        finding: Finding,
        request_id: str | None = None,
        own_fields: dict[str, Any] | None = None,
    ) -> None:
        is_call = step.buffer in (_CALLS_BUFFER, _UNATTENDED_BUFFER)
        with self.lock:
            try:
                verdict = self.reporter.report(
                    step, site, finding, request_id, own_fields, is_call=is_call
                )
            except Exception as error:
                report_own_error("the report of a finding", error)
                return
            if step.buffer == _CALLS_BUFFER:
                self._call_verdict = self._call_verdict or verdict
            elif verdict is not None and not is_call:
                self._verdicts.append(verdict)
                if verdict.action is Action.OBSERVED:
                    self._crashes.last_unrepaired = self._last_number

    def _standing(self, buffer: int, policy: Policy) -> Step:
        step = self._buffers[buffer]
        if step is None or step.policy is not policy:
            self._read(step)
            step = self._buffers[buffer] = Step(self, buffer, policy, None)
        return step

    def on(self, device: torch.device) -> Device:
        """Return the guard's state on `device`, making it if need be."""
        state = self._devices.get(device)
        if state is None:
            state = self._devices[device] = Device(device, len(self._buffers), self._rows)
        return state

    def is_clean(self) -> bool:
        for state in tuple(self._devices.values()):  # noqa: SIM110 (a generator costs every step)
            if not state.board.is_clean():
                return False
        return True

    def _in_order(self) -> list[Step]:
        return sorted(filter(None, self._buffers), key=lambda step: step.number or -1)

    def _read(self, step: Step | None, has_finished: SiteFilter | None = None) -> None:
        """Report a step's findings. A GPU may reorder a running kernel's stores, so the sites whose
        launches are not known to have finished are left for later."""
        if step is None:
            return
        with self.lock:
            for state in tuple(self._devices.values()):
                numbers = state.board.dirty_sites(step.buffer)
                for number, site in self._sites.in_hop_order(numbers):
                    if has_finished is None or has_finished(site):
                        for finding in state.board.take(step.buffer, number):
                            self.report(step, site, finding)


def _is_before_output(site: Site) -> bool:
    return not site.drafter


def _is_in_forward_pass(site: Site) -> bool:
    return not site.drafter and site.event in _FORWARD_PASS


# A captured graph may still write to a board that a second engine in the process outgrew.
_outgrown: list[Device] = []


@functools.cache
def the_guard() -> Guard:
    guard = Guard()
    atexit.register(guard.drain)
    return guard


os.register_at_fork(after_in_child=the_guard.cache_clear)
