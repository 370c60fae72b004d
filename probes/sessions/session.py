"""The guard of one engine: its buffers, its steps in flight, and the way out for its verdicts."""

import atexit
import contextlib
import itertools
import os
import weakref
from collections.abc import Iterable, Iterator, MutableSequence

import torch

from tokensan.probes.attaching.own_errors import AdapterError, report_skipped_probe
from tokensan.probes.attaching.patching import Coverage, announce
from tokensan.probes.diagnosis.reporter import Reporter
from tokensan.probes.guard.scheduling.ledger import Ledger
from tokensan.probes.guard.scheduling.port import Scheduler
from tokensan.probes.guard.sites import Batch, Role, Site
from tokensan.probes.guard.verdict import Stamp, Verdict
from tokensan.probes.guard.workers.findings import Findings
from tokensan.probes.guard.workers.judge import Judge
from tokensan.probes.guard.workers.relay import Relay
from tokensan.probes.guard.workers.sighting import FindRequest
from tokensan.probes.guard.workers.stages import Stage, StageWatch
from tokensan.probes.guard.workers.step import Step
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Action
from tokensan.tracer.settings import settings
from tokensan.tracer.write.switch import current_policy
from tokensan.tracer.write.writer import set_rank, warn_once

_DUMMY_BUFFER, _UNATTENDED_BUFFER, _PROMPT_BUFFER, _FIRST_STEP_BUFFER = range(4)
# Without one of these, a repaired id's request is not known, or its verdict goes nowhere.
_NEEDED_FOR_REPAIR = {Stage.INPUTS, Stage.OUTPUT}
_POLICIES = {policy.value: policy for policy in Policy}

sessions: weakref.WeakValueDictionary[int, "Session"] = weakref.WeakValueDictionary()
_session_numbers = itertools.count()


class Session:
    def __init__(
        self,
        device: torch.device | str,
        *,
        max_requests: int,
        vocab_size: int,
        find_request: FindRequest | None = None,
        scheduler: Scheduler | None = None,
        steps_in_flight: int = 2,
        max_sampled_width: int = 1,
        name: str = "the engine",
        model: str | None = None,
        can_repair: bool = True,
        returns_output: bool = True,
        decodes: bool = True,
        is_copy: bool = False,
    ) -> None:
        """Allocate the buffers and compile the kernels. Do so before any graph is captured.

        Give `scheduler` if it lives in this process. Otherwise its `Ledger` stamps each step.
        Where each rank has a copy of it, all ranks but one say `is_copy`.
        """
        self.device = torch.empty(0, device=device).device  # `cuda` becomes `cuda:0`
        self.name, self.model = name, model
        self.can_repair = can_repair
        self.checks_logits = settings().logits
        # Keep two spare buffers: one for the step being set up, and one for the drafter, whose
        # findings are read a step late.
        self._step_buffers = steps_in_flight + 2
        judge = Judge(Reporter(vocab_size), find_request)
        self._findings = Findings(judge, _FIRST_STEP_BUFFER + self._step_buffers, max_requests + 1)
        self._pid = os.getpid()
        self.stages = StageWatch(self._findings, self._step_buffers, decodes=decodes)
        self._scheduler = scheduler
        self.ledger = Ledger(on_close=lambda each: judge.end([each]), is_copy=is_copy)
        self._returns_output = returns_output
        self._relay: Relay | None = None
        self._latest: Step | None = None
        self._steps_begun = 0
        self._dummy = Step(self._findings, self.device, _DUMMY_BUFFER, current_policy())
        # For an engine's layer that runs outside any step. With no request to fail, a repair
        # would only turn a crash into wrong text.
        self.unattended = Step(
            self._findings, self.device, _UNATTENDED_BUFFER, Policy.TRACE, is_call=True
        )
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            set_rank(torch.distributed.get_rank())
        self._findings.on(self.device).warm_up(max_sampled_width)
        sessions[next(_session_numbers)] = self

    def __del__(self) -> None:
        if getattr(self, "_pid", None) == os.getpid():  # a fork's findings are its parent's
            self.drain()

    def step(
        self,
        request_ids: Iterable[str] = (),
        *,
        stamp: Stamp | None = None,
        is_decode: bool | None = None,
    ) -> Step:
        """Begin a step with these requests in its rows, and return it for a `with` statement.

        Giving `is_decode` has the first steps watched for probes that never run: see `Step.expect`.
        """
        if self._scheduler is not None:
            self._deliver_forgotten()
        stamp = stamp or self._own_stamp()
        is_watched = is_decode is not None and self.stages.is_open
        if is_watched and (missing := self.stages.judge()):
            self._announce_missing(missing)
        if stamp.side_channel and not self._returns_output and self._relay is None:
            is_late = self._findings.on(self.device).kernels.late
            self._relay = Relay(stamp.side_channel, self.device, self.collect, is_late=is_late)
        policy = _POLICIES[stamp.policy] if self.can_repair else Policy.TRACE
        buffer = _FIRST_STEP_BUFFER + self._steps_begun % self._step_buffers
        self._steps_begun += 1
        self._findings.last_number = stamp.number
        step = self._latest = Step(self._findings, self.device, buffer, policy, stamp.number)
        if request_ids:
            step.batch = Batch(list(request_ids))
        if is_watched:
            self.stages.consider(step, bool(is_decode))
        return step

    @property
    def dummy(self) -> Step:
        """Return the step to enter around warm-up, profile and capture runs: it has no requests."""
        if self._dummy.policy is not (policy := current_policy()):
            self._dummy = Step(self._findings, self.device, _DUMMY_BUFFER, policy)
        return self._dummy

    def check_prompt(
        self,
        site: Site,
        request_id: str,
        ids: MutableSequence[int],
        bound: int,
        stamp: Stamp | None = None,
    ) -> None:
        """Check a request's prompt as it arrives, between steps, and act on the verdict at once.

        This needs no other probe, so it repairs even where steps are only observed.
        """
        if self._scheduler is None:
            raise AdapterError("`check_prompt` needs a session with a `scheduler`")
        number, policy, _ = stamp or Stamp(self._findings.last_number + 1, current_policy())
        self.new_requests([request_id])
        step = Step(self._findings, self.device, _PROMPT_BUFFER, _POLICIES[policy], number)
        if step.check_host_ids(site._replace(role=Role.PROMPT), request_id, ids, bound):
            self.ledger.before_delivery(self._findings.take(step), self._scheduler)

    def withheld(self, step: Step) -> set[str | None]:
        """Return the requests that `delivery` will give none of the tokens of `step`.

        It is for an engine that reads them earlier, once it has waited for them.
        """
        self.read(step)
        return {each.request_id for each in step.verdicts if each.action is Action.FAILED}

    @contextlib.contextmanager
    def delivery(
        self, step: Step | None = None, verdicts: list[Verdict] | None = None
    ) -> Iterator[None]:
        """Act on verdicts around the code that hands out the tokens of `step`, or of the latest.

        A caller that has collected them itself, to join them with other ranks', gives `verdicts`.
        """
        step = step or self._latest
        if self._scheduler is None or step is None:
            raise AdapterError("`delivery` needs a session with a `scheduler`, and a step")
        verdicts = self.collect(step) if verdicts is None else verdicts
        self.ledger.before_delivery(verdicts, self._scheduler)
        yield
        self.ledger.after_delivery(self._scheduler)

    def note_recomputed(self, request_id: str, last_step: int) -> None:
        """Say that a request which did nothing wrong is run again, and its steps are discarded."""
        self.ledger.note_recomputed(request_id, last_step)

    def collect(self, step: Step, *, forward_only: bool = False) -> list[Verdict]:
        """Return the verdicts up to `step`, whose output the caller has waited for.

        Its drafter may still be running, so those findings wait for the next step. A caller that
        has waited only for the model's forward pass says `forward_only`.
        """
        self.read(step, forward_only=forward_only)
        return step.findings.take_up_to(step) if step.findings.waiting else []

    def read(self, step: Step, *, forward_only: bool = False) -> None:
        """Write the records that `collect` would, and keep the verdicts for it."""
        if not step.findings.is_clean():
            step.findings.read_up_to(step, forward_only=forward_only)
        if not forward_only:
            step.is_collected = True
            if step.awaits_sampled:
                step.awaits_sampled = False
                mistake = AdapterError("`scan_logits` was not followed by `check_sampled`")
                report_skipped_probe(f"the logits of {self.name}", mistake)

    def relay(self, step: Step, *, forward_only: bool = False) -> bool:
        """On a rank that returns no output, send verdicts once the device is this far in `step`.

        Returns whether this is such a rank.
        """
        if self._relay is not None:
            self._relay.send_when_done(step, forward_only=forward_only)
        return self._relay is not None

    def new_requests(self, request_ids: Iterable[str]) -> None:
        """Say that from the next step on these ids name new requests, if earlier ones had them."""
        with self._findings.lock:
            self._findings.judge.end(request_ids)

    def crashed(self, error: BaseException, scheduled: Iterable[str] = ()) -> None:
        """Record the engine's death outside a `with step:`, or with further requests to name."""
        self._findings.crashed(error, scheduled)

    def drain(self) -> None:
        """Write the records of all findings. The device must be idle or dead."""
        self._findings.drain()

    def _own_stamp(self) -> Stamp:
        if self._scheduler is not None:
            return self.ledger.stamp()
        message = (
            f"warning: the scheduler of {self.name} is not probed, so this worker only observes"
        )
        warn_once("no stamp", message)
        return Stamp(self._steps_begun + 1, Policy.TRACE)

    def _deliver_forgotten(self) -> None:
        """Fail requests late rather than never, if the adapter does not call `delivery`."""
        in_flight = self._findings.steps
        if overdue := [step for step in self._findings.waiting if step not in in_flight]:
            with self.delivery(overdue[-1]):  # type: ignore[arg-type]
                mistake = AdapterError("a faulty step's tokens were handed out outside `delivery`")
                report_skipped_probe(f"the output of {self.name}", mistake)

    def _announce_missing(self, stages: list[str]) -> None:
        self.can_repair &= _NEEDED_FOR_REPAIR.isdisjoint(stages)
        reasons = dict.fromkeys(stages, "it did not run in the first steps, so it is unguarded")
        loss = [] if self.can_repair else ["from now on this worker only observes"]
        announce(self.name, Coverage([], reasons, self.can_repair), loss, model=self.model)


def newest_session() -> Session | None:
    return next(reversed([*sessions.values()]), None)


@atexit.register
def drain_all() -> None:
    for session in [*sessions.values()]:
        session.drain()


os.register_at_fork(after_in_child=sessions.clear)
