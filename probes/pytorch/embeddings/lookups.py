"""Checks ids on their way into a table, for the requests of an engine's step or for the call."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from tokensan.kernels.guard.torch_kernels import in_range
from tokensan.probes.attaching.own_errors import DeliberateStop, report_skipped_probe
from tokensan.probes.guard.sites import Index, Role, Site, Table
from tokensan.probes.guard.workers.device import is_capturing
from tokensan.probes.guard.workers.step import ID_TYPES, Step, current_step, running
from tokensan.probes.pytorch.checks.calls import calls, policy_of_a_call
from tokensan.probes.pytorch.context.consumers import Use
from tokensan.probes.pytorch.context.evidence import evidence
from tokensan.probes.pytorch.context.stack import caller, current_stack
from tokensan.probes.pytorch.embeddings import tables
from tokensan.probes.pytorch.embeddings.compile_cache import guards_graphs
from tokensan.probes.sessions.session import newest_session, sessions
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Action, Event
from tokensan.tracer.write.switch import current_policy
from tokensan.tracer.write.writer import warn_once

FUNCTION = "torch.embedding"
_REMEMBERED_TABLES = 256


class _Enclosing(threading.local):
    checked = False  # an enclosing layer has checked the ids, against a truer bound
    raised: BaseException | None = None  # PyTorch has already refused the ids, with this error


enclosing = _Enclosing()
_sites: dict[object, Site] = {}  # no LRUCache: it is read at every lookup, from any thread
_ready_for_capture: set[torch.device] = set()


def check_table(ids: Tensor, rows: int, weight: Tensor | None) -> Tensor:
    """Return ids that are safe for `torch.embedding`, and leave `ids` as they are.

    Outside an engine's step, only the policy `clamp` changes them, and this may raise.
    """
    try:
        step = current_step()
        if is_capturing(ids.device):
            return _capture(step, _site_of(weight), ids, rows)
        if step is not None and step.findings.on(ids.device).kernels.late:
            return step.check_lookup(_site_of(weight), ids, rows)
        if ids.is_cuda and ids.device not in _ready_for_capture and not sessions:
            _prepare_for_capture(ids.device)
        if in_range(ids, rows):
            if step is not None and step.watched:  # `StageWatch` looks for the check's mark
                step.check_lookup(_site_of(weight), ids, rows)
            return ids
        if step is None:
            return _check_call(ids, rows, *tables.table_of(weight, thorough=True))
        site = _site_of(weight)
        name = site.table and site.table.name
        return step.check_lookup(site, ids, rows, module=name, caller=caller(current_stack()))
    except DeliberateStop:
        raise
    except Exception as error:
        report_skipped_probe(FUNCTION, error)
        return ids


def is_renorm_clamped(ids: Tensor) -> bool:
    """Return whether `max_norm` must be kept from a bad id, for the lookup after it to check."""
    return ids.is_cuda or current_step() is not None or current_policy() is Policy.CLAMP


def check_renorm(ids: Tensor, rows: int) -> Tensor:
    """Return the ids that `max_norm` is to index by in a compiled graph."""
    if is_renorm_clamped(ids):
        return ids.clamp(0, rows - 1)
    return ids if in_range(ids, rows, floor=-rows) else check_table(ids, rows, None)


def check_layer(ids: Tensor, bound: int, stored_rows: int, name: str, function: str) -> Tensor:
    """Return ids that are safe for an engine's own embedding layer. No bad id makes it raise."""
    try:
        site = _layer_site(stored_rows, name, function)
        step = current_step() or _step_of_helper_thread()
        if step is None:
            _observe(site, ids, bound)
            return ids
        if is_capturing(ids.device):
            return _capture(step, site, ids, bound)
        return step.check_lookup(site, ids, bound)
    except Exception as error:
        report_skipped_probe(function, error)
        return ids


def _step_of_helper_thread() -> Step | None:
    """Return the only running step, since an engine may run its model on other threads."""
    steps = set(running.values())
    if len(steps) == 1:
        return steps.pop()
    session = newest_session()
    return session.unattended if session else None


def _check_call(ids: Tensor, rows: int, name: str | None, index: Index) -> Tensor:
    # The name travels beside the site, as a program may have more tables than the guard has sites.
    site = _site(FUNCTION, Table(), index)
    use = Use(FUNCTION, "input", ids, rows, index=index)
    fields = {
        "module": name,
        **evidence(use, use.first_bad() or 0, current_stack(), name or "embedding"),
    }
    checked, bound = ids, rows
    if "limit" in fields:  # count positions from 0, whichever row of the table that is
        checked, bound = (ids - (rows - fields["limit"])).clamp(min=0), fields["limit"]
    policy = policy_of_a_call(raised := enclosing.raised, is_on_a_gpu=ids.is_cuda)
    if raised is not None and not (policy is Policy.CLAMP and index is Index.TOKEN):
        fields["error"] = type(raised).__name__
    with calls().findings.lock:
        step = calls().step(policy)
        try:
            safe = step.check_lookup(site, checked, bound, **fields)
            if ids.is_cuda:
                torch.cuda.synchronize(ids.device)
            fault = calls().settle(raised=raised)
        finally:
            step.own_fields.clear()
    return safe if fault and fault.verdict.action is Action.CLAMPED else ids


def _observe(site: Site, ids: Tensor, bound: int) -> None:
    """Only record a bad id: no adapter fits this engine, so no request could be failed."""
    warn_once("layer", "warning: no adapter fits this model runner; embeddings are only observed")
    if not is_capturing(ids.device) and not in_range(ids, bound):
        step, values = calls().host_step(Policy.TRACE, is_call=True), ids.reshape(-1).tolist()
        step.check_host_ids(site, None, values, bound, shape=ids.shape, dtype=ids.dtype)


def _site(function: str, table: Table, index: Index) -> Site:
    return Site(Event.EMBEDDING, function, table=table, role=Role.INPUT, index=index)


def _site_of(weight: Tensor | None) -> Site:
    """Return a table's site. The device path needs it before any fault, so it is remembered."""
    plain = weight is not None and type(weight) in (Tensor, torch.nn.Parameter)
    key = (weight.data_ptr(), weight.shape) if weight is not None and plain else id(weight)
    site = _sites.get(key)
    if site is None:
        if len(_sites) >= _REMEMBERED_TABLES:
            _sites.clear()
        name, index = tables.table_of(weight, thorough=False)
        site = _sites[key] = _site(FUNCTION, Table(name), index)
    return site


@functools.cache
def _layer_site(stored_rows: int, name: str, function: str) -> Site:
    return _site(function, Table(name, stored_rows), tables.index_of(name))


def _capture(step: Step | None, site: Site, ids: Tensor, bound: int) -> Tensor:
    """Put the check into a CUDA graph, where it runs at every replay."""
    if step is None and (session := newest_session()) is not None:
        step = session.dummy
    elif step is None and ids.device in _ready_for_capture:
        _watch_replays()
        step = calls().step(policy_of_a_call())
    state = step.findings.devices.get(ids.device) if step else None
    if step is None or state is None or not state.kernels.capturable:
        reason = "the Triton backend is off" if state else "no eager run came before its capture"
        warn_once("capture", f"warning: a CUDA graph's embeddings are unguarded: {reason}")
        return ids
    return step.check_lookup(site, ids, bound)


def _prepare_for_capture(device: torch.device) -> None:
    """Allocate and compile now what a capture could not."""

    def launch_once() -> None:
        site, step = _site(FUNCTION, Table(), Index.TOKEN), calls().step(policy_of_a_call())
        torch.cuda.set_device(device)  # a new thread starts on GPU 0
        for dtype in ID_TYPES:
            step.check_lookup(site, torch.zeros(1, dtype=dtype, device=device), 1)
        torch.cuda.synchronize(device)

    _ready_for_capture.add(device)
    # torch.compile warms up with this thread's allocations going to a graph's private pool.
    with ThreadPoolExecutor(1) as elsewhere:
        elsewhere.submit(launch_once).result()


@functools.cache
def _watch_replays() -> None:
    """Read what a CUDA graph's checks find: with no adapter, nothing else would.

    A replay returns before it has run, so its caller would use a repaired lookup with no word of
    it. Either the replay repairs nothing, or we wait for it and act on its verdict.
    """
    replay: Callable[..., Any] = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def watched_replay(*args: Any, **kwargs: Any) -> Any:
        state, is_on = calls(), guards_graphs.is_set()
        if not state.findings.is_clean():
            try:
                torch.cuda.synchronize()
            finally:  # which meets the device-side assert
                state.take_fault()  # of an earlier replay, which let it through
        step = state.step(policy_of_a_call() if is_on else Policy.TRACE)
        for device in tuple(state.findings.devices.values()):
            device.enter(step)  # brings the policy in force to the graph
        result = replay(*args, **kwargs)
        if step.repair:
            torch.cuda.synchronize()
            state.settle()
        return result

    torch.cuda.CUDAGraph.replay = watched_replay  # type: ignore[method-assign]
