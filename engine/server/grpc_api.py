"""vLLM's gRPC service: Generate, Abort and HealthCheck."""

import uuid
from collections.abc import AsyncIterator
from typing import Any

import grpc
from smg_grpc_proto import vllm_engine_pb2 as messages
from smg_grpc_proto import vllm_engine_pb2_grpc as service

from tokensan.engine.errors import ConfigError, EngineDead, QueueFull, RequestError
from tokensan.engine.sampling.params import SamplingParams
from tokensan.engine.scheduling.request import Origin, Output
from tokensan.engine.server.bodies import MAX_CHOICES, validate
from tokensan.engine.server.driver import Driver

_CODES: dict[type[Exception], Any] = {
    RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    QueueFull: grpc.StatusCode.RESOURCE_EXHAUSTED,
    EngineDead: grpc.StatusCode.UNAVAILABLE,
}
_REQUEST_FIELDS = {"request_id", "tokenized", "text", "sampling_params", "stream"}
# About text, which a response does not have, or already so.
_IDLE = ("spaces_between_special_tokens", "include_stop_str_in_output", "grammar_from_first_token")
_GRAMMARS = ("choice", "regex", "json_schema", "json_object")


async def start(driver: Driver, host: str, port: int) -> tuple[Any, int]:
    """Returns the server and its port."""
    # Left on, a second server would share the port and half of the requests.
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
    service.add_VllmEngineServicer_to_server(_Servicer(driver), server)
    try:
        port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise ConfigError(f"cannot listen for gRPC on {host}:{port}") from None
    await server.start()
    return server, port


class _Servicer(service.VllmEngineServicer):  # type: ignore[misc]
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    async def Generate(self, request: Any, context: Any) -> AsyncIterator[Any]:
        traceparent = dict(context.invocation_metadata()).get("traceparent")
        origin = Origin(request.request_id or uuid.uuid4().hex[:16], "Generate", traceparent)
        stream = None
        try:
            prompt, params, n = _read(request)
            stream = await self._driver.submit(
                [prompt], params, n, origin._replace(streams=request.stream)
            )
            whole = [Output(each) for each in stream.requests]
            async for index, output in stream:
                whole[index].extend(output)
                if request.stream and output.token_ids:
                    fields = _progress(index, output, len(whole[index].token_ids))
                    chunk = messages.GenerateStreamChunk(token_ids=output.token_ids, **fields)
                    yield messages.GenerateResponse(chunk=chunk)
                if output.finish_reason:
                    yield messages.GenerateResponse(complete=_complete(index, whole[index]))
        except (RequestError, QueueFull, EngineDead) as error:
            await context.abort(_CODES[type(error)], str(error)[:1024])
        finally:
            if stream is not None:
                stream.abort()

    async def Abort(self, request: Any, context: Any) -> Any:
        for request_id in request.request_ids:
            self._driver.abort_client(request_id)
        return messages.AbortResponse()

    async def HealthCheck(self, request: Any, context: Any) -> Any:
        try:
            await self._driver.check_health()
        except EngineDead as error:
            return messages.HealthCheckResponse(healthy=False, message=str(error))
        return messages.HealthCheckResponse(healthy=True, message="healthy")


def _read(request: Any) -> tuple[str | list[int], SamplingParams, int]:
    if others := {field.name for field, _ in request.ListFields()} - _REQUEST_FIELDS:
        raise RequestError(f"{', '.join(sorted(others))}: not supported")
    # Only fields that are set are listed, so a zero top_p or repetition_penalty means the default.
    fields = {field.name: value for field, value in request.sampling_params.ListFields()}
    fields = {name: value for name, value in fields.items() if name not in _IDLE}
    for name, plain in (("stop", list), ("stop_token_ids", list), ("logit_bias", dict)):
        fields[name] = plain(fields.get(name, ()))
    for name in _GRAMMARS:
        if name in fields and (value := fields.pop(name)) is not False:
            fields["structured_outputs"] = {
                name: list(value.choices) if name == "choice" else value
            }
    if (n := fields.pop("n", 1)) > MAX_CHOICES:
        raise RequestError(f"n is over {MAX_CHOICES}")
    prompt = list(request.tokenized.input_ids) if request.HasField("tokenized") else request.text
    return prompt, validate(SamplingParams, {"max_tokens": None} | fields), n


def _progress(index: int, output: Output, generated: int) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "index": index,
        "prompt_tokens": len(output.request.prompt),
        "completion_tokens": generated,
        "cached_tokens": output.request.num_cached,
    }
    if output.logprobs:
        fields["output_logprobs"] = messages.OutputLogProbs(
            token_ids=output.token_ids,
            token_logprobs=[entry.chosen for entry in output.logprobs],
            top_logprobs=[
                {"token_ids": list(dict(entry.top)), "values": list(dict(entry.top).values())}
                for entry in output.logprobs
            ],
        )
    return fields


def _complete(index: int, output: Output) -> Any:
    matched = "matched_token_id" if isinstance(output.stop_reason, int) else "matched_stop_str"
    return messages.GenerateComplete(
        output_ids=output.token_ids,
        finish_reason=output.finish_reason,
        spec_draft_tokens=output.request.num_drafted,
        spec_accepted_tokens=output.request.num_accepted,
        **{matched: output.stop_reason},
        **_progress(index, output, len(output.token_ids)),
    )
