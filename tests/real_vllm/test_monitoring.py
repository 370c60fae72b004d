"""What operators see of real vLLM: its facts, a stall, a NaN's origin, and vLLM's own span ids."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.exporters.collectors import Collector
from tests.real_vllm import checks
from tests.real_vllm.rig import V1_17, V2_36
from tests.real_vllm.servers import Server
from tests.real_vllm.traffic import bystander, planted
from tests.support.client import free_port
from tests.support.heartbeats import Heartbeats
from tests.support.scrape import scrape, total
from tests.support.wrapped import wait_until

INSIDE = "tests.real_vllm.inside.stalls"


@pytest.mark.parametrize("runner", [V1_17, V2_36])
def test_an_engine_records_its_facts_and_tells_of_a_request_that_waits(start, runner):
    def is_waiting():
        return [each.is_waiting for each in beats.take()][-1:]

    with Heartbeats() as beats:
        engine = start(runner, "drop", environment=beats.variables, drafter="eagle")
        wait_until(lambda: is_waiting() == [False])
        engine.call(f"{INSIDE}:add_a_request")
        wait_until(lambda: is_waiting() == [True])
        engine.call(f"{INSIDE}:finish")
        wait_until(lambda: is_waiting() == [False])
    checks.assert_guard_is_sound(engine.trace)
    (facts,) = (each["server"] for each in engine.trace.records("server_facts"))
    speculation = engine.options["speculative_config"]
    assert facts == {
        "engine": "vllm",
        "checkpoint": engine.options["model"].rpartition("/")[2],
        "dtype": "float32",
        "kv_dtype": "float32",
        "eager": True,
        "async_scheduling": True,
        "quantization": None,
        "tensor_parallel": 1,
        "pipeline_parallel": 1,
        "data_parallel": 1,
        "expert_parallel": False,
        "drafter": "eagle",
        "draft_checkpoint": speculation["model"].rpartition("/")[2],
        "draft_tokens": speculation["num_speculative_tokens"],
    }


@pytest.mark.wide
def test_a_server_shows_a_stuck_worker_and_shares_its_request_ids_with_vllms_spans(tmp_path):
    port = free_port()

    def age():
        page = scrape(port)
        assert 'engine="vllm"' in page
        return total(page, "last_step_age_seconds")

    def ids(prefix):
        return {span.tags["gen_ai.request.id"] for span in collector.named(prefix)}

    with Collector("grpc") as collector:
        endpoint = collector.variables["OTEL_EXPORTER_OTLP_ENDPOINT"]
        variables = {"TOKENSAN_METRICS_PORT": str(port), "OTEL_BSP_SCHEDULE_DELAY": "100"}
        variables |= collector.variables | {"OTEL_EXPORTER_OTLP_TRACES_INSECURE": "true"}
        options = {"otlp_traces_endpoint": endpoint, "distributed_executor_backend": "mp"}
        with Server(V2_36, tmp_path, "drop", environment=variables, **options) as server:
            for samples in (1, 2):
                healed = planted("hidden", "nan", once=True, n=samples, temperature=1)
                assert server.complete(healed).status == 200
            wait_until(lambda: len(ids("incident")) == len(ids("llm_request")) == 2)
            assert ids("incident") == ids("llm_request")
            assert "tokensan: origin of the NaN in request cmpl-victim" in server.log.read_text()

            children = psutil.Process(server.process.pid).children(recursive=True)
            (worker,) = (each for each in children if "Worker" in " ".join(each.cmdline()))
            wait_until(lambda: age() == 0)
            worker.send_signal(signal.SIGSTOP)
            with ThreadPoolExecutor() as pool:
                try:
                    reply = pool.submit(server.complete, bystander())
                    wait_until(lambda: age() > 4)
                    assert server.healthy()  # vLLM itself sees nothing
                finally:
                    worker.send_signal(signal.SIGCONT)
                assert reply.result().status == 200
            wait_until(lambda: age() == 0)
