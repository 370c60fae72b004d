"""One engine's findings boards, and the reading of them into verdicts."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tokensan.kernels.guard.board import Board, Finding
from tokensan.probes.guard.crashes import CrashLog
from tokensan.probes.guard.sites import Role, Site
from tokensan.probes.guard.verdict import Verdict
from tokensan.probes.guard.workers.device import Device
from tokensan.probes.guard.workers.judge import Judge
from tokensan.probes.guard.workers.owners import Owner, find_owners
from tokensan.probes.guard.workers.site_numbers import SiteNumbers
from tokensan.probes.guard.workers.step_state import StepState
from tokensan.tracer.records import Action


class Findings:
    def __init__(self, judge: Judge, buffers: int, rows: int) -> None:
        self.judge = judge
        self.sites = SiteNumbers()
        self.lock = threading.RLock()  # outputs may be collected on another thread
        self.steps: list[StepState | None] = [None] * buffers  # the one that uses each buffer
        self.waiting: list[StepState] = []  # those with verdicts that nobody has collected
        self.devices: dict[torch.device, Device] = {}
        self.last_number = 0
        self._rows = rows
        self._boards: tuple[Board, ...] = ()
        self._crashes = CrashLog()

    def on(self, device: torch.device) -> Device:
        """Return the board and kernels of `device`, making them if need be."""
        state = self.devices.get(device)
        if state is None:
            state = self.devices[device] = Device(device, len(self.steps), self._rows)
            self._boards += (state.board,)
        return state

    def is_clean(self) -> bool:
        for board in self._boards:  # noqa: SIM110 (a generator costs every step)
            if not board.is_clean():
                return False
        return True

    def give_buffer(self, step: StepState) -> None:
        """Let `step` take over its buffer, after reading what the last user left there."""
        if not self.is_clean():
            self.read(self.steps[step.buffer])
        self.steps[step.buffer] = step

    def read(self, step: StepState | None, is_done: Callable[[Site], bool] | None = None) -> None:
        """Report a step's findings, at the sites whose kernels are known to have finished.

        A GPU may reorder the stores of a kernel that is still running.
        """
        with self.lock:
            if step is None or self.steps[step.buffer] is not step:
                return
            for state in tuple(self.devices.values()):
                for number in self.sites.in_hop_order(state.board.dirty_sites(step.buffer)):
                    site = self.sites[number]
                    if is_done is None or is_done(site):
                        own_fields = step.own_fields.get(number, {})
                        found = list(state.board.take(step.buffer, number))
                        for finding in _as_one(found) if step.is_call and site.table else found:
                            self.report(step, site, finding, None, own_fields)

    def read_up_to(self, step: StepState, *, forward_only: bool = False) -> None:
        """Report the findings that precede the output of `step`, or only its sampling."""
        with self.lock:
            for earlier in self._in_order():
                if earlier.number is None or earlier.serial < step.serial:
                    self.read(earlier)
            self.read(step, _is_in_forward_pass if forward_only else _is_before_output)

    def drain(self) -> None:
        """Report every finding. The device must be idle or dead."""
        if not self.is_clean():
            for step in self._in_order():
                self.read(step)

    def report(
        self,
        step: StepState,
        site: Site,
        finding: Finding,
        request_id: str | None,
        own_fields: dict[str, Any],
    ) -> None:
        with self.lock:
            owners = None if request_id else find_owners(step, site, finding, self.judge.find)
            for owner, theirs, fields in owners or [Owner(request_id, finding, {})]:
                if verdict := self.judge.judge(step, site, theirs, owner, own_fields | fields):
                    self._keep(step, verdict)

    def take_up_to(self, step: StepState) -> list[Verdict]:
        """Return the waiting verdicts of `step` and of the steps before it."""
        with self.lock:
            due = sorted((each for each in self.waiting if each.serial <= step.serial), key=_serial)
            return [verdict for each in due for verdict in self.take(each)]

    def take(self, step: StepState) -> list[Verdict]:
        """Return the waiting verdicts of `step` alone."""
        with self.lock:
            self.waiting = [each for each in self.waiting if each is not step]
            verdicts, step.verdicts = step.verdicts, []
            return verdicts

    def crashed(self, error: BaseException, scheduled: Iterable[str] = ()) -> None:
        """Report what is unread as the engine dies, and the crash if an index was its reason."""
        self.drain()
        in_flight = [step for step in self._in_order() if not step.is_collected]
        names = [*scheduled, *(name for step in in_flight for name in step.batch.request_ids)]
        self._crashes.record(error, self.last_number, map(self.judge.client_id, names))

    def _keep(self, step: StepState, verdict: Verdict) -> None:
        if step.is_call:
            step.verdicts = step.verdicts or [verdict]  # the first is raised, if any is
            return
        if not step.verdicts:
            self.waiting.append(step)
        step.verdicts.append(verdict)
        if verdict.action is Action.OBSERVED:
            self._crashes.last_unrepaired = self.last_number

    def _in_order(self) -> list[StepState]:
        return sorted(filter(None, self.steps), key=_serial)


def _as_one(parts: list[Finding]) -> list[Finding]:
    """Join the findings of one call's lookup, which a kernel checks in blocks."""
    if len(parts) < 2:
        return parts
    low, high = min(part.low for part in parts), max(part.high for part in parts)
    return [parts[0]._replace(bad_ids=sum(part.bad_ids for part in parts), low=low, high=high)]


def _serial(step: StepState) -> int:
    return step.serial


def _is_before_output(site: Site) -> bool:
    return not site.drafter


def _is_in_forward_pass(site: Site) -> bool:
    return not site.drafter and site.role is Role.INPUT
