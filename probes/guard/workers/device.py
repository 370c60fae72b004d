"""The guard's kernels on one device: their choice, their trial at start-up, and their fallback."""

import functools
from typing import Any

import torch

from tokensan.kernels.guard.board import Board
from tokensan.kernels.guard.fallback import FallbackKernels
from tokensan.kernels.guard.interface import GuardKernels
from tokensan.kernels.guard.torch_kernels import TorchKernels
from tokensan.probes.attaching.own_errors import report_own_error
from tokensan.probes.attaching.patching import Coverage, announce
from tokensan.probes.guard.workers.step_state import StepState
from tokensan.tracer.settings import settings

# A captured graph may be replayed after its engine's session is gone, and writes to these.
_on_gpus: list["Device"] = []


class Device:
    def __init__(self, device: torch.device, buffers: int, rows: int) -> None:
        self.board = Board(buffers, rows, pinned=device.type == "cuda")
        self.kernels = _new_kernels(self.board, device)
        self._device = device
        self._cuda_index = device.index if device.type == "cuda" else None
        self._serial = -1  # of the step whose policy and buffer the launches use
        if device.type == "cuda":
            _on_gpus.append(self)

    def enter(self, step: StepState) -> None:
        # A captured `begin` would pin every replay to this step.
        if self._serial != step.serial and not is_capturing(self._device):
            self.kernels.begin(step.repair, step.buffer, step.watched)
            self._serial = step.serial

    def launch(self, step: StepState, check: str, *args: Any, **kwargs: Any) -> Any:
        """Call the method `check` of `GuardKernels`, for `step`."""
        if self._cuda_index is not None and self._cuda_index != torch.cuda.current_device():
            with torch.cuda.device(self._device):  # Triton launches on the current device
                return self.launch(step, check, *args, **kwargs)
        if self._serial != step.serial:
            self.enter(step)
        try:
            return getattr(self.kernels, check)(*args, **kwargs)
        except Exception as error:
            if not self.kernels.capturable or is_capturing(self._device):
                raise
            # The twin repairs alike, so this rank stays in step with the others, only slower.
            report_own_error(f"the Triton kernel {check}", error)
            twin = FallbackKernels(self.kernels)  # type: ignore[arg-type]
            result = getattr(twin, check)(*args, **kwargs)
            self.kernels = twin
            return result

    def warm_up(self, max_sampled_width: int) -> None:
        """Compile every Triton kernel, and hand over to the twin if one misses a known fault."""
        if self.kernels.capturable and (why := _first_failure(self._device, max_sampled_width)):
            self.kernels = FallbackKernels(self.kernels)  # type: ignore[arg-type]
            missing = {"Triton kernels": f"they failed their trial at start-up ({why})"}
            unguarded = "their PyTorch twin takes over: it syncs, and is not part of CUDA graphs"
            announce("the guard's kernels", Coverage([], missing, can_repair=True), [unguarded])


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _new_kernels(board: Board, device: torch.device) -> GuardKernels:
    backend = settings().backend
    if backend == "triton" or (backend == "auto" and device.type == "cuda"):
        try:
            from tokensan.kernels.guard.triton_kernels import TritonKernels

            return TritonKernels(board, device)
        except Exception as error:
            report_own_error("the Triton backend", error)
    return TorchKernels(board)


@functools.cache
def _first_failure(device: torch.device, max_sampled_width: int) -> str | None:
    from tokensan.kernels.guard.trials import failure, trials

    with torch.cuda.device(device if device.type == "cuda" else -1):
        for trial in trials(max_sampled_width):
            if why := failure(trial, device):
                return f"{trial.name}: {why}"
    return None
