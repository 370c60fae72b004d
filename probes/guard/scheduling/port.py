"""What the guard asks of an engine's scheduler."""

import sys
from collections.abc import Iterable
from typing import Any, Protocol

from tokensan.probes.attaching.own_errors import contained
from tokensan.probes.guard.verdict import Verdict


class Scheduler(Protocol):
    """A subclass needs only the first two methods."""

    def is_running(self, request_id: str) -> bool: ...

    def fail(self, request_id: str, reason: str) -> None:
        """End the request with finish reason `error`, and give it none of this step's tokens."""

    def delivered(self, request_id: str) -> int:
        """Return how many of this step's tokens the request took."""
        return sys.maxsize

    def evict(self, request_id: str) -> None:
        """Take its blocks out of the prefix cache, also those that this step goes on to add."""
        return

    def progress(self) -> Iterable[tuple[str, int, bool]]:
        """Return (id, output tokens so far, finished) for each request that this step served.

        The breaker asks, and only while it suspects that the server is broken.
        """
        return ()


class NanScheduler(Scheduler, Protocol):
    """A scheduler that can also repair what a NaN leaves. It may lack any of these methods."""

    def examine(self, request_id: str, verdict: Verdict) -> bool:
        """Begin the search for a NaN's origin. Return whether it needs further steps."""
        return False

    def is_examining(self) -> bool:
        """Return whether such a search is under way. The breaker waits for it."""
        return False

    def scrub(self, request_id: str) -> None:
        """Zero the request's blocks before another request gets them."""
        return

    def retry(self, request_id: str) -> int | None:
        """Preempt the request, and discard its rows in flight. Return their last step's number."""
        return None

    def shares_poison(self, request_id: str) -> bool:
        """Return whether it holds a block that `scrub` was asked to zero for another request."""
        return False


def ask(scheduler: Scheduler, method: str, *arguments: Any, default: Any = None) -> Any:
    """Call the scheduler. Its error must not keep this request, or others, from being failed."""
    call = contained(
        f"the scheduler's {method}", lambda: getattr(scheduler, method)(*arguments), default
    )
    return call()


def offer(scheduler: Scheduler, method: str, *arguments: Any) -> Any:
    """Call a method that the scheduler need not have."""
    return ask(scheduler, method, *arguments) if hasattr(scheduler, method) else None


def is_running(scheduler: Scheduler, request_id: str) -> bool:
    return bool(ask(scheduler, "is_running", request_id, default=True))
