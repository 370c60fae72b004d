"""A check at a site of the user's own, with or without an engine's adapter."""

import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokensan.kernels.guard.torch_kernels import in_range
from tokensan.probes.errors import DeliberateStop
from tokensan.probes.guard.ledger import Ledger
from tokensan.probes.guard.session import Guard, the_guard
from tokensan.probes.guard.sites import Site
from tokensan.probes.pytorch import lookups, tables
from tokensan.tracer.records import Event
from tokensan.tracer.settings import settings

_SITE_NAME = re.compile(r"[A-Za-z_][\w.]{0,63}", re.ASCII)
# Events that came after the first release are left free: a program may already use their names.
_LATER_EVENTS = (Event.PARAMETERS, Event.PROMPT, Event.PENALTIES, Event.CRASH)
_RESERVED = frozenset(event.value for event in Event if event not in _LATER_EVENTS)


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
        lookups.skip_after(error, site)
        return Checked(ids, {})


def _validate(ids: Tensor, bound: int, site: str, request_ids: Sequence[str] | None) -> None:
    settings()
    if not isinstance(ids, Tensor) or ids.dtype not in lookups.ID_TYPES:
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
    guard, values = the_guard(), ids.reshape(-1).tolist()
    with guard.lock:
        guard.calls.check_host_ids(site, None, values, bound, caller=tables.caller())
        lookups.settle_calls(guard)
    return Checked(ids.new_tensor(values).view(ids.shape), {})


def _check_requests(site: Site, ids: Tensor, bound: int, request_ids: Sequence[str]) -> Checked:
    # A guard of its own: these verdicts are the caller's to act on, and not an adapter's.
    guard, rows = Guard(), ids.reshape(len(ids), -1).tolist()
    step, caller = guard.dummy, _Caller()
    for request_id, row in zip(request_ids, rows, strict=True):
        step.check_host_ids(site, str(request_id), row, bound, caller=tables.caller())
    ledger = Ledger()
    ledger.before_delivery(guard.collect(step), caller)
    caller.running = False  # the ledger writes a request's outcome when it ends
    ledger.after_delivery(caller)
    return Checked(
        torch.tensor(rows, dtype=ids.dtype).view(ids.shape).to(ids.device), caller.failed
    )


class _Caller:
    """Stands where the ledger expects a scheduler."""

    def __init__(self) -> None:
        self.failed: dict[str, str] = {}
        self.running = True

    def is_running(self, request_id: str) -> bool:
        return self.running and request_id not in self.failed

    def delivered(self, request_id: str) -> int:
        return 0

    def evict(self, request_id: str) -> None:
        """There is no cache to evict from."""

    def fail(self, request_id: str, reason: str) -> None:
        self.failed[request_id] = reason
