"""Keeps the hidden requests that are under way, and ends them when a control message must pass."""

import secrets
from collections.abc import Callable
from typing import Any

from tokensan.probes.adapters.sglang import hidden_requests

INTERRUPTED = "the server was paused, flushed or reconfigured before the request's recomputation"
NEW_WEIGHTS = "the weights were changed or released before the request was computed again"
_ABORTED = "SGLang aborted the request's recomputation"

# The starts of the class names of SGLang's control messages.
_UPDATES_WEIGHTS = (
    *("UpdateWeightFrom", "UpdateWeightsFrom", "BeginWeightUpdate", "EndWeightUpdate"),
    "PluginWeightUpdate",
)
_CHANGES_WEIGHTS = ("ReleaseMemory", "Checkpoint", "UnloadLoRA", *_UPDATES_WEIGHTS)
_NEEDS_IDLENESS = (
    *("FlushCache", "PauseGeneration", "AttachHiCache", "DetachHiCache", "UpdateCacheLinker"),
    *("PdRoleSwitch", "ScaleElasticEP", *_CHANGES_WEIGHTS),
)


class Recomputations:
    def __init__(self, scheduler: Any, on_every_rank: Callable[[Any], list[Any]]) -> None:
        # For each that is still wanted, what is told why it ends early.
        self.running: dict[Any, Callable[[Any, str], None]] = {}
        self.held: list[Any] = []  # messages that wait for a hidden request's step to end
        self.last_step_of_old_weights = -1
        self.before_weight_update: Callable[[], None] | None = None
        self._scheduler, self._on_every_rank = scheduler, on_every_rank

    def add(self, req: Any, length: int, give_up: Callable[[Any, str], None]) -> Any:
        """Queue and return a hidden request with the first `length` tokens of `req`."""
        name = f"tokensan-recomputation-{self._on_every_rank(secrets.token_hex(8))[0]}"
        hidden = hidden_requests.queue(self._scheduler, req, length, name)
        self.running[hidden] = give_up
        return hidden

    def make_way(self, messages: list[Any]) -> list[Any]:
        """Return the messages to dispatch now. One that needs an idle server ends them all.

        It and those behind it then wait for a pass or two, until no step holds a hidden request.
        """
        messages, self.held = [*self.held, *messages], []
        for req in [each for each in self.running if each.finished() or each.owner_list is None]:
            self._end(req, _ABORTED)
        for req in hidden_requests.waiting(self._scheduler):
            if req not in self.running:  # retracted when its work was done
                hidden_requests.end(self._scheduler, req)
        for index, message in enumerate(messages):
            if (kind := type(message).__name__).startswith(_NEEDS_IDLENESS):
                if changes_weights := kind.startswith(_CHANGES_WEIGHTS):
                    self.last_step_of_old_weights = self._scheduler.forward_ct
                if self.before_weight_update and kind.startswith(_UPDATES_WEIGHTS):
                    self.before_weight_update()
                for req in [*self.running]:
                    self._end(req, NEW_WEIGHTS if changes_weights else INTERRUPTED)
                if hidden_requests.are_in_a_batch(self._scheduler):
                    self.held = messages[index:]
                    return messages[:index]
        return messages

    def _end(self, req: Any, why: str) -> None:
        self.running.pop(req)(req, why)
        hidden_requests.end(self._scheduler, req)
