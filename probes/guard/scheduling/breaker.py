"""Stops an engine that gives NaN to everyone: containment must not hide a broken GPU.

A bad prompt is no broken server. So only distinct prompts count, and only while no healthy request
gets through between them.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple

from tokensan.probes.attaching.own_errors import EngineStopped, stop_engine
from tokensan.probes.guard.verdict import Verdict

WINDOW_SECONDS = 60.0


class Progress(NamedTuple):
    """A request that took tokens in the latest step."""

    request_id: str
    output_tokens: int
    is_finished: bool


class Breaker:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.is_due = False
        self.suspects: dict[int, float] = {}  # when each prompt last had NaN, oldest first
        self._furthest = 0  # the highest output position at which one did

    def count(self, verdict: Verdict) -> None:
        if self._limit:
            self._furthest = max(self._furthest if self.suspects else 0, verdict.position or 0)
            self.suspects.pop(verdict.prompt_key, None)
            self.suspects[verdict.prompt_key] = time.monotonic()

    def weigh(self, healthy: Iterable[Progress]) -> None:
        """Forget the suspects if a request has finished, or outlasted them all."""
        if any(each.is_finished or each.output_tokens > self._furthest + 1 for each in healthy):
            self.suspects.clear()
        since = time.monotonic() - WINDOW_SECONDS
        self.suspects = {key: when for key, when in self.suspects.items() if when >= since}
        self.is_due = len(self.suspects) >= self._limit > 0

    def stop(self) -> EngineStopped:
        return stop_engine(
            "breaker",
            f"{self._limit} different prompts had NaN logits within a minute, and no request "
            "got through between them (TOKENSAN_BREAKER)",
        )
