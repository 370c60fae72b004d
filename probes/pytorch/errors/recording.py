"""Records a bad index, or a broken row, that a program has already met or is about to."""

from typing import Any

from tokensan.kernels.guard.board import Finding
from tokensan.kernels.guard.torch_kernels import health_of
from tokensan.probes.guard.sites import Index, Role, Site
from tokensan.probes.pytorch.checks.calls import calls
from tokensan.probes.pytorch.checks.faults import Fault
from tokensan.probes.pytorch.context import stack
from tokensan.probes.pytorch.context.consumers import Use
from tokensan.probes.pytorch.context.evidence import evidence
from tokensan.probes.pytorch.context.lengths import Overflow, about_overflow
from tokensan.probes.pytorch.errors.failing_call import Culprit
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Event
from tokensan.tracer.write.processors import stack_lines


def record_use(
    use: Use, flat: int, frames: stack.Stack, policy: Policy, **own: Any
) -> Fault | None:
    """Record a bad index, as raised under the policy `assert` and as passed on under `trace`."""
    ids = use.ids.reshape(-1)
    finding = Finding.of_id(int(ids[flat]), use.bound)._replace(column=flat)
    fields = evidence(use, flat, frames) | {"shape": use.ids.shape, "dtype": use.ids.dtype} | own
    if "limit" in fields:  # RoBERTa gathers by its positions before it looks them up
        return _record_length(use.function, frames, policy, fields)
    event = Event.DECODE if use.function == "decode" else Event.INDEX
    return _record(Site(event, use.function, role=Role.HISTORY), finding, frames, policy, fields)


def record_overflow(overflow: Overflow, frames: stack.Stack, **own: Any) -> Fault | None:
    """Record a sequence that was too long, where that has raised an error with no index in it."""
    fields = {"caller": stack.caller(frames), **about_overflow(overflow, frames), **own}
    module = next(each for frame, _ in frames if (each := stack.receiver(frame)) is not None)
    return _record_length(f"{type(module).__name__}.forward", frames, Policy.ASSERT, fields)


def _record_length(function: str, frames: stack.Stack, policy: Policy, fields: Any) -> Fault | None:
    site = Site(Event.INDEX, function, role=Role.HISTORY, index=Index.POSITION)
    finding = Finding.of_id(fields["limit"], fields["limit"])
    return _record(site, finding, frames, policy, fields | {"index": site.index, "position": None})


def record_culprit(
    culprit: Culprit, frames: stack.Stack, policy: Policy, **own: Any
) -> Fault | None:
    """Record a bad index, or a row of probabilities that `multinomial` cannot sample from."""
    if culprit.use is not None:
        return record_use(culprit.use, culprit.flat, frames, policy, **own)
    row, peak = culprit.row or (0, 0.0)
    site = Site("multinomial", "multinomial", role=Role.SAMPLED)
    fields = {"row": row, "position": None, "caller": stack.caller(frames), "probabilities": True}
    return _record(site, Finding.of_row(health_of(peak)), frames, policy, fields | own)


def _record(
    site: Site, finding: Finding, frames: stack.Stack, policy: Policy, fields: Any
) -> Fault | None:
    with calls().findings.lock:
        step = calls().host_step(policy, is_call=True)
        fields["stack"] = stack_lines(frames[::-1])
        step.findings.report(step, site, finding, None, fields)
        return calls().take_fault(step)
