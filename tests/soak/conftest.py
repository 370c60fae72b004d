import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil
import pytest
import torch

from tests.faults import models, score
from tests.soak.client import send
from tests.soak.traffic import Call, draw_calls
from tests.support.engine import new_engine, server
from tests.support.wrapped import stored, wait_until
from tokensan.engine.server.bodies import ChatBody, CompletionBody

REQUESTS = int(os.environ.get("SOAK_REQUESTS", 2000))
SEED = int(os.environ.get("SOAK_SEED", 0))
SECONDS = 120 + REQUESTS / 2  # after which no further request is sent
CLIENTS = 24
MEMORY_SAMPLES = 10
# Fewer blocks than the running requests come to need, and steps shorter than the prompts.
CROWDED = [
    *("--max-model-len", 192, "--max-num-seqs", 16, "--max-num-batched-tokens", 96),
    *("--block-size", 8, "--num-gpu-blocks-override", 72, "--dtype", "float32"),
]
# oneDNN keeps a kernel for each batch size, some hundreds of MB in all, which would hide a leak.
NO_KERNEL_CACHE = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0", "LRU_CACHE_CAPACITY": "1"}
# The first chat imports transformers, which would pass for one.
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1, "ignore_eos": True}
WARM_UP = Call("warm-up", CHAT | {"stream": False}, None, None)


@dataclass
class Soak:
    calls: list
    clean_tokens: dict  # of the greedy bystanders, by name
    replies: list = field(default_factory=list)
    megabytes: dict = field(default_factory=lambda: {"server": [], "supervisor": []})
    health: dict | None = None
    incidents: list = field(default_factory=list)
    exit_status: int | None = None

    def pairs(self, *, faulty):
        both = zip(self.calls, self.replies, strict=True)
        return [(call, reply) for call, reply in both if bool(call.cause) == faulty]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return models.target(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def flags(tmp_path_factory):
    drafter = models.drafter(tmp_path_factory.mktemp("drafter"))
    return [*CROWDED, "--draft-model", drafter, "--defect", "recovered-tail"]


@pytest.fixture(scope="session")
def soak(model, flags, tmp_path_factory):
    calls, folder = draw_calls(REQUESTS, SEED), tmp_path_factory.mktemp("server")
    run = Soak(calls, _clean_tokens(model, calls))
    # A longer run needs a larger cap, or its callers' mistakes would only be counted.
    variables = NO_KERNEL_CACHE | {"TOKENSAN_TRACE_MAX_MB": str(max(64, REQUESTS // 100))}
    with server(model, folder, *flags, policy="drop", **variables) as running:
        assert send(running.port, WARM_UP).end == "length"
        _send_all(run, running)
        wait_until(lambda: not (running.health() or {}).get("requests"))
        run.health = running.health()
    run.exit_status = running.process.returncode
    run.incidents = score.report_of(stored(folder))["incidents"]
    return run


def _send_all(run, running):
    supervisor = psutil.Process(running.process.pid)
    processes = {"server": supervisor.children()[0], "supervisor": supervisor}
    deadline = time.monotonic() + SECONDS
    pool = ThreadPoolExecutor(CLIENTS)
    try:
        replies = pool.map(lambda call: send(running.port, call), run.calls)
        for number, reply in enumerate(replies, 1):
            assert time.monotonic() < deadline, f"only {number} replies in {SECONDS} s"
            assert running.process.poll() is None, running.log.read_text()[-4000:]
            run.replies.append(reply)
            if number % max(REQUESTS // MEMORY_SAMPLES, 1) == 0:
                for name, process in processes.items():
                    run.megabytes[name].append(process.memory_info().rss / 1e6)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _clean_tokens(model, calls):
    """From an engine with no defect, guard, drafter, prefix cache or want of room."""
    torch.set_num_threads(1)
    options = {"enable_prefix_caching": False, "async_scheduling": False, "max_model_len": 192}
    engine = new_engine(model, dtype="float32", **options)

    def request(call):
        body = (ChatBody if call.is_chat else CompletionBody).model_validate(call.body)
        if call.is_chat:
            return engine.new_request(
                engine.tokenizer.encode_chat(call.body["messages"]), body.params()
            )
        return engine.new_request(body.prompt, body.params())

    greedy = [call for call in calls if not call.cause and call.body["temperature"] == 0]
    outputs = engine.generate(map(request, greedy))
    return {call.name: output.token_ids for call, output in zip(greedy, outputs, strict=True)}
