"""Real SGLang records its facts, and tells the supervisor of a step that does not end."""

import secrets
import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psutil
import pytest

from tests.real_sglang.servers import bystander, engine_options
from tests.support.heartbeats import Heartbeats
from tests.support.wrapped import wait_until


def test_a_server_records_its_facts_and_a_pause_is_no_stall(start):
    def as_admin(path, **body):
        with server._open(path, body, Authorization=f"Bearer {key}") as response:
            assert response.status == 200

    key = secrets.token_hex()
    with Heartbeats() as beats, ThreadPoolExecutor() as pool:
        server = start("drop", variables=beats.variables, drafter="EAGLE", admin_api_key=key)
        as_admin("/pause_generation", mode="in_place")
        reply, heard = pool.submit(server.generate, bystander()), []
        beats.take()
        wait_until(lambda: heard.extend(beats.take()) or len(heard) > 2)
        was_held = not reply.done()
        as_admin("/continue_generation", torch_empty_cache=False)
        assert was_held and reply.result().status == 200
    assert {(each.engine, each.is_waiting, each.is_last) for each in heard} == {
        ("sglang", False, False)
    }
    options = engine_options("EAGLE")
    assert server.trace.records("probe_error") == []
    (facts,) = (each["server"] for each in server.trace.records("server_facts"))
    assert facts == {
        "engine": "sglang",
        "checkpoint": options["model_path"].rpartition("/")[2],
        "dtype": "float32",
        "kv_dtype": "float32",
        "eager": True,
        "async_scheduling": True,
        "quantization": None,
        "tensor_parallel": 1,
        "pipeline_parallel": 1,
        "data_parallel": 1,
        "expert_parallel": False,
        "drafter": "EAGLE",
        "draft_checkpoint": options["speculative_draft_model_path"].rpartition("/")[2],
        "draft_tokens": 3,
    }


@pytest.mark.wide
def test_a_rank_that_waits_for_a_stopped_one_says_so(start):
    def is_waiting():
        return [each.is_waiting for each in beats.take() if each.pid == first][-1:]

    with Heartbeats() as beats, ThreadPoolExecutor() as pool:
        server, pids = start("drop", variables=beats.variables, tp_size=2), set()
        wait_until(lambda: pids.update(each.pid for each in beats.take()) or len(pids) == 2)
        (facts,) = server.trace.records("server_facts")
        first = facts["pid"]
        second, begun = psutil.Process(*pids - {first}), Event()
        reply = pool.submit(server.generate, bystander(max_new_tokens=200, ignore_eos=True), begun)
        assert begun.wait(60)
        second.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: is_waiting() == [True])
        finally:
            second.send_signal(signal.SIGCONT)
        assert reply.result().status == 200
        wait_until(lambda: is_waiting() == [False])
    assert facts["server"]["tensor_parallel"] == 2
