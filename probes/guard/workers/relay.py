"""Collects verdicts on a rank whose output nobody waits for."""

import queue
import threading
from collections.abc import Callable
from typing import Any

import torch

from tokensan.probes.attaching.own_errors import report_own_error
from tokensan.probes.guard import side_channel
from tokensan.probes.guard.verdict import Verdict
from tokensan.probes.guard.workers.step import Step

# A step, whether only its forward pass has been launched, and the event that follows the launches.
_Job = tuple[Step, bool, Any]


class Relay:
    """On the device path a thread does the waiting, so that the rank's own loop never syncs."""

    def __init__(
        self,
        address: str,
        device: torch.device,
        collect: Callable[..., list[Verdict]],
        *,
        is_late: bool,
    ) -> None:
        self._address = address
        self._collect = collect
        self._device = device
        self._steps: queue.SimpleQueue[_Job] | None = None
        if is_late:
            self._steps = queue.SimpleQueue()
            threading.Thread(
                target=self._serve, args=(self._steps,), name="tokensan-relay", daemon=True
            ).start()

    def send_when_done(self, step: Step, *, forward_only: bool) -> None:
        """Send the verdicts of what `step` has launched so far."""
        if self._steps is None:
            self._send(step, forward_only)
            return
        done = None
        if self._device.type == "cuda":
            done = torch.cuda.Event(blocking=True)
            done.record()
        self._steps.put((step, forward_only, done))

    def _serve(self, steps: "queue.SimpleQueue[_Job]") -> None:
        if self._device.type == "cuda":
            # A new thread starts on GPU 0, where its first wait would open a CUDA context.
            torch.cuda.set_device(self._device)
        while True:
            step, forward_only, done = steps.get()
            try:
                if done is not None:
                    done.synchronize()
                self._send(step, forward_only)
            except Exception as error:
                report_own_error("the relay of a rank's verdicts", error)

    def _send(self, step: Step, forward_only: bool) -> None:
        if verdicts := self._collect(step, forward_only=forward_only):
            side_channel.send(self._address, verdicts)
