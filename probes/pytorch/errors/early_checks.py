"""Checks indices before a GPU kernel gets them: after a device-side assert, nothing can be read.

Each check syncs. A loss is computed once a step, so it is always checked. Everything else is
checked only with `TOKENSAN_CHECK_INDICES=1`. A compiled loss is checked on a CPU too, since its
kernel does not say which label it refuses.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import TorchFunctionMode

from tokensan.probes.attaching.own_errors import contained
from tokensan.probes.attaching.patching import Probe
from tokensan.probes.guard.errors import RuntimeInvalidTokenError
from tokensan.probes.guard.sites import Index
from tokensan.probes.guard.workers.device import is_capturing
from tokensan.probes.guard.workers.step import ID_TYPES, current_step
from tokensan.probes.pytorch.checks.calls import calls, policy_of_a_call
from tokensan.probes.pytorch.context.consumers import Arguments, Use, takes_indices
from tokensan.probes.pytorch.context.reading import is_a
from tokensan.probes.pytorch.context.stack import current_stack
from tokensan.probes.pytorch.embeddings import graph_ops
from tokensan.probes.pytorch.embeddings.embedding import is_exporting
from tokensan.probes.pytorch.errors.failing_call import Culprit, culprit_in
from tokensan.probes.pytorch.errors.recording import record_culprit
from tokensan.tracer.policies import Policy
from tokensan.tracer.settings import settings


class _Call(threading.local):
    is_checked = False  # under a function mode, a loss calls itself once more


_call = _Call()


def _check(function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Record a bad index among the arguments, and return whether one is passed on."""
    tensors = [each for each in (*args, *kwargs.values()) if is_a(each, Tensor)]
    with torch._C.DisableTorchFunction():
        # An engine's steps must not sync.
        if current_step() or not tensors or not _is_on_a_gpu(tensors):
            return False
        with torch._C._DisableTorchDispatch():
            culprit = culprit_in(function, args, kwargs)
            if culprit is not None:
                _record(culprit, any(each.is_cuda for each in tensors))
            return culprit is not None


def _record(culprit: Culprit, is_cuda: bool) -> None:
    # Nothing is clamped here: no substitute for a label or an index is right.
    passes_on = policy_of_a_call(is_on_a_gpu=is_cuda) is Policy.TRACE
    fault = record_culprit(culprit, current_stack(), Policy.TRACE if passes_on else Policy.ASSERT)
    if fault is not None and not passes_on:
        raise fault.error(RuntimeInvalidTokenError)


def _is_on_a_gpu(tensors: list[Tensor]) -> bool:
    """Return whether they can be read now, and are on a GPU or stand for one."""
    if not (any(each.is_cuda for each in tensors) or settings().backend == "triton"):
        return False
    are_plain = all(
        type(each) in (Tensor, torch.nn.Parameter) and not each.is_meta for each in tensors
    )
    is_traced = torch._C._is_tracing() or torch._C._are_functorch_transforms_active()
    return are_plain and not is_traced and not is_capturing(tensors[0].device)


check = contained("a function that takes indices", _check)


def _call_checked(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if torch.compiler.is_compiling() or _call.is_checked or not check(name, args, kwargs):
        return function(*args, **kwargs)
    _call.is_checked = True
    try:
        return function(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        calls().join_passed_on(error)
        raise
    finally:
        _call.is_checked = False


def _check_compiled(labels: Tensor, classes: int, ignored: int, function: str) -> None:
    if current_step() is None and not is_capturing(labels.device):
        use = Use(function, "target", labels, classes, 0, Index.LABEL, ignored)
        if (flat := use.first_bad()) is not None:
            _record(Culprit(use, flat), labels.is_cuda)


def _checked_labels(labels: Tensor, *arguments: Any) -> Tensor:
    contained("a compiled loss", _check_compiled)(labels, *arguments)
    return labels


_check_labels = graph_ops.define(
    "check_labels(Tensor ids, SymInt classes, SymInt ignored, str function) -> Tensor",
    graph_ops.while_guarded(_checked_labels),
)


def _is_being_lowered(call: Arguments) -> bool:
    """Return whether torch.compile is lowering a loss over labels. Dynamo keeps the call whole."""
    labels, scores = call.get(1, "target"), call.get(0, "input")
    if type(labels) is not FunctionalTensor or _call.is_checked or is_exporting():
        return False
    return labels.dtype in ID_TYPES and isinstance(scores, Tensor) and scores.dim() > 0


def _lower_checked(loss: Callable[..., Any], call: Arguments) -> Any:
    scores, ignored = call.get(0, "input"), call.get(4, "ignore_index", -100)
    classes = scores.shape[min(1, scores.dim() - 1)]
    labels = _check_labels(call.get(1, "target"), classes, ignored, call.function)
    others = {name: each for name, each in call.kwargs.items() if name not in ("input", "target")}
    _call.is_checked = True
    try:
        return loss(scores, labels, *call.args[2:], **others)
    finally:
        _call.is_checked = False


def _check_first(loss: Callable[..., Any]) -> Callable[..., Any]:
    name = loss.__name__

    def checked(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return loss(*args, **kwargs)
        if _is_being_lowered(call := Arguments(name, args, kwargs)):
            return _lower_checked(loss, call)
        return _call_checked(name, loss, args, kwargs)

    return checked


PROBES = [
    Probe(name, "torch.nn.functional", name, ("input", "target"), wrap=_check_first)
    for name in ("cross_entropy", "nll_loss")
]


class CheckIndices(TorchFunctionMode):
    """Checks every function of `consumers`, in the thread that enters it."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        is_wrapped = name in ("cross_entropy", "nll_loss")
        if not torch.compiler.is_compiling() and takes_indices(name) and not is_wrapped:
            return _call_checked(name, function, args, kwargs)
        return function(*args, **kwargs)
