"""Runs in a rig: a faulty Generate that overlaps an Abort and two other streams.

Arguments: the port, and JSON with the requests `bystander`, `aborted` and `faulty`. Any others are
sent afterwards, one at a time.
"""

import asyncio
import json
import sys
import time

import grpc
from vllm.grpc import vllm_engine_pb2 as messages
from vllm.grpc.vllm_engine_pb2_grpc import VllmEngineStub


async def generate(stub, body, begun):
    fields = dict(body)
    if "structured_outputs" in fields:
        fields["choice"] = {"choices": fields.pop("structured_outputs")["choice"]}
    request = messages.GenerateRequest(
        request_id=fields.pop("request_id"),
        text=fields.pop("prompt"),
        sampling_params=fields,
        stream=True,
    )
    reply = {"status": "OK", "token_ids": [], "finish_reason": None}
    try:
        async for response in stub.Generate(request):
            begun.set()
            reply["token_ids"] += response.chunk.token_ids
            if response.HasField("complete"):
                reply["finish_reason"] = response.complete.finish_reason
    except grpc.aio.AioRpcError as error:
        reply["status"] = error.code().name
    begun.set()
    return reply | {"ended_at": time.monotonic()}


async def main(port, requests):
    no_proxy = [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", no_proxy) as channel:
        stub = VllmEngineStub(channel)
        streams = {}
        for name in ("bystander", "aborted", "faulty"):
            begun = asyncio.Event()
            streams[name] = asyncio.create_task(generate(stub, requests[name], begun))
            await begun.wait()
        await stub.Abort(messages.AbortRequest(request_ids=[requests["aborted"]["request_id"]]))
        replies = {name: await stream for name, stream in streams.items()}
        for name, body in requests.items():
            if name not in streams:
                replies[name] = await generate(stub, body, asyncio.Event())
    print(json.dumps(replies))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], json.loads(sys.argv[2])))
