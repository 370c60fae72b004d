"""The PyTorch twin, taking over from Triton kernels that have failed to launch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch import Tensor

from tokensan.kernels.guard.board import Health, Repair
from tokensan.kernels.guard.interface import Rows
from tokensan.kernels.guard.torch_kernels import TorchKernels, row_ends

if TYPE_CHECKING:
    from tokensan.kernels.guard.triton_kernels import TritonKernels

_PEAKS: dict[int, float] = {
    Health.ALL_MASKED: -math.inf,
    Health.HEALTHY: 0.0,
    Health.INFINITE: math.inf,
    Health.NAN: math.nan,
}


class FallbackKernels(TorchKernels):
    """Lookups that were captured earlier go on being replayed. So the Triton kernels' tensors are
    kept alive and up to date, and findings may still come late."""

    late = True

    def __init__(self, failed: TritonKernels) -> None:
        """Continue in the middle of a step, with what `failed` knows of it."""
        super().__init__(failed.board)
        self._failed = failed
        self._repair, self._watched, self._buffer = failed.mode
        self._layout, self._role = failed.read_layout()
        self._verified_peaks, self._last_peaks, self._model_peaks = (
            [_PEAKS[health] for health in scan] for scan in failed.read_health()
        )

    def begin(self, repair: Repair, buffer: int, watched: bool = False) -> None:
        super().begin(repair, buffer, watched)
        self._failed.begin(repair, buffer, watched)

    def begin_drafter(self, requests: int) -> None:
        super().begin_drafter(requests)
        self._failed.begin_drafter(requests)

    def check_ids(
        self,
        site: int,
        ids: Tensor,
        bound: int,
        rows: Rows,
        *,
        repair: bool = True,
        layout_role: int | None = None,
    ) -> bool:
        if layout_role is not None:
            self._failed.write_layout(row_ends(ids, rows), layout_role)
        return super().check_ids(site, ids, bound, rows, repair=repair, layout_role=layout_role)
