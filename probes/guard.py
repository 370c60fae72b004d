"""The guard of one process: its steps in flight, their kernels, and the reading of findings.

An adapter calls `begin`, makes its checks on the step that it gets, and calls `collect` where the
engine has waited for that step's output anyway. The verdicts go to the scheduler's `Ledger`.
"""

import atexit
import functools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tokensan.kernels.guard_board import Board, Finding
from tokensan.kernels.guard_interface import GuardKernels
from tokensan.kernels.guard_torch import TorchKernels
from tokensan.probes.errors import report_own_error
from tokensan.probes.reporter import Reporter
from tokensan.probes.site_numbers import SiteNumbers
from tokensan.probes.sites import Request, Site, Verdict
from tokensan.probes.step import Step
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Action, Event
from tokensan.tracer.settings import settings
from tokensan.tracer.switch import current_policy
from tokensan.tracer.writer import emit

_DUMMY_BUFFER, _CALLS_BUFFER, _UNATTENDED_BUFFER, _FIRST_STEP_BUFFER = range(4)
_CALL_ROWS = 256
# An unrepaired id is blamed for a crash this many steps later at most.
_CRASH_STEPS = 4


@dataclass
class _Device:
    kernels: GuardKernels
    step: Step | None = None  # whose policy and buffer its launches use


class Guard:
    def __init__(self) -> None:
        self.reporter = Reporter()
        self.step: Step | None = None  # set while the engine is inside one, or a dummy run
        self.thread: int | None = None  # the one that entered it
        self.adapted = False
        self._rows = _CALL_ROWS
        self._devices: dict[torch.device, _Device] = {}
        self._sites = SiteNumbers()
        self._verdicts: list[Verdict] = []
        self._call_verdict: Verdict | None = None
        self.lock = threading.RLock()  # outputs may be collected on another thread
        self._steps_begun = 0
        self._last_unrepaired: int | None = None
        self._buffers: list[Step | None] = [None] * _FIRST_STEP_BUFFER

    def adapt(
        self,
        device: torch.device,
        *,
        max_requests: int,
        vocab_size: int,
        find_request: Callable[[str], Request | None],
        steps_in_flight: int = 2,
    ) -> None:
        """Size the buffers for an engine, before it captures any graph.

        Here and below, `device` is as the engine's tensors give it: `cuda:0`, not `cuda`.
        """
        with self.lock:
            self.drain()
            self.adapted = True
            self.reporter.find_request = find_request
            self.reporter.vocab_size = vocab_size
            self._rows = max_requests + 1
            # Two more: a drafter's findings are read a step late, and one step is being begun.
            self._buffers += [None] * (
                _FIRST_STEP_BUFFER + steps_in_flight + 2 - len(self._buffers)
            )
            for known, state in tuple(self._devices.items()):
                board = state.kernels.board
                if board.rows < self._rows or board.buffers < len(self._buffers):
                    _outgrown.append(self._devices.pop(known))
            self._device(device)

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

    def begin(self, number: int, policy: Policy, device: torch.device) -> Step:
        ring = len(self._buffers) - _FIRST_STEP_BUFFER
        buffer = _FIRST_STEP_BUFFER + self._steps_begun % ring
        self._steps_begun += 1
        if not self.is_clean():
            self._read(self._buffers[buffer])  # left over on a rank that returns no output
        step = self._buffers[buffer] = Step(self, buffer, policy, number)
        return self.enter(step, device)

    def enter(self, step: Step, device: torch.device) -> Step:
        """Make `step` current, on the device too, since a replayed graph runs no Python."""
        self._kernels(step, device)
        self.step, self.thread = step, threading.get_ident()
        return step

    def enter_calls(self) -> None:
        """Bring the policy in force to graphs that were captured with no adapter."""
        for device in tuple(self._devices):
            self._kernels(self.calls, device)

    def leave(self) -> None:
        self.step = None

    def collect(self, step: Step) -> list[Verdict]:
        """The verdicts up to `step`, whose output the caller has waited for.

        Its drafter may still be running, so those findings wait for the next step.
        """
        if self.is_clean() and not self._verdicts:
            return []
        number = step.number or 0
        with self.lock:
            self.report_up_to(step)
            due = [verdict for verdict in self._verdicts if (verdict.step or 0) <= number]
            self._verdicts = [verdict for verdict in self._verdicts if (verdict.step or 0) > number]
        return due

    def report_up_to(self, step: Step) -> None:
        """Write the records that `collect` would, and keep the verdicts for it."""
        with self.lock:
            for earlier in self._in_order():
                if earlier.number is not None and earlier.number < (step.number or 0):
                    self._read(earlier)
            for buffer in (_DUMMY_BUFFER, _UNATTENDED_BUFFER):
                self._read(self._buffers[buffer])
            self._read(step, drafter=False)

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

    def crashed(self, error: BaseException) -> None:
        """The engine is dying. Write what is unread, and say if an unrepaired id came before."""
        self.drain()
        last, self._last_unrepaired = self._last_unrepaired, None
        if last is not None and self._steps_begun - last <= _CRASH_STEPS:
            emit(Event.ENGINE_STOPPED, reason="invalid_id", error=type(error).__name__)

    def launch(
        self, step: Step, check: str, site: Site | None, ids: torch.Tensor, *args: Any, **kw: Any
    ) -> Any:
        """Run one of `GuardKernels`' checks for a `Step`."""
        if ids.is_cuda and ids.device.index != torch.cuda.current_device():
            with torch.cuda.device(ids.device):  # Triton launches on the current device
                return self.launch(step, check, site, ids, *args, **kw)
        kernels = self._kernels(step, ids.device)
        arguments = (ids, *args) if site is None else (self._sites.number(site), ids, *args)
        try:
            result = getattr(kernels, check)(*arguments, **kw)
        except Exception as error:
            if not kernels.late or is_capturing(ids.device):
                raise
            # The twin repairs alike, so this rank stays in step with the others, only slower.
            report_own_error(f"the Triton kernel {check}", error)
            kernels = TorchKernels(kernels.board)
            kernels.begin(step.repair, step.buffer)
            result = getattr(kernels, check)(*arguments, **kw)
            self._devices[ids.device].kernels = kernels
        result, found = result if check == "check_lookup" else (None, result)
        if found:
            self._read(step)
        return result

    def is_late(self, device: torch.device) -> bool:
        """Whether findings on `device` wait for `collect` or `drain`."""
        return self._device(device).kernels.late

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
                    self._last_unrepaired = self._steps_begun

    def _standing(self, buffer: int, policy: Policy) -> Step:
        step = self._buffers[buffer]
        if step is None or step.policy is not policy:
            self._read(step)
            step = self._buffers[buffer] = Step(self, buffer, policy, None)
        return step

    def _kernels(self, step: Step, device: torch.device) -> GuardKernels:
        state = self._device(device)
        # A captured `begin` would pin every replay to this step.
        if state.step is not step and not is_capturing(device):
            state.kernels.begin(step.repair, step.buffer)
            state.step = step
        return state.kernels

    def _device(self, device: torch.device) -> _Device:
        state = self._devices.get(device)
        if state is None:
            board = Board(len(self._buffers), self._rows, pinned=device.type == "cuda")
            state = self._devices[device] = _Device(_new_kernels(board, device))
        return state

    def is_clean(self) -> bool:
        return all(state.kernels.board.is_clean() for state in tuple(self._devices.values()))

    def _in_order(self) -> list[Step]:
        return sorted(filter(None, self._buffers), key=lambda step: step.number or -1)

    def _read(self, step: Step | None, *, drafter: bool = True) -> None:
        if step is None:
            return
        with self.lock:
            for state in tuple(self._devices.values()):
                board = state.kernels.board
                numbers = board.dirty_sites(step.buffer)
                for number, site in self._sites.in_hop_order(numbers):
                    if drafter or not site.drafter:
                        for finding in board.take(step.buffer, number):
                            self.report(step, site, finding)


# A captured graph may still write to a board that a second engine in the process outgrew.
_outgrown: list[_Device] = []


@functools.cache
def the_guard() -> Guard:
    guard = Guard()
    atexit.register(guard.drain)
    return guard


os.register_at_fork(after_in_child=the_guard.cache_clear)


def _new_kernels(board: Board, device: torch.device) -> GuardKernels:
    backend = settings().backend
    if backend == "triton" or (backend == "auto" and device.type == "cuda"):
        try:
            from tokensan.kernels.guard_triton import TritonKernels

            return TritonKernels(board, device)
        except Exception as error:
            report_own_error("the Triton backend", error)
    return TorchKernels(board)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
