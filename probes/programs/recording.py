"""Records a bad index, or a broken row, that a program has already met or is about to."""

from typing import Any

from tokensan.kernels.guard.board import Finding
from tokensan.kernels.guard.torch_kernels import health_of
from tokensan.probes.errors import InvalidTokenError
from tokensan.probes.guard.sites import Role, Site
from tokensan.probes.programs import stack
from tokensan.probes.programs.consumers import Use
from tokensan.probes.programs.evidence import evidence
from tokensan.probes.pytorch.calls import calls
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Event
from tokensan.tracer.write.processors import stack_lines
from tokensan.tracer.write.switch import current_policy


def record_use(
    use: Use, flat: int, frames: stack.Stack, raised: BaseException | None = None, **own: Any
) -> InvalidTokenError | None:
    """Record a bad index. Returns the error to raise, unless the policy only traces."""
    ids = use.ids.reshape(-1)
    finding = Finding.of_id(int(ids[flat]), use.bound)._replace(column=flat)
    fields = evidence(use, flat, frames) | {"shape": use.ids.shape, "dtype": use.ids.dtype} | own
    event = Event.DECODE if use.function == "decode" else Event.INDEX
    return _record(Site(event, use.function, role=Role.HISTORY), finding, frames, raised, fields)


def record_row(
    row: int, peak: float, frames: stack.Stack, raised: BaseException | None = None
) -> InvalidTokenError | None:
    """Record a row of probabilities that `multinomial` cannot sample from."""
    site, finding = (
        Site("multinomial", "multinomial", role=Role.SAMPLED),
        Finding.of_row(health_of(peak)),
    )
    fields = {"row": row, "position": None, "caller": stack.caller(frames), "probabilities": True}
    return _record(site, finding, frames, raised, fields)


def _record(
    site: Site, finding: Finding, frames: stack.Stack, raised: BaseException | None, fields: Any
) -> InvalidTokenError | None:
    policy = current_policy()
    fields |= {"policy": policy, "stack": stack_lines(frames[::-1])}
    if raised is not None:
        fields["error"] = type(raised).__name__
    # Nothing is clamped here: no substitute for a label or an index is right.
    only_traces = policy is Policy.TRACE and raised is None
    step = calls().host_step(Policy.TRACE if only_traces else Policy.ASSERT, is_call=True)
    with step.findings.lock:
        step.findings.report(step, site, finding, None, fields)
        return calls().error_of(step.verdicts)
