"""A check at a site of the user's own, with or without an engine's adapter."""

import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tokensan.kernels.guard.torch_kernels import in_range
from tokensan.probes.errors import DeliberateStop, report_skipped_probe
from tokensan.probes.guard.ledger import Ledger, Scheduler
from tokensan.probes.guard.sites import Site
from tokensan.probes.guard.step import ID_TYPES
from tokensan.probes.pytorch import tables
from tokensan.probes.pytorch.calls import calls
from tokensan.tracer.records import Action, Event
from tokensan.tracer.settings import settings
from tokensan.tracer.write.switch import current_policy

_SITE_NAME = re.compile(r"[A-Za-z_][\w.]{0,63}", re.ASCII)
# Events that came after the first release are left free: a program may already use their names.
_LATER_EVENTS = (Event.PARAMETERS, Event.PROMPT, Event.PENALTIES, Event.CRASH)
_RESERVED = frozenset(event.value for event in Event if event not in _LATER_EVENTS)
_ENDS_THE_REQUEST = (Action.FAILED, Action.RAISED)


class Checked(NamedTuple):
    ids: Tensor  # to go on with: the given tensor if it was clean, and otherwise a copy
    failed: dict[str, str]  # the requests that the caller is to fail, each with the reason


def check_ids(
    ids: Tensor, bound: int, *, site: str, request_ids: Sequence[str] | None = None
) -> Checked:
    """Check that `ids` lie in `[0, bound)`, and record and handle those that do not.

    With `request_ids`, `ids[i]` belongs to `request_ids[i]`. Without, there is no request to fail,
    so the policy `drop` raises `InvalidTokenError` as `assert` does. A CUDA tensor costs a sync.
    """
    _validate(ids, bound, site, request_ids)
    if in_range(ids, bound):
        return Checked(ids, {})
    where = Site(site, sys._getframe(1).f_code.co_name)
    try:
        if request_ids is None:
            return _check_call(where, ids, bound)
        return _check_requests(where, ids, bound, request_ids)
    except DeliberateStop:
        raise
    except Exception as error:
        report_skipped_probe(site, error)
        return Checked(ids, {})


def _validate(ids: Tensor, bound: int, site: str, request_ids: Sequence[str] | None) -> None:
    settings()
    if not isinstance(ids, Tensor) or ids.dtype not in ID_TYPES:
        given = getattr(ids, "dtype", type(ids).__name__)
        raise TypeError(f"ids must be a tensor of int32 or int64, not {given}")
    if bound < 1:
        raise ValueError(f"bound must be 1 or more, not {bound}")
    if not _SITE_NAME.fullmatch(site):
        raise ValueError(f"site must be up to 64 letters, digits, dots and underscores: {site!r}")
    if site in _RESERVED:
        raise ValueError(f"site {site!r} is one of tokensan's own events; choose another name")
    if request_ids is not None and ids.shape[:1] != (len(request_ids),):
        raise ValueError(f"{len(request_ids)} request ids for ids of shape {tuple(ids.shape)}")


def _check_call(site: Site, ids: Tensor, bound: int) -> Checked:
    values, caller = ids.reshape(-1).tolist(), tables.caller()
    with calls().findings.lock:
        calls().step.check_host_ids(site, None, values, bound, caller=caller)
        calls().settle()
    return Checked(ids.new_tensor(values).view(ids.shape), {})


def _check_requests(site: Site, ids: Tensor, bound: int, request_ids: Sequence[str]) -> Checked:
    rows, line, findings = ids.reshape(len(ids), -1).tolist(), tables.caller(), calls().findings
    with findings.lock:
        step = calls().host_step(current_policy(), is_call=False)
        for request_id, row in zip(request_ids, rows, strict=True):
            step.check_host_ids(site, str(request_id), row, bound, caller=line)
        verdicts = findings.take_up_to(step)
        ended = (each.request_id for each in verdicts if each.action in _ENDS_THE_REQUEST)
        findings.reporter.end(filter(None, ended))
    ledger, caller = Ledger(), _Caller()
    ledger.before_delivery(verdicts, caller)
    caller.running = False  # the ledger writes a request's outcome when it ends
    ledger.after_delivery(caller)
    return Checked(ids.new_tensor(rows).view(ids.shape), caller.failed)


class _Caller(Scheduler):
    """Stands where the ledger expects a scheduler, and leaves the failing to the caller."""

    def __init__(self) -> None:
        self.failed: dict[str, str] = {}
        self.running = True

    def is_running(self, request_id: str) -> bool:
        return self.running and request_id not in self.failed

    def fail(self, request_id: str, reason: str) -> None:
        self.failed[request_id] = reason
