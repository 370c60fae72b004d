"""Checks indices before a GPU kernel gets them: after a device-side assert, nothing can be read.

Each check syncs. A loss is computed once a step, so it is always checked. Everything else is
checked only with `TOKENSAN_CHECK_INDICES=1`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tokensan.probes.attaching.patching import Probe
from tokensan.probes.errors import contained
from tokensan.probes.guard.device import is_capturing
from tokensan.probes.guard.step import current_step
from tokensan.probes.programs.consumers import takes_indices
from tokensan.probes.programs.failing_call import culprit_in
from tokensan.probes.programs.recording import record_row, record_use
from tokensan.probes.programs.stack import current_stack
from tokensan.tracer.settings import settings


def _check(function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if (
        current_step() or not tensors or not _is_on_a_gpu(tensors)
    ):  # an engine's steps must not sync
        return
    if (culprit := culprit_in(function, args, kwargs)) is None:
        return
    if culprit.use is not None:
        error = record_use(culprit.use, culprit.flat, current_stack())
    else:
        row, peak = culprit.row or (0, 0.0)
        error = record_row(row, peak, current_stack())
    if error is not None:
        raise error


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


def _check_first(loss: Callable[..., Any]) -> Callable[..., Any]:
    name = loss.__name__

    def checked(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            check(name, args, kwargs)
        return loss(*args, **kwargs)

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
            check(name, args, kwargs)
        return function(*args, **kwargs)
