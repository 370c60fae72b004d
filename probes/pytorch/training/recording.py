"""Records a loss or a gradient that is not finite, and raises under the policy `assert`."""

import itertools
import json
import os
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tokensan.probes.attaching.own_errors import dispensable
from tokensan.probes.diagnosis.listeners import tell_listeners
from tokensan.probes.guard.errors import RuntimeInvalidTokenError
from tokensan.probes.pytorch.checks.faults import add_report, shows_reports
from tokensan.probes.pytorch.training.backward import Backward, Caller
from tokensan.probes.pytorch.training.examination import Examination
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Action, Cause, Event, Record, Severity
from tokensan.tracer.write.processors import json_line
from tokensan.tracer.write.switch import current_policy
from tokensan.tracer.write.writer import emit, to_stderr

_faults = itertools.count(1)


def report(backward: Backward, cause: Cause, *, may_rerun: bool) -> None:
    policy, number = current_policy(), next(_faults)
    is_stopping = policy is Policy.ASSERT
    backward.caller = caller = backward.caller or Caller.here()
    step, evidence = backward.step(), {}
    with (
        dispensable("the examination of a training step"),
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch.no_grad(),
    ):
        evidence["spread_at"] = step if backward.has_spread() else None
        examination = Examination(backward, may_rerun=may_rerun, is_stopping=is_stopping)
        evidence |= _evidence(examination, backward, cause)
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    # An all-reduce hands the NaN to every rank. With one id, their records make one incident.
    job = f"job{os.environ.get('MASTER_PORT', '')}-step{step}"
    record = emit(
        Event.TRAINING,
        Severity.FAULT,
        cause=cause,
        step=step,
        rank=torch.distributed.get_rank() if is_distributed else None,
        policy=policy,
        action=Action.RAISED if is_stopping else Action.OBSERVED,
        call_id=job if is_distributed else f"{os.getpid()}-training{number}",
        function="backward",
        caller=caller.line,
        stack=caller.stack,
        is_scaled=backward.scale is not None,
        is_late=backward.is_late,
        **evidence,
    )
    tell_listeners(record)
    text = _text_of(record)
    if is_stopping:
        what = "the loss" if cause is Cause.NAN_LOSS else "a gradient"
        error = RuntimeInvalidTokenError(
            f"{what} is not finite at step {step}", site=Event.TRAINING
        )
        add_report(error, text)
        raise error
    if text is not None:
        to_stderr(f"{text}\n")


def _evidence(examination: Examination, backward: Backward, cause: Cause) -> dict[str, Any]:
    if cause is Cause.NAN_LOSS:
        fields = examination.of_the_loss()
    else:
        broken = backward.broken_gradients()
        fields = examination.of_the_gradients()
        fields |= {
            "broken_gradients": len(broken),
            "last_gradient": examination.name_of(broken[-1]),
        }
    kind = fields.get("nan_origin", {}).get("kind")
    if "sample" not in fields and kind not in (None, "weight"):
        fields |= examination.about_the_batch()
    elif kind is None:  # on another rank than the fault's, these samples are innocent
        fields["batch"] = examination.about_the_batch().get("sample")
    return fields


def _text_of(record: Record) -> str | None:
    """Return the report to show, or None if that is left to a supervisor."""
    if shows_reports.is_set():
        with dispensable("the report on a training step"):
            from tokensan.tracer.read.incidents import Incident  # a wrapped command may lack it
            from tokensan.tracer.report.text_report import render_incident

            return render_incident(Incident([json.loads(json_line(record))], None, None))
    return None
