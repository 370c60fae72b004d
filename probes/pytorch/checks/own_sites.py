"""Checks at a site of the user's own, with or without an engine's adapter."""

import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from tokensan.kernels.guard.board import Finding, Repair
from tokensan.kernels.guard.torch_kernels import health_of, in_range
from tokensan.probes.attaching.own_errors import DeliberateStop, dispensable, report_skipped_probe
from tokensan.probes.guard.errors import InvalidTokenError
from tokensan.probes.guard.scheduling.ledger import Ledger
from tokensan.probes.guard.scheduling.port import Scheduler
from tokensan.probes.guard.sites import Role, Site
from tokensan.probes.guard.workers import planting
from tokensan.probes.guard.workers.step import ID_TYPES, Step
from tokensan.probes.pytorch.checks.calls import calls
from tokensan.probes.pytorch.checks.faults import Fault
from tokensan.probes.pytorch.context.stack import caller, current_stack
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Action, Event
from tokensan.tracer.settings import settings
from tokensan.tracer.write.switch import current_policy
from tokensan.tracer.write.writer import to_stderr

_SITE_NAME = re.compile(r"[A-Za-z_][\w.]{0,63}", re.ASCII)
_RESERVED = frozenset(event.value for event in Event)
_ENDS_THE_REQUEST = (Action.FAILED, Action.RAISED)

_shown: LRUCache[object, bool] = LRUCache(256)


class Checked(NamedTuple):
    ids: Tensor  # to go on with: the given tensor if it was clean, and otherwise a copy
    failed: dict[str, str]  # the requests that the caller is to fail, each with the reason


class CheckedLogits(NamedTuple):
    logits: Tensor  # to sample from: the given tensor if it was clean, and otherwise a copy
    failed: dict[str, str]


def check_ids(
    ids: Tensor, bound: int, *, site: str, request_ids: Sequence[str] | None = None
) -> Checked:
    """Check that `ids` lie in `[0, bound)`, and record and handle those that do not.

    With `request_ids`, `ids[i]` belongs to `request_ids[i]`. Without, there is no request to fail,
    so the policy `drop` raises `InvalidTokenError` as `assert` does. A CUDA tensor costs a sync.
    """
    if not isinstance(ids, Tensor) or ids.dtype not in ID_TYPES:
        given = getattr(ids, "dtype", type(ids).__name__)
        raise TypeError(f"ids must be a tensor of int32 or int64, not {given}")
    if bound < 1:
        raise ValueError(f"bound must be 1 or more, not {bound}")
    _validate(ids, site, request_ids)
    if planting.pending:
        ids = planting.planted_in_copy(site, ids, request_ids)
    if in_range(ids, bound):
        return Checked(ids, {})
    where = Site(site, sys._getframe(1).f_code.co_name)
    names = [None] if request_ids is None else [*map(str, request_ids)]
    rows = ids.reshape(len(names), -1).tolist()

    def check(step: Step, line: str | None) -> None:
        for request_id, row in zip(names, rows, strict=True):
            step.check_host_ids(where, request_id, row, bound, caller=line)

    failed = _settle(site, check, current_policy(), is_call=request_ids is None)
    return (
        Checked(ids, {})
        if failed is None
        else Checked(ids.new_tensor(rows).view(ids.shape), failed)
    )


def check_logits(
    logits: Tensor,
    *,
    site: str,
    request_ids: Sequence[str] | None = None,
    describe: Callable[[int], dict[str, Any] | None] = lambda row: {},
    observe: bool = False,
    raised: Exception | None = None,
) -> CheckedLogits:
    """Check that no row of `logits` has a NaN or +inf, or is all -inf, as `check_ids` does for ids.

    A broken row is repaired to zeros. `describe` is given its number, and returns fields for its
    record, or None if that row is no fault. With `observe` it is only recorded, unless the policy
    is `assert`. `raised` is an error that the row has already caused, and that gets a note of it.
    """
    if (
        not isinstance(logits, Tensor)
        or not logits.is_floating_point()
        or logits.dim() not in (1, 2)
    ):
        given = f"{logits.dtype} {tuple(logits.shape)}" if isinstance(logits, Tensor) else logits
        raise TypeError(f"logits must be floats of shape [rows, vocabulary], not {given!r:.80}")
    _validate(torch.atleast_2d(logits), site, request_ids)
    if raised is not None and request_ids is not None:
        raise ValueError("an error that was raised fails no request: leave out request_ids")
    if planting.pending:
        logits = planting.planted_in_copy(site, logits, request_ids)
    peaks = torch.atleast_2d(logits).amax(-1).tolist() if settings().logits else []
    if all(map(math.isfinite, peaks)):
        return CheckedLogits(logits, {})
    where, repaired = Site(site, sys._getframe(1).f_code.co_name, role=Role.SAMPLED), []
    policy, error = current_policy(), {}
    if raised is not None:
        policy, error = Policy.ASSERT, {"error": type(raised).__name__}
    elif observe and policy is not Policy.ASSERT:
        policy = Policy.TRACE

    def check(step: Step, line: str | None) -> None:
        for row in (row for row, peak in enumerate(peaks) if not math.isfinite(peak)):
            fields: dict[str, Any] | None = {}
            with dispensable("the description of a logits row"):
                fields = describe(row)
            if fields is not None:
                name = None if request_ids is None else str(request_ids[row])
                finding = Finding.of_row(health_of(peaks[row]))
                step.findings.report(
                    step, where, finding, name, {"row": row, "caller": line, **error, **fields}
                )
                repaired.extend([row] if step.repair else [])
                if step.is_call and step.repair is Repair.REPLACE:
                    return  # the first one is raised

    failed = _settle(site, check, policy, is_call=request_ids is None, raised=raised)
    if repaired:
        logits = logits.clone()
        torch.atleast_2d(logits)[repaired] = 0
    return CheckedLogits(logits, failed or {})


def _validate(rows: Tensor, site: str, request_ids: Sequence[str] | None) -> None:
    settings()
    if not _SITE_NAME.fullmatch(site):
        raise ValueError(f"site must be up to 64 letters, digits, dots and underscores: {site!r}")
    if site in _RESERVED:
        raise ValueError(f"site {site!r} is one of tokensan's own events; choose another name")
    if request_ids is not None and rows.shape[:1] != (len(request_ids),):
        raise ValueError(
            f"{len(request_ids)} request ids for a tensor of shape {tuple(rows.shape)}"
        )


def _settle(
    site: str,
    check: Callable[[Step, str | None], None],
    policy: Policy,
    *,
    is_call: bool,
    raised: Exception | None = None,
) -> dict[str, str] | None:
    """Make a check, and act on its verdicts. Returns the requests to fail, or None if it broke."""
    findings, ledger, requests = calls().findings, Ledger(), _Caller()
    try:
        with findings.lock:
            step = calls().host_step(policy, is_call=is_call)
            check(step, caller(current_stack()))
            fault = calls().settle(step, raised, InvalidTokenError) if is_call else None
            if fault is not None and fault.verdict.action is Action.OBSERVED:
                _show_once(fault)
            verdicts = findings.take_up_to(step)
            ended = (each.request_id for each in verdicts if each.action in _ENDS_THE_REQUEST)
            findings.judge.end(filter(None, ended))
        ledger.before_delivery(verdicts, requests)
        requests.running = False  # the ledger writes a request's outcome when it ends
        ledger.after_delivery(requests)
    except DeliberateStop:
        raise
    except Exception as error:
        report_skipped_probe(site, error)
        return None
    return requests.failed


def _show_once(fault: Fault) -> None:
    """Print the report that no error carries, once for each line of the program and cause."""
    key = tuple(map(fault.record.get, ("run_id", "caller", "cause")))
    if key not in _shown and (report := fault.report()) is not None:
        _shown[key] = True
        to_stderr(f"{report}\n")


class _Caller(Scheduler):
    """Stands where the ledger expects a scheduler, and leaves the failing to the caller."""

    def __init__(self) -> None:
        self.failed: dict[str, str] = {}
        self.running = True

    def is_running(self, request_id: str) -> bool:
        return self.running and request_id not in self.failed

    def fail(self, request_id: str, reason: str) -> None:
        self.failed[request_id] = reason
