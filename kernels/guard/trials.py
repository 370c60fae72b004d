"""A known fault for each variant of the guard's Triton kernels, on scratch tensors.

Running them all compiles every variant, and shows that its findings reach the host and equal those
of the PyTorch twin. A server does so as it starts, and `tokensan doctor --self-test` on request.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tokensan.kernels.guard.board import PLACEHOLDER, Board, Finding, Repair
from tokensan.kernels.guard.interface import GuardKernels, Pass, Rows, Sampled
from tokensan.kernels.guard.torch_kernels import TorchKernels
from tokensan.kernels.guard.triton_kernels import (
    LOGITS_BLOCK,
    SAMPLED_BLOCK,
    TritonKernels,
    sampled_block,
)

_BOUND = 10
_BUFFER, _SITE, _ROWS = 1, 2, 3

# Given a trial's launches, has them run on the device, after `begin` has set the repair.
Runner = Callable[[Callable[[], None], Callable[[], None]], None]


class Trial(NamedTuple):
    name: str
    tensors: tuple[Tensor, ...]  # on the host: two requests, of which the second has the fault
    launch: Callable[..., Tensor | None]  # takes the kernels, then the tensors


class _Result(NamedTuple):
    ids: list[list[int]]
    findings: list[Finding]


def trials(max_sampled_width: int = 1) -> Iterator[Trial]:
    for dtype in (torch.int32, torch.int64):
        ends, kind = _ints([2, 5]), _name(dtype)
        flat = _ints([1, 2, 3, _BOUND, -7], dtype)
        yield Trial(f"check_ids, {kind}", (flat, ends, _ints([1, 3])), _check_inputs)
        yield Trial(f"check_lookup, {kind}", (flat, ends, flat * 0), _check_lookup)
        width = SAMPLED_BLOCK
        while width <= sampled_block(max_sampled_width):
            rows = _ints([[1] * width, [2, _BOUND] + [3] * (width - 2)], dtype)
            tensors = (rows, _ints([width] * 2), _ints([0, 0]))
            yield Trial(f"check_sampled, {kind}, {width} wide", tensors, _check_sampled)
            width *= 2
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for shape, width in (("aligned", LOGITS_BLOCK + 16), ("unaligned", LOGITS_BLOCK + 3)):
            logits = torch.zeros(2, width, dtype=dtype, device="cpu")
            logits[0, 0], logits[1, -1] = -math.inf, math.nan
            tensors = (logits, _ints([[1], [1]]), _ints([1, 2]))
            yield Trial(f"scan_logits, {_name(dtype)}, {shape}", tensors, _scan_logits)
        states = torch.zeros(5, 3, dtype=dtype, device="cpu")
        states[-1, -1] = -math.inf
        name = f"check_hidden_states, {_name(dtype)}"
        yield Trial(name, (states, _ints([2, 5])), _check_hidden_states)


def run_eagerly(launch: Callable[[], None], begin: Callable[[], None]) -> None:
    begin()
    launch()


def failure(
    trial: Trial, device: torch.device, repair: Repair = Repair.REPLACE, run: Runner = run_eagerly
) -> str | None:
    """Run `trial` on `device`, and return how it went wrong, if it did. This syncs."""
    host = torch.device("cpu")
    expected = _result(trial, TorchKernels(Board(2, _ROWS, False)), host, repair, run_eagerly)
    try:
        kernels = TritonKernels(Board(2, _ROWS, pinned=device.type == "cuda"), device)
        found = _result(trial, kernels, device, repair, run)
    except Exception as error:
        return summary(error)
    if not found.findings:
        return "its finding did not reach the host"
    if found.findings != expected.findings:
        return "its finding differs from the PyTorch twin's"
    return None if found.ids == expected.ids else "its repair differs from the PyTorch twin's"


def summary(error: Exception) -> str:
    """Return an error in one line. Triton ends a message with the reason; CUDA starts with it."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0 if isinstance(error, RuntimeError) else -1]}"


def _result(
    trial: Trial, kernels: GuardKernels, device: torch.device, repair: Repair, run: Runner
) -> _Result:
    tensors = [each.to(device, copy=True) for each in trial.tensors]

    def launch() -> None:
        if (safe := trial.launch(kernels, *tensors)) is not None:
            tensors.append(safe)

    run(launch, lambda: kernels.begin(repair, _BUFFER))
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    board = kernels.board
    return _Result(
        [each.tolist() for each in tensors if not each.is_floating_point()],
        [each for site in board.dirty_sites(_BUFFER) for each in board.take(_BUFFER, site)],
    )


def _check_inputs(kernels: GuardKernels, ids: Tensor, ends: Tensor, logit_ends: Tensor) -> None:
    rows = Rows(ends, logit_ends=logit_ends, no_draft=PLACEHOLDER, sequence_lengths=ends)
    kernels.check_ids(_SITE, ids, _BOUND, rows)


def _check_lookup(kernels: GuardKernels, ids: Tensor, ends: Tensor, clean: Tensor) -> Tensor:
    kernels.check_ids(0, clean, _BOUND, Rows(ends), layout_role=Pass.TARGET)
    return kernels.check_lookup(_SITE, ids, _BOUND, owned=True)[0]


def _check_sampled(kernels: GuardKernels, ids: Tensor, counts: Tensor, rejected: Tensor) -> None:
    kernels.check_sampled(_SITE, ids, _BOUND, Sampled(counts, rejected))


def _scan_logits(kernels: GuardKernels, logits: Tensor, ids: Tensor, logit_ends: Tensor) -> Tensor:
    kernels.scan_logits(logits, last=False, repair=True)
    kernels.check_sampled(_SITE, ids, _BOUND, Sampled(logit_ends=logit_ends))
    return logits.view(torch.uint8)[:, -1]  # a byte of the NaN, if that is still there


def _check_hidden_states(kernels: GuardKernels, states: Tensor, ends: Tensor) -> None:
    kernels.check_hidden_states(_SITE, states, ends)


def _ints(values: list[int] | list[list[int]], dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
