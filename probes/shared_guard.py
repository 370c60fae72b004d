"""`the_guard`, the first release's interface for adapters, on top of `Session`.

Its callers do not say which engine they are. So its engines share a session, and each is handed
only the verdicts of the steps that it asks for.
"""

import functools
import os
import weakref
from collections.abc import Callable, Iterable
from threading import get_ident
from types import MethodType

import torch

from tokensan.probes.errors import AdapterError
from tokensan.probes.guard.session import Session
from tokensan.probes.guard.sites import Request, Stamp, Verdict
from tokensan.probes.guard.step import Step, running
from tokensan.probes.guard.verdicts.reporter import FindRequest
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Action

_WAITING_STEPS = 64


class Guard:
    def __init__(self) -> None:
        self._sessions: list[Session] = []  # a larger engine needs a new one
        self._sizes = (0, 0)
        self._lookups: list[Callable[[], FindRequest | None]] = []

    def adapt(
        self,
        device: torch.device,
        *,
        max_requests: int,
        vocab_size: int,
        find_request: FindRequest,
        steps_in_flight: int = 2,
        max_sampled_width: int = 1,
    ) -> None:
        """Size the buffers for an engine and compile the kernels, before it captures any graph."""
        if self._lookups and isinstance(earlier := self._lookups[-1](), MethodType):
            self._lookups[-1] = weakref.WeakMethod(earlier)  # that engine may be done with
        self._lookups.append(lambda: find_request)
        sizes = (max(self._sizes[0], max_requests), max(self._sizes[1], steps_in_flight))
        if sizes != self._sizes or device != self._session.device:
            self._sizes = sizes
            session = Session(
                device,
                max_requests=sizes[0],
                vocab_size=vocab_size,
                find_request=self._find,
                steps_in_flight=sizes[1],
                max_sampled_width=max_sampled_width,
            )
            self._sessions.append(session)

    @property
    def dummy(self) -> Step:
        return self._session.dummy

    def begin(self, number: int, policy: Policy, device: torch.device) -> Step:
        return self.enter(self._session.step(stamp=Stamp(number, policy)), device)

    def enter(self, step: Step, device: torch.device) -> Step:
        step.findings.on(device).enter(step)
        running[get_ident()] = step
        return step

    def leave(self) -> None:
        running.pop(get_ident(), None)

    def collect(self, step: Step, *, forward_only: bool = False) -> list[Verdict]:
        """Return the verdicts up to `step`, whose output the caller has waited for."""
        self._session.read(step, forward_only=forward_only)
        findings = step.findings
        if not (findings.waiting or step.verdicts):
            return []
        with findings.lock:
            verdicts = (
                findings.take_up_to(step) if len(self._lookups) == 1 else self._take_own(step)
            )
            failed = (each.request_id for each in verdicts if each.action is Action.FAILED)
            findings.reporter.end(filter(None, failed))
        return verdicts

    def crashed(self, error: BaseException, scheduled: Iterable[str] = ()) -> None:
        self.drain()
        self._session.crashed(error, scheduled)

    def drain(self) -> None:
        for session in self._sessions:
            session.drain()

    @property
    def _session(self) -> Session:
        if not self._sessions:
            raise AdapterError("call `the_guard().adapt` first")
        return self._sessions[-1]

    def _take_own(self, step: Step) -> list[Verdict]:
        """Take this step's verdicts, and earlier ones that can only be about its requests."""

        def is_ours(verdict: Verdict) -> bool:
            request_id = verdict.request_id or ""
            return request_id in step.batch.request_ids and len(self._owners(request_id)) == 1

        taken: list[Verdict] = []
        for earlier in step.findings.waiting:
            if earlier.serial < step.serial:
                taken += filter(is_ours, earlier.verdicts)
                earlier.verdicts = [each for each in earlier.verdicts if each not in taken]
        taken, step.verdicts = taken + step.verdicts, []
        step.findings.waiting = [each for each in step.findings.waiting if each.verdicts]
        del step.findings.waiting[:-_WAITING_STEPS]  # a step keeps its own verdicts all the same
        return taken

    def _find(self, request_id: str) -> Request | None:
        owners = self._owners(request_id)
        return owners[0] if owners and owners.count(owners[0]) == len(owners) else None

    def _owners(self, request_id: str) -> list[Request]:
        lookups = filter(None, (lookup() for lookup in self._lookups))
        return [request for lookup in lookups if (request := lookup(request_id))]


@functools.cache
def the_guard() -> Guard:
    """Return the guard that is shared by all adapters which have no `Session` of their own."""
    return Guard()


os.register_at_fork(after_in_child=the_guard.cache_clear)
