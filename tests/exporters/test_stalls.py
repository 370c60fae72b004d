"""The gauge of a stalled engine, on real processes under a real supervisor."""

import os
import subprocess
import threading
from types import SimpleNamespace

import pytest

from tests.exporters.traces import ask
from tests.support.client import free_port
from tests.support.engine import write_tiny_model
from tests.support.heartbeats import Heartbeats
from tests.support.scrape import scrape, total
from tests.support.wrapped import python, running, stored, wait_until, wrapped
from tokensan.exporters.stalls import Stalls
from tokensan.tracer.settings import settings
from tokensan.tracer.write import heartbeat
from tokensan.tracer.write.heartbeat import Beat, Progress, start_heartbeat

# Each line of input is a request. `hang` and `freeze` stop in their step until a byte comes.
ENGINE = """
import ctypes, os, sys, types
from tokensan.engine.config import EngineConfig
from tokensan.engine.core import Engine
from tokensan.engine.sampling.params import SamplingParams

def step_begin(number, request_ids):
    if name == "hang":
        os.read(0, 1)
    elif name == "freeze":
        ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)  # it keeps the GIL

engine = Engine(EngineConfig(sys.argv[1], speculative_method="ngram"))
engine.hooks.listen(types.SimpleNamespace(step_begin=step_begin))
while name := input():
    print("served", name, flush=True)
    engine.generate([engine.new_request([5, 6], SamplingParams(max_tokens=1))])
"""


def test_the_built_in_engine_is_seen_to_hang_with_and_without_the_gil(tmp_path):
    port, model = free_port(), write_tiny_model(tmp_path / "tiny")

    def age():
        page = scrape(port)
        return total(page, "last_step_age_seconds") if 'engine="builtin"' in page else None

    command = wrapped([*python(ENGINE), model], "--metrics-port", port)
    with running(command, tmp_path, OMP_NUM_THREADS=1) as engine:
        ask(engine, "clean")
        wait_until(lambda: age() == 0)
        for name in ("hang", "freeze"):
            ask(engine, name)
            wait_until(lambda: age() > 2)
            print(file=engine.stdin, flush=True)
            wait_until(lambda: age() == 0)
    (facts,) = (each["server"] for each in stored(tmp_path, "server_facts"))
    assert (facts["checkpoint"], facts["dtype"], facts["drafter"]) == ("tiny", "float32", "ngram")


def ages(stalls):
    return {each.labels["engine"]: each.value for each in next(stalls.collect()).samples}


def test_the_age_is_that_of_the_worst_replica_that_still_lives():
    clock = SimpleNamespace(now=0)
    stalls = Stalls(lambda: clock.now)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        for clock.now in range(101):
            stalls.hear(Beat("vllm", os.getpid(), 0, is_waiting=clock.now > 90))
            stalls.hear(Beat("vllm", other.pid, 0, is_waiting=clock.now > 30))
        assert ages(stalls) == {"vllm": 70}
    assert ages(stalls) == {"vllm": 10}
    stalls.hear(Beat("vllm", os.getpid(), 0, is_last=True))
    assert ages(stalls) == {}


class Scheduler:
    pass


@pytest.fixture
def beats(monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.01)
    with Heartbeats() as heartbeats:
        for name, value in heartbeats.variables.items():
            monkeypatch.setenv(name, value)
        settings.cache_clear()
        heard = []
        yield lambda: heard.extend(heartbeats.take()) or heard
    settings.cache_clear()


def test_only_a_new_counter_is_progress_and_an_error_ends_the_beats(beats, capsys):
    # Idle, a request arrives and runs, it hangs, its neighbour is aborted, and it goes on.
    states = [(False, set()), (True, {1, 2}), (True, {1, 2}), (True, {1}), (True, {3})]
    scheduler = Scheduler()
    start_heartbeat("toy", scheduler, lambda _: Progress(*states.pop(0)))
    wait_until(lambda: any(each.is_last for each in beats()))
    assert [each.is_waiting for each in beats()[:-1]] == [False, False, True, True, False]
    assert "a stall of toy will not be seen: IndexError" in capsys.readouterr().err


def test_the_thread_keeps_no_engine_alive(beats):
    scheduler = Scheduler()
    start_heartbeat("toy", scheduler, lambda _: Progress(True, set()))
    wait_until(beats)
    del scheduler
    wait_until(lambda: beats()[-1].is_last)


def test_with_no_metrics_port_there_is_no_thread(beats, monkeypatch):
    monkeypatch.delenv("TOKENSAN_METRICS_PORT")
    threads, scheduler = {*threading.enumerate()}, Scheduler()
    start_heartbeat("toy", scheduler, lambda _: Progress(True, set()))
    assert {*threading.enumerate()} <= threads
