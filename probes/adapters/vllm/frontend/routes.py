"""Gives a failed request's HTTP call a proper end, on whichever route it came.

vLLM's routes each treat finish reason `error` in their own way, and some answer 200 or hang. So the
answer is replaced where all of them pass: at the server's router.
"""

import contextvars
import json
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from tokensan.probes import Call, Probe, blamed_parameters

Message = dict[str, Any]
Handler = Callable[..., Awaitable[Any]]

ATTRIBUTE = "tokensan_call"
_RESPONSES = "vllm.entrypoints.openai.responses.serving"
_NAMED_EVENTS = ("/v1/responses", "/v1/messages")


class HttpCall:
    """One HTTP call, which may make several requests. It ends at the first that fails."""

    def __init__(self, path: str, send: Handler) -> None:
        self.error: Message | None = None
        self._path, self._send = path, send
        self._has_started = self._has_ended = False

    def fail(self, request_id: str, reason: str) -> None:
        blamed = blamed_parameters(reason)
        self.error = self.error or {
            "message": reason,
            "type": "BadRequestError" if blamed else "InternalServerError",
            "param": blamed[0] if blamed else None,
            "code": 400 if blamed else 500,  # clients retry a 500
            "request_id": request_id,
        }

    async def send(self, message: Message) -> None:
        if self.error is not None:
            await self.end(message.get("headers", ()))
            return
        self._has_started = True
        is_body = message["type"] == "http.response.body"
        self._has_ended = is_body and not message.get("more_body")
        await self._send(message)

    async def end(self, headers: Any = ()) -> None:
        """Send the error as the whole answer or, in a stream, as its last event."""
        if self._has_ended or self.error is None:
            return
        self._has_ended, is_named = True, self._path.startswith(_NAMED_EVENTS)
        body = json.dumps(
            {**_event(self.error), "error": self.error} if is_named else {"error": self.error}
        )
        if self._has_started:
            body = (
                f"event: error\ndata: {body}\n\n"
                if is_named
                else f"data: {body}\n\ndata: [DONE]\n\n"
            )
        else:
            kept = [each for each in headers if not each[0].lower().startswith(b"content-")]
            kept.append((b"content-type", b"application/json"))
            start = {"type": "http.response.start", "status": self.error["code"], "headers": kept}
            await self._send(start)
        await self._send({"type": "http.response.body", "body": body.encode()})


def _event(error: Message) -> Message:
    """Return the fields of the Responses API's error event."""
    fields = {"type": "error", "code": str(error["code"]), "sequence_number": -1}
    return fields | {"message": error["message"], "param": error["param"]}


_current: contextvars.ContextVar[HttpCall | None] = contextvars.ContextVar(ATTRIBUTE, default=None)


def guard_router(route: Handler) -> Handler:
    async def probed(self: Any, scope: Message, receive: Handler, send: Handler) -> Any:
        # A program with its own routes around `AsyncLLM` reads the finish reason itself.
        is_vllms = hasattr(getattr(scope.get("app"), "state", None), "openai_serving_models")
        if scope["type"] != "http" or not is_vllms or ATTRIBUTE in scope:
            return await route(self, scope, receive, send)
        call = scope[ATTRIBUTE] = HttpCall(
            scope["path"].removeprefix(scope.get("root_path", "")), send
        )
        token = _current.set(call)
        try:
            await route(self, scope, receive, call.send)
        except Exception:
            if call.error is None:
                raise
        finally:
            _current.reset(token)
        return await call.end()

    return probed


def guard_background(run: Handler) -> Handler:
    async def probed(self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        call = _current.get()  # a task inherits it from the call that started it
        try:
            await run(self, request, *args, **kwargs)
        except Exception:
            if call is None or call.error is None:
                raise
        if call is not None and call.error is not None:
            _mark_failed(self, request.request_id, call.error)

    return probed


def _mark_failed(serving: Any, response_id: str, error: Message) -> None:
    stored = serving.response_store.get(response_id)
    if stored is not None and stored.status != "cancelled":
        stored.status = "failed"
        code = "invalid_prompt" if error["code"] == 400 else "server_error"
        if stored.model_config.get("extra") == "allow":
            stored.error = {"code": code, "message": error["message"]}
    if response_id in serving.event_store:  # wakes the streams that follow it
        events, signal = serving.event_store[response_id]
        event = sys.modules["openai.types.responses"].ResponseErrorEvent
        events.append(event(**_event(error), error=error))
        signal.set()


def note_call(call: Call) -> None:
    """Remember on a request's queue which HTTP call waits for it."""
    setattr(call["self"], ATTRIBUTE, _current.get())


PROBES = [
    Probe("HTTP errors", "starlette.routing", "Router.__call__", wrap=guard_router, optional=True),
    *(
        Probe(
            "background responses",
            _RESPONSES,
            f"OpenAIServingResponses._run_background_request{kind}",
            ("request",),
            wrap=guard_background,
            optional=True,
        )
        for kind in ("", "_stream")
    ),
]
