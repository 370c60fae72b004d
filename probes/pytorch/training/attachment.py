"""Starts watching when a program creates an optimizer or calls `backward()`.

A program that does neither, such as a server, keeps PyTorch's own module calls.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from tokensan.probes.attaching.own_errors import contained
from tokensan.probes.attaching.patching import Call, Probe
from tokensan.probes.pytorch.training.dynamo import never_compile, uncompiled

if TYPE_CHECKING:
    from tokensan.probes.pytorch.training.watcher import Watcher

_undo: contextlib.ExitStack | None = None
_watcher: "Watcher | None" = None


def _started() -> "Watcher":
    global _watcher
    if _watcher is None:
        from tokensan.probes.pytorch.training.watcher import Watcher

        assert _undo is not None
        _watcher = Watcher()
        _undo.enter_context(_watcher.installed())
    return _watcher


@contextlib.contextmanager
def probed() -> Iterator[None]:
    """Watch every `backward()`, until this is left."""
    global _undo, _watcher
    # Below `Tensor.backward` and `autograd.backward`, which tensor subclasses know by identity.
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
    begin = uncompiled(contained("backward()", lambda *given: _started().begin(*given)))
    end = uncompiled(contained("backward()", lambda *given: _started().end(*given)))

    @functools.wraps(run)
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_nested = torch._C._current_graph_task_id() != -1
        fills_gradients = kwargs.get("accumulate_grad", False)
        if _undo is not undo or is_nested or not (fills_gradients or _watcher):
            return run(outputs, *args, **kwargs)
        backward, has_finished = None, False
        try:
            backward = begin(outputs, fills_gradients)
            result = run(outputs, *args, **kwargs)
            has_finished = True
            return result
        finally:
            end(backward, has_finished)

    never_compile(run_backward)
    _undo = undo = contextlib.ExitStack()
    vars(torch.autograd)["_engine_run_backward"] = run_backward
    try:
        with undo:
            yield
    finally:
        _undo = _watcher = None
        if vars(torch.autograd)["_engine_run_backward"] is run_backward:
            vars(torch.autograd)["_engine_run_backward"] = run


@uncompiled
def _note_optimizer(call: Call) -> None:
    _started().add_optimizer(call["self"])


def _note_scaling(call: Call) -> None:
    """Keep the loss as it was before a `GradScaler` scaled it. torch.compile may trace this."""
    if _watcher is not None and call["self"]._enabled:
        _watcher.scaled = call["self"], call["outputs"]


def _note_scaler_update(call: Call) -> None:
    if _watcher is not None and call["self"]._enabled:
        _watcher.end_scaled_step()


@uncompiled
def _mark_batch(call: Call) -> None:
    if _watcher is not None:
        from tokensan.probes.pytorch.training.batches import remember_floats

        remember_floats(call)


_SCALER, _LOADER = "torch.amp.grad_scaler", "torch.utils.data.dataloader"
# These go on before the probes of `samples`, so that they see a batch first.
PROBES = [
    Probe("optimizers", "torch.optim.optimizer", "Optimizer.__init__", after=_note_optimizer),
    Probe("loss scaling", _SCALER, "GradScaler.scale", ("outputs",), after=_note_scaling),
    Probe("skipped steps", _SCALER, "GradScaler.update", after=_note_scaler_update),
    Probe("float batches", _LOADER, "_BaseDataLoaderIter.__next__", after=_mark_batch),
]
