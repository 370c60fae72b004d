"""Decides whether a server is broken for everyone, so that `/health` can fail.

Clients choose their prompts, so their failures prove nothing. After one, the front end sends two
short prompts of its own to each replica. The server is broken if the guard has to fail them all.
"""

import abc
import asyncio
import contextvars
import itertools
import secrets
import time
from collections.abc import Iterable

from tokensan.probes.attaching.own_errors import dispensable
from tokensan.probes.guard.scheduling.health import announce_health, when_weights_broke
from tokensan.tracer.policies import Policy
from tokensan.tracer.write.switch import current_policy

PROMPTS = ("Hello", "1 2 3")
ID_PREFIX = "tokensan-health-"
_SECONDS_BETWEEN_TRIALS = 1.0
_SECONDS_TO_WAIT = 0.8  # for a trial, in a call of `/health`. Kubernetes allows it one second
_SECONDS_FOR_NEW_WEIGHTS = 30.0  # once: a probe that times out does less harm than a false 200


class Health(abc.ABC):
    """A subclass says how its engine is sent a prompt."""

    def __init__(self) -> None:
        self.is_in_doubt = False  # a request has failed, and none has got through since
        self.is_broken = False
        self._prefix = ID_PREFIX + secrets.token_hex(8)
        self._trial: asyncio.Task[None] | None = None
        self._next_trial = 0.0
        self._weights_broke_at: int | None = None

    def note_failure(self, request_id: str) -> None:
        """Note that the guard has failed a request, and not for the request's own parameters."""
        if not request_id.startswith(self._prefix):
            self.is_in_doubt = True
            self._start_trial()

    def note_success(self) -> None:
        self._conclude(is_broken=False)

    async def try_new_weights(self) -> None:
        """Begin a trial if weights were found broken, so that no client has to fail first."""
        broke_at = when_weights_broke()
        # Only `drop` fails requests, and under `assert` a trial would stop the engine.
        if broke_at not in (None, self._weights_broke_at) and current_policy() is Policy.DROP:
            self._weights_broke_at, self.is_in_doubt = broke_at, True
            await asyncio.wait([self._start_trial()], timeout=_SECONDS_FOR_NEW_WEIGHTS)

    async def fails(self) -> bool:
        if self.is_in_doubt:
            await asyncio.wait([self._start_trial()], timeout=_SECONDS_TO_WAIT)
        return self.is_broken

    @abc.abstractmethod
    async def _is_failed(self, text: str, request_id: str, replica: int | None) -> bool:
        """Send a prompt, and return whether the guard failed it."""

    @abc.abstractmethod
    def _replicas(self) -> Iterable[int | None]:
        """Return the data-parallel ranks that this front end sends requests to."""

    @abc.abstractmethod
    async def _is_paused(self) -> bool:
        """Return whether the engine must not be sent a prompt now."""

    def _has_died(self) -> bool:
        return False

    def _start_trial(self) -> asyncio.Task[None]:
        if self._trial is None or self._trial.done():
            # In no HTTP call's context, or that call would be given the trial's error.
            self._trial = contextvars.Context().run(asyncio.create_task, self._try_prompts())
        return self._trial

    async def _try_prompts(self) -> None:
        await asyncio.sleep(self._next_trial - time.monotonic())
        with dispensable("the trial of the server's health"):
            try:
                await self._judge()
            except Exception:
                if not self._has_died():
                    raise
        self._next_trial = time.monotonic() + _SECONDS_BETWEEN_TRIALS

    async def _judge(self) -> None:
        for replica, text in itertools.product(self._replicas(), PROMPTS):
            if not self.is_in_doubt or await self._is_paused():
                return
            request_id = f"{self._prefix}-{secrets.token_hex(4)}"
            if not await self._is_failed(text, request_id, replica):
                self._conclude(is_broken=False)
        self._conclude(is_broken=self.is_in_doubt)

    def _conclude(self, *, is_broken: bool) -> None:
        if is_broken != self.is_broken:
            announce_health(is_healthy=not is_broken)
        self.is_broken = self.is_in_doubt = is_broken
