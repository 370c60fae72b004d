"""Checks ids on their way into a table, on behalf of whoever owns them: the requests of an
engine's step, or else the call itself."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from tokensan.kernels.guard.torch_kernels import in_range
from tokensan.probes.errors import DeliberateStop, report_own_error, stop_engine
from tokensan.probes.guard.device import is_capturing
from tokensan.probes.guard.ledger import error_for
from tokensan.probes.guard.session import Guard, the_guard
from tokensan.probes.guard.sites import Site, Table
from tokensan.probes.guard.step import Step
from tokensan.probes.pytorch import tables
from tokensan.tracer.records import Action, Event
from tokensan.tracer.settings import settings
from tokensan.tracer.write.writer import warn_once

FUNCTION = "torch.embedding"
ID_TYPES = (torch.int32, torch.int64)
_REMEMBERED_TABLES = 256


class _Enclosing(threading.local):
    checked = False  # an enclosing layer has checked the ids, against a truer bound


enclosing = _Enclosing()
_sites: dict[object, Site] = {}
_ready_for_capture: set[torch.device] = set()


def check_table(ids: Tensor, rows: int, weight: Tensor | None) -> Tensor:
    """Ids that are safe for `torch.embedding`; `ids` is never changed. Outside an engine's step
    this may raise `InvalidTokenError`."""
    try:
        guard = the_guard()
        step = guard.step if guard.thread == threading.get_ident() else None
        if is_capturing(ids.device):
            return _capture(guard, step, _site_of(weight), ids, rows)
        if step is not None and guard.is_late(ids.device):
            return step.check_lookup(_site_of(weight), ids, rows)
        if ids.is_cuda and ids.device not in _ready_for_capture:
            _prepare_for_capture(guard, ids.device)
        if in_range(ids, rows):
            if step is not None and step.watched:  # the audit looks for the check's mark
                step.check_lookup(_site_of(weight), ids, rows)
            return ids
        if step is None:
            return _check_call(guard, ids, rows, tables.table_of(weight, thorough=True))
        site = _site_of(weight)
        step.own_fields[site] = {"module": site.table and site.table.name}
        step.own_fields[site]["caller"] = tables.caller()
        return step.check_lookup(site, ids, rows)
    except DeliberateStop:
        raise
    except Exception as error:
        skip_after(error)
        return ids


def check_layer(ids: Tensor, bound: int, stored_rows: int, name: str, function: str) -> Tensor:
    """Like `check_table`, for an engine's own embedding layer. No bad id makes it raise."""
    try:
        guard = the_guard()
        site = _layer_site(stored_rows, name, function)
        if not guard.adapted:
            _observe(guard, site, ids, bound)
            return ids
        step = guard.step or guard.unattended
        if is_capturing(ids.device):
            return _capture(guard, step, site, ids, bound)
        return step.check_lookup(site, ids, bound)
    except Exception as error:
        skip_after(error, function)
        return ids


def skip_after(error: Exception, function: str = FUNCTION) -> None:
    """The probe's own error costs its check, and stops the program only in strict mode."""
    report_own_error(f"the probe at {function}", error)
    if settings().strict:
        raise stop_engine("strict", f"the probe at {function} failed") from error


def settle_calls(guard: Guard, device: torch.device | None = None, where: str = "") -> None:
    """Report what the checks of `guard.calls` have found, and raise if the policy says so."""
    if device is not None and device.type == "cuda":
        torch.cuda.synchronize(device)
    verdict = guard.collect_calls()
    if verdict is not None and verdict.action is Action.RAISED:
        error = error_for(verdict)
        error.args = (f"{error}{where}",)
        raise error from None


def _check_call(guard: Guard, ids: Tensor, rows: int, table: Table) -> Tensor:
    # The name travels beside the site, as a program may have more tables than the guard has sites.
    site = Site(Event.EMBEDDING, FUNCTION, table=Table(positional=table.positional))
    flat = ids.reshape(-1).long()
    fields = {"module": table.name, "caller": tables.caller()}
    if not table.positional:
        fields["supplied_as"] = tables.supplied_as(int(flat[(flat < 0) | (flat >= rows)][0]))
    with guard.lock:
        step = guard.calls
        step.own_fields[site] = fields
        try:
            safe = step.check_lookup(site, ids, rows)
            settle_calls(guard, ids.device, f", in the table {table.name}" if table.name else "")
        finally:
            step.own_fields.pop(site, None)
    return safe


def _observe(guard: Guard, site: Site, ids: Tensor, bound: int) -> None:
    """No adapter fits this engine, so a repair would pass wrong text on with nobody to fail."""
    warn_once("layer", "warning: no adapter fits this model runner; embeddings are only observed")
    if not is_capturing(ids.device) and not in_range(ids, bound):
        values = ids.reshape(-1).tolist()
        guard.unattended.check_host_ids(site, None, values, bound, shape=ids.shape, dtype=ids.dtype)


def _site_of(weight: Tensor | None) -> Site:
    """The device path must know a table before it finds anything, so each is looked up once."""
    plain = weight is not None and type(weight) in (Tensor, torch.nn.Parameter)
    key = (weight.data_ptr(), weight.shape) if weight is not None and plain else id(weight)
    site = _sites.get(key)
    if site is None:
        if len(_sites) >= _REMEMBERED_TABLES:
            _sites.clear()
        table = tables.table_of(weight, thorough=False)
        site = _sites[key] = Site(Event.EMBEDDING, FUNCTION, table=table)
    return site


@functools.cache
def _layer_site(stored_rows: int, name: str, function: str) -> Site:
    table = Table(name, stored_rows, tables.is_positional(name))
    return Site(Event.EMBEDDING, function, table=table)


def _capture(guard: Guard, step: Step | None, site: Site, ids: Tensor, bound: int) -> Tensor:
    """Put the check into a CUDA graph, where it runs at every replay."""
    ready = guard.adapted or ids.device in _ready_for_capture
    if not (ready and guard.on(ids.device).kernels.capturable):
        reason = "the Triton backend is off" if ready else "no eager run came before its capture"
        warn_once("capture", f"warning: a CUDA graph's embeddings are unguarded: {reason}")
        return ids
    if step is None and not guard.adapted:
        _settle_before_replays()
        step = guard.calls
    return (step or guard.dummy).check_lookup(site, ids, bound)


def _prepare_for_capture(guard: Guard, device: torch.device) -> None:
    """Allocate and compile now what a capture could not."""

    def launch_once() -> None:
        site = Site(Event.EMBEDDING, FUNCTION, table=Table())
        torch.cuda.set_device(device)  # a new thread starts on GPU 0
        for dtype in ID_TYPES:
            guard.calls.check_lookup(site, torch.zeros(1, dtype=dtype, device=device), 1)
        torch.cuda.synchronize(device)

    _ready_for_capture.add(device)
    if not guard.adapted:
        # torch.compile warms up with this thread's allocations going to a graph's private pool.
        with ThreadPoolExecutor(1) as elsewhere:
            elsewhere.submit(launch_once).result()


@functools.cache
def _settle_before_replays() -> None:
    """A replay runs no probe, so with no adapter its findings wait for the next one."""
    replay: Callable[..., Any] = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def settled_replay(*args: Any, **kwargs: Any) -> Any:
        guard = the_guard()
        if not guard.adapted:
            guard.enter_calls()
            if not guard.is_clean():
                settle_calls(guard, torch.device("cuda"), ", in an earlier replay of a CUDA graph")
        return replay(*args, **kwargs)

    torch.cuda.CUDAGraph.replay = settled_replay  # type: ignore[method-assign]
