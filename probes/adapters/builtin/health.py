"""Makes the built-in server's health checks fail while it is broken for everyone."""

import sys
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from tokensan.probes import STOP_REASON_PREFIX, Adapter, Call, Probe
from tokensan.probes.adapters.kit import health

ENDPOINT = "tokensan's health trial"  # no client can give its request this origin
_DRIVER, _ATTRIBUTE = "tokensan.engine.server.driver", "tokensan_health"


class _Health(health.Health):
    def __init__(self, driver: Any) -> None:
        super().__init__()
        self._driver, self._module = driver, sys.modules[_DRIVER]

    def _replicas(self) -> Iterable[int | None]:
        return [None]

    async def _is_paused(self) -> bool:
        return False

    def _has_died(self) -> bool:
        return self._driver.death is not None

    async def _is_failed(self, text: str, request_id: str, replica: int | None) -> bool:
        params = self._module.SamplingParams(temperature=0, max_tokens=1)
        origin = self._module.Origin(request_id, ENDPOINT)
        try:
            stream = await self._driver.submit([text], params, 1, origin)
        except (self._module.QueueFull, sys.modules["tokensan.engine.errors"].RequestError):
            return False  # a refusal says nothing of the model
        return any([_was_failed(output) async for _, output in stream])


def _was_failed(output: Any) -> bool:
    return str(output.stop_reason).startswith(STOP_REASON_PREFIX)


def _start(call: Call) -> None:
    setattr(call["self"], _ATTRIBUTE, _Health(call["self"]))


def _note_outputs(call: Call) -> None:
    check = getattr(call["self"], _ATTRIBUTE)
    for output in call["outputs"]:
        if output.finish_reason != "error":
            if check.is_in_doubt and output.token_ids:
                check.note_success()
        elif _was_failed(output) and not output.request.is_at_fault:
            check.note_failure(output.request.origin.client_id)


def _guard_check(check_health: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
    async def probed(self: Any) -> None:
        await check_health(self)
        check = getattr(self, _ATTRIBUTE)
        await check.try_new_weights()
        if await check.fails():
            raise sys.modules[_DRIVER].EngineDead("every request fails: see the server's log")

    return probed


ADAPTER = Adapter(
    "the built-in server's health",
    [
        Probe("health", _DRIVER, "Driver.__init__", after=_start),
        Probe("outputs", _DRIVER, "Driver._deliver", ("outputs",), before=_note_outputs),
        Probe("health routes", _DRIVER, "Driver.check_health", wrap=_guard_check),
    ],
)
