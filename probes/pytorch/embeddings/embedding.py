"""The probe on `torch.embedding`, and so on `F.embedding` and `nn.Embedding`, in any program."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function_variadic

from tokensan.probes.attaching.own_errors import DeliberateStop, report_skipped_probe
from tokensan.probes.guard.crashes import SEEN
from tokensan.probes.guard.workers.step import ID_TYPES, current_step, running
from tokensan.probes.pytorch.checks.calls import calls
from tokensan.probes.pytorch.embeddings import graph_ops, lookups
from tokensan.tracer.settings import settings

_embedding = torch._C._VariableFunctions.embedding
_renorm = functional._no_grad_embedding_renorm_  # type: ignore[attr-defined]


@contextlib.contextmanager
def probed() -> Iterator[None]:
    # TorchScript knows these two by identity, and would otherwise try to compile ours.
    torch.jit._builtins._register_builtin(embedding, "aten::embedding")
    torch.jit._builtins._register_builtin(_safe_renorm, "aten::_no_grad_embedding_renorm_")
    vars(torch)["embedding"], vars(functional)["_no_grad_embedding_renorm_"] = (
        embedding,
        _safe_renorm,
    )
    yield
    vars(torch)["embedding"], vars(functional)["_no_grad_embedding_renorm_"] = _embedding, _renorm


def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if is_dynamo_compiling():
        # Dynamo keeps this call whole; it comes back here when the graph is lowered or run.
        padding = None if padding_idx < 0 else padding_idx
        return functional.embedding(indices, weight, padding, None, 2.0, scale_grad_by_freq, sparse)
    if has_torch_function_variadic(weight, indices):
        # Overrides compare the function that they are given with `torch.embedding`.
        arguments = (weight, indices, padding_idx, scale_grad_by_freq, sparse)
        return handle_torch_function(embedding, arguments[:2], *arguments)
    if type(indices) is Tensor and indices.is_cpu and not _must_look_first():
        try:  # The CPU kernel checks the range itself, so a clean call needs no second look.
            return _embedding(weight, indices, padding_idx, scale_grad_by_freq, sparse)
        except (IndexError, RuntimeError) as error:
            if (safe := _checked_after(error, weight, indices)) is indices:
                raise
    else:
        safe = _checked(weight, indices)
    try:
        return _embedding(weight, safe, padding_idx, scale_grad_by_freq, sparse)
    except (IndexError, RuntimeError) as error:
        calls().join_passed_on(error)
        raise


# Pickles and generated graph code refer to it by name, and must load without tokensan.
embedding.__module__ = "torch"


def is_readable(ids: Tensor) -> bool:
    """Return whether `ids` is a dense integer tensor with values, on a CPU or a GPU."""
    return (
        type(ids).__torch_dispatch__ is Tensor.__torch_dispatch__
        and _fits(ids)
        and not is_exporting()
    )


def _must_look_first() -> bool:
    step = current_step() if running else None
    return settings().backend == "triton" or (step is not None and step.watched)


def _checked(weight: Tensor, ids: Any) -> Any:
    """Return safe ids: `ids` itself if they are clean, or of a kind that is left to PyTorch."""
    try:
        return _route(weight, ids)
    except DeliberateStop:
        raise
    except Exception as error:
        report_skipped_probe(lookups.FUNCTION, error)
        return ids


def _checked_after(error: Exception, weight: Tensor, ids: Tensor) -> Any:
    """Return ids to try again with, or `ids` itself if PyTorch's `error` is to stand."""
    lookups.enclosing.raised = error
    try:
        safe = _checked(weight, ids)
    finally:
        lookups.enclosing.raised = None
    return ids if vars(error).get(SEEN) else safe


def _route(weight: Tensor, ids: Any) -> Any:
    if not (isinstance(weight, Tensor) and isinstance(ids, Tensor)) or lookups.enclosing.checked:
        return ids
    if is_exporting() or weight.dim() != 2 or weight.is_meta or not _fits(ids):
        return ids
    rows = weight.shape[0]
    if type(rows) is int and rows == 0:
        return ids  # no id is valid, so none could stand in
    if hasattr(ids, "device_mesh"):
        return _checked_dtensor(weight, ids)
    if isinstance(ids, FunctionalTensor):  # torch.compile is lowering a graph
        if _inside_checking_layer():
            return ids
        return graph_ops.check_table(ids, rows, weight.detach() if _is_input(weight) else None)
    if not is_readable(ids) or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
        return ids
    if torch._C._are_functorch_transforms_active():  # the operator unwraps batched ids
        return graph_ops.check_table(ids, rows, None)
    with torch._C._DisableTorchDispatch():  # a tracer or a counter of operators must not see ours
        return lookups.check_table(ids, rows, weight)


def _checked_dtensor(weight: Tensor, ids: Any) -> Any:
    """Check against the whole table: a sharded one would answer a bad id with zeros."""
    local = ids.to_local()
    safe = _checked(weight, local)
    if safe is local:
        return ids
    layout = {"shape": ids.shape, "stride": ids.stride()}
    return type(ids).from_local(safe, ids.device_mesh, ids.placements, run_check=False, **layout)


def _fits(ids: Tensor) -> bool:
    dense = ids.layout is torch.strided and not ids.is_nested
    return dense and ids.dtype in ID_TYPES and (ids.is_cuda or ids.is_cpu)


def is_exporting() -> bool:
    """Return whether a graph is being exported or traced, to run where tokensan may not be."""
    return torch._C._is_tracing() or getattr(torch.compiler, "_is_exporting_flag", False)


def _inside_checking_layer() -> bool:
    stack = torch.fx.traceback.get_current_meta().get("stack_trace") or ""
    return "in guard_lookup" in stack


def _is_input(weight: Tensor) -> bool:
    """Return whether the table is an input of the graph that is being compiled.

    The operator takes it only to name it at a fault, which is not worth computing one whole.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode = get_proxy_mode()
    if mode is None or type(weight) is not FunctionalTensor:
        return False
    slot = get_proxy_slot(torch._from_functional_tensor(weight.elem), mode.tracer, None)
    return slot is not None and slot.proxy.node.op == "placeholder"


def _safe_renorm(weight: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> Any:
    """Explain an id that `max_norm` refuses, or clamp it and leave it to the lookup to come."""
    if is_exporting() or not _fits(ids) or weight.shape[0] == 0:
        return _renorm(weight, ids, max_norm, norm_type)
    if isinstance(ids, FunctionalTensor):  # the policy is not known until the graph runs
        return _renorm(weight, graph_ops.check_renorm(ids, weight.shape[0]), max_norm, norm_type)
    if lookups.is_renorm_clamped(ids) or not is_readable(ids):
        return _renorm(weight, ids.clamp(0, weight.shape[0] - 1), max_norm, norm_type)
    try:
        return _renorm(weight, ids, max_norm, norm_type)
    except (IndexError, RuntimeError) as error:
        _checked_after(error, weight, ids)
        raise
