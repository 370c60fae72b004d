"""The OpenAI-compatible HTTP front end."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tokensan.engine.errors import EngineDead, QueueFull, RequestError
from tokensan.engine.scheduling.request import Origin, Output
from tokensan.engine.server.bodies import Body, ChatBody, CompletionBody, parse
from tokensan.engine.server.driver import Driver, Stream
from tokensan.engine.server.replies import ChatReply, CompletionReply, Json, error_json

MAX_BODY_BYTES = 2 << 20
_STATUSES = {RequestError: 400, ClientDisconnect: 400, QueueFull: 429, EngineDead: 503}

AnyBody = TypeVar("AnyBody", bound=Body)


class _Failure(HTTPException):
    """A failed request. Clients retry a 500, so one that would fail again is a 400."""

    def __init__(self, output: Output) -> None:
        super().__init__(400 if output.request.is_at_fault else 500, str(output.stop_reason))
        self.request_id = output.request.origin.client_id


def _error_json(error: Exception) -> Json:
    if isinstance(error, HTTPException):
        return error_json(error.status_code, error.detail, getattr(error, "request_id", None))
    return error_json(_STATUSES[type(error)], str(error))


def build_app(driver: Driver) -> FastAPI:
    engine, started = driver.engine, int(time.time())
    name = engine.config.name
    app = FastAPI(openapi_url=None)
    for kind in (HTTPException, *_STATUSES):
        app.add_exception_handler(kind, _refuse)

    @app.get("/health")
    async def health() -> Json:
        await driver.check_health()
        pool = engine.scheduler.pool
        return {
            "requests": driver.num_requests,
            "blocks_in_use": pool.num_blocks - pool.num_free,
            "preemptions": engine.scheduler.num_preemptions,
        }

    @app.get("/v1/models")
    async def models() -> Json:
        model = {"id": name, "object": "model", "created": started, "owned_by": "tokensan"}
        return {"object": "list", "data": [model | {"max_model_len": engine.max_model_len}]}

    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        body = await read(http, CompletionBody)
        return await answer(http, body, body.prompts(), CompletionReply)

    @app.post("/v1/chat/completions")
    async def chat(http: Request) -> Response:
        body = await read(http, ChatBody)
        messages = [message.as_text() for message in body.messages]
        prompt = await asyncio.to_thread(engine.tokenizer.encode_chat, messages)
        return await answer(http, body, [prompt], ChatReply)

    async def read(http: Request, kind: type[AnyBody]) -> AnyBody:
        raw = bytearray()
        async for chunk in http.stream():
            raw += chunk
            if len(raw) > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is over {MAX_BODY_BYTES} bytes")
        body = parse(kind, bytes(raw))
        if body.model not in (None, name):
            raise HTTPException(404, f"there is no model {body.model!r}: this server has {name!r}")
        return body

    async def answer(
        http: Request, body: Body, prompts: Sequence[str | list[int]], kind: type[CompletionReply]
    ) -> Response:
        request_id = http.headers.get("x-request-id") or body.request_id or uuid.uuid4().hex[:16]
        reply = kind(body, request_id, name, engine.tokenizer)
        origin = Origin(reply.id, http.url.path, http.headers.get("traceparent"))
        stream = await driver.submit(
            prompts, body.params(), body.n, origin._replace(streams=body.stream)
        )
        if body.stream:
            return _EventStream(stream, reply)
        watcher = asyncio.create_task(_abort_on_disconnect(http, stream))
        try:
            return JSONResponse(await _whole(stream, reply))
        finally:
            watcher.cancel()
            stream.abort()

    return app


async def _refuse(http: Request, error: Exception) -> Response:
    body = _error_json(error)
    # ASCII, because the message may quote a lone surrogate of the client's.
    return Response(json.dumps(body), body["error"]["code"], media_type="application/json")


async def _abort_on_disconnect(http: Request, stream: Stream) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass
    stream.abort()


async def _sound_outputs(stream: Stream) -> AsyncIterator[tuple[int, Output]]:
    try:
        async for index, output in stream:
            if output.finish_reason == "error":
                raise _Failure(output)
            yield index, output
    except EngineDead as error:
        raise HTTPException(500, str(error)) from None


async def _whole(stream: Stream, reply: CompletionReply) -> Json:
    whole = {index: Output(request) for index, request in enumerate(stream.requests)}
    async for index, output in _sound_outputs(stream):
        whole[index].extend(output)
    return reply.of(whole, stream.requests)


async def _events(stream: Stream, reply: CompletionReply) -> AsyncIterator[str]:
    try:
        async for index, output in _sound_outputs(stream):
            yield f"data: {json.dumps(reply.of({index: output}))}\n\n"
        if reply.body.stream_options.include_usage:
            yield f"data: {json.dumps(reply.of({}, stream.requests))}\n\n"
    except HTTPException as error:
        yield f"data: {json.dumps(_error_json(error))}\n\n"
    yield "data: [DONE]\n\n"


class _EventStream(StreamingResponse):
    """Frees its requests however it ends, even before the first event."""

    def __init__(self, stream: Stream, reply: CompletionReply) -> None:
        super().__init__(_events(stream, reply), media_type="text/event-stream")
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._stream.abort()
