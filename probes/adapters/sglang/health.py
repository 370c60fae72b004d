"""Makes `/health` and `/health_generate` fail while the server is broken for everyone."""

import sys
import weakref
from collections.abc import Awaitable, Callable, Iterable
from http import HTTPStatus
from typing import Any

from tokensan.probes import STOP_REASON_PREFIX, Call, Probe, blamed_parameters
from tokensan.probes.adapters.kit import health
from tokensan.probes.adapters.sglang.kv import srt

_ATTRIBUTE = "tokensan_health"
_PROMPTS = {text: [*text.encode()] for text in health.PROMPTS}  # a server may have no tokenizer


def is_a_health_check(req: Any) -> bool:
    """Return whether a request is ours or SGLang's. With our id, only our prompts count."""
    if req.rid.startswith(health.ID_PREFIX):
        return list(req.origin_input_ids) in _PROMPTS.values()
    return bool(srt("managers.utils").is_health_check_generate_req(req))


class Health(health.Health):
    def __init__(self, manager: Any) -> None:
        super().__init__()
        self.released: set[str] = set()  # the kinds of memory that the server has given up
        self._manager = weakref.proxy(manager)

    async def _is_failed(self, text: str, request_id: str, replica: int | None) -> bool:
        manager, inputs = self._manager, srt("managers.io_struct")
        kind = inputs.GenerateReqInput if manager.is_generation else inputs.EmbeddingReqInput
        request = kind(
            rid=request_id,
            input_ids=[*_PROMPTS[text]],
            sampling_params={"max_new_tokens": 1, "temperature": 0.0},
            log_metrics=False,
            **({} if replica is None else {"routed_dp_rank": replica}),
        )
        try:
            async for _ in manager.generate_request(request):
                pass
        except ValueError:  # SGLang's way to say 400
            return False
        except sys.modules["fastapi"].HTTPException as error:
            return str(error.detail).startswith(STOP_REASON_PREFIX)
        return False

    def _replicas(self) -> Iterable[int | None]:
        count = self._manager.elastic_worker_count
        if not self._manager.is_generation:  # an embedding cannot ask for a replica
            return [None] * count
        return range(count) if count > 1 else [None]

    async def _is_paused(self) -> bool:
        return bool(self.released or self._manager.is_pause or self._manager.gracefully_exit)


def _start(call: Call) -> None:
    manager = call["global_state"].tokenizer_manager
    setattr(manager, _ATTRIBUTE, check := Health(manager))
    server = srt("entrypoints.http_server")
    for route in server.app.routes:
        if getattr(route, "endpoint", None) is server.health_generate:
            route.app = _guarded(route.app, check)


def _guarded(app: Callable[..., Awaitable[None]], check: Health) -> Callable[..., Awaitable[None]]:
    async def probed(*connection: Any) -> None:
        unavailable = sys.modules["fastapi"].Response(status_code=HTTPStatus.SERVICE_UNAVAILABLE)
        await (unavailable if await check.fails() else app)(*connection)

    return probed


def _with_health(note: Callable[[Health, Call], None]) -> Callable[[Call], None]:
    def hook(call: Call) -> None:
        if (check := getattr(call["self"], _ATTRIBUTE, None)) is not None:
            note(check, call)

    return hook


@_with_health
def _note_abort(check: Health, call: Call) -> None:
    reason = str((call["recv_obj"].finished_reason or {}).get("message"))
    if reason.startswith(STOP_REASON_PREFIX) and not blamed_parameters(reason):
        check.note_failure(call["recv_obj"].rid)


@_with_health
def _note_outputs(check: Health, call: Call) -> None:
    reasons = call["recv_obj"].finished_reasons
    if check.is_in_doubt and any(each is None or each["type"] != "abort" for each in reasons):
        check.note_success()


def _kinds_of_memory(request: Any) -> set[str]:
    return set(request.tags or srt("constants").GPU_MEMORY_ALL_TYPES)


def _note_release(release: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    async def probed(self: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
        released: set[str] = getattr(getattr(self, _ATTRIBUTE, None), "released", set())
        released |= (new := _kinds_of_memory(obj) - released)
        try:
            return await release(self, obj, *args, **kwargs)
        except RuntimeError:  # a server that is not idle refuses
            released -= new
            raise

    return probed


@_with_health
def _note_resumption(check: Health, call: Call) -> None:
    check.released -= _kinds_of_memory(call["obj"])


_MANAGER = "sglang.srt.managers.tokenizer_manager"

# fmt: off
PROBES = [
    Probe("health", "sglang.srt.entrypoints.http_server", "set_global_state", ("global_state",),
          after=_start, needs=("app", "health_generate"), optional=True),
    Probe("health: failures", _MANAGER, "TokenizerManager._handle_abort_req", ("recv_obj",),
          before=_note_abort, optional=True),
    Probe("health: outputs", _MANAGER, "TokenizerManager._handle_batch_output", ("recv_obj",),
          before=_note_outputs, optional=True),
    Probe("health: released memory", _MANAGER, "TokenizerManager.release_memory_occupation",
          ("obj",), wrap=_note_release, optional=True),
    Probe("health: resumed memory", _MANAGER, "TokenizerManager.resume_memory_occupation",
          ("obj",), before=_note_resumption, optional=True),
]
# fmt: on
