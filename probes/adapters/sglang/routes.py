"""Tells a failed request's caller, on the routes where SGLang would say something else."""

import json
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from typing import Any

from tokensan.probes import STOP_REASON_PREFIX, Call, Probe

_FAILURE = "tokensan_failure"
_Handler = Callable[..., Awaitable[Any]]


def _note_failure(call: Call) -> None:
    message = str(call["out"]["meta_info"]["finish_reason"].get("message"))
    if message.startswith(STOP_REASON_PREFIX):
        setattr(call["state"].obj, _FAILURE, message)


def _as_ollama_does(respond: _Handler) -> _Handler:
    """Ollama's clients look for an `error`, in a reply or in a line of a stream."""

    async def probed(self: Any, gen_request: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            response = await respond(self, gen_request, *args, **kwargs)
        except Exception as error:
            if not hasattr(gen_request, _FAILURE):
                raise
            status = getattr(error, "status_code", HTTPStatus.BAD_REQUEST)
            body = {"error": getattr(gen_request, _FAILURE)}
            return sys.modules["fastapi.responses"].JSONResponse(body, status)
        if hasattr(response, "body_iterator"):
            response.body_iterator = _with_error(response.body_iterator, gen_request)
        return response

    return probed


async def _with_error(lines: AsyncIterator[bytes], request: Any) -> AsyncIterator[bytes]:
    async for line in lines:
        message = getattr(request, _FAILURE, None)
        yield line if message is None else json.dumps({"error": message}).encode() + b"\n"


def _keep_status(call: Call) -> None:
    """`/v1/responses` makes a 400 of the text of any exception."""
    status, _, message = str(call["message"]).partition(": ")
    if status == "500" and message.startswith(STOP_REASON_PREFIX):
        call["message"], call["err_type"], call["status_code"] = message, "server_error", 500


def _keep_message(call: Call) -> None:
    """`/v1/messages` hides the text of a 500, which may be a traceback. Ours names the request."""
    if str(call["message"]).startswith(STOP_REASON_PREFIX):
        call.result = call["message"]


_ROUTES = "sglang.srt.entrypoints"

# fmt: off
PROBES = [
    Probe("failed requests", "sglang.srt.managers.tokenizer_manager",
          "TokenizerManager._handle_abort_finish_reason", ("out", "state"),
          before=_note_failure, optional=True),
    *(Probe("Ollama's routes", f"{_ROUTES}.ollama.serving", f"OllamaServing._{how}_{what}_response",
            ("gen_request",), wrap=_as_ollama_does, optional=True)
      for how in ("generate", "stream") for what in ("chat", "generate")),
    Probe("/v1/responses", f"{_ROUTES}.openai.serving_responses",
          "OpenAIServingResponses.create_error_response", ("message", "err_type", "status_code"),
          before=_keep_status, optional=True),
    Probe("/v1/messages", f"{_ROUTES}.anthropic.serving", "_scrub_error_message", ("message",),
          after=_keep_message, optional=True),
]
# fmt: on
