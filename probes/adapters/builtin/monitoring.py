"""Records the built-in engine's setup, and starts its heartbeat. It listens to no step."""

import sys
from types import ModuleType
from typing import Any

from tokensan.probes import Adapter, contained
from tokensan.tracer.write.heartbeat import Progress, start_heartbeat
from tokensan.tracer.write.server_facts import ServerFacts, record_server

_HOOKS = "tokensan.engine.hooks"  # the scheduler's module imports it


def _monitor(engine: Any) -> None:
    config, dtype = engine.config, str(engine.model.dtype)
    facts = ServerFacts(
        engine="builtin",
        checkpoint=config.model,
        dtype=dtype,
        kv_dtype=dtype,
        eager=True,
        async_scheduling=config.async_scheduling,
        drafter=config.method,
        draft_checkpoint=config.draft_model,
        draft_tokens=config.num_drafts or None,
    )
    record_server(facts)
    start_heartbeat("builtin", engine.scheduler, _read)


def _read(scheduler: Any) -> Progress:
    return Progress(bool(scheduler.requests), {scheduler._steps})


_new_listener = contained("the start of the built-in engine", _monitor)


class _Monitoring(Adapter):
    def __call__(self, module: ModuleType | None = None) -> None:
        if not self._is_attached:
            self.attach()
            sys.modules[_HOOKS].register(_new_listener)

    def detach(self) -> None:
        if self._is_attached:
            sys.modules[_HOOKS].unregister(_new_listener)
        super().detach()


ADAPTER = _Monitoring("the built-in engine's monitoring", [])
