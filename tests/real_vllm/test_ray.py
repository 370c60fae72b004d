"""vLLM's Ray executor on two hosts, which are namespaces of this machine with only loopback.

Ray is started with none of tokensan's settings, as a cluster that was there before would be.
"""

import json

import pytest

from tests.real_vllm import checks
from tests.real_vllm.checkpoints import SMALL_VOCAB
from tests.real_vllm.engines import Sample
from tests.real_vllm.rig import (
    ISOLATED,
    PATIENCE,
    V2_36,
    Trace,
    engine_options,
    importable_from_checkout,
    skip_unless_isolated,
    stop,
)
from tests.real_vllm.traffic import bystander, planted

RIG = V2_36.rig
HOSTS = ["host-a", "host-b"]


def run_on_ray(folder, *requests):
    skip_unless_isolated()
    options = engine_options(tensor_parallel_size=2, distributed_executor_backend="ray")
    (folder / "job.json").write_text(json.dumps({"options": options, "requests": requests}))
    hosts, driver = (
        [RIG.program("python"), *importable_from_checkout(f"tests.real_vllm.inside.{name}")]
        for name in ("ray_hosts", "ray_driver")
    )
    wrapper = [RIG.program("tokensan"), "run", "--trace-dir", "trace", "--record-ids", "--"]
    log = folder / "ray.log"
    command = [*ISOLATED, *hosts, *wrapper, *driver]
    process = RIG.start(command, folder, log, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    try:
        assert process.wait(2 * PATIENCE) == 0, log.read_text()[-6000:]
    finally:
        stop(process)
    samples = json.loads((folder / "samples.json").read_text())
    return [Sample(**samples[asked["request_id"]][0]) for asked in requests]


@pytest.mark.wide  # test_lone_ranks.py has two hosts without Ray.
@pytest.mark.timeout(3 * PATIENCE)
def test_each_host_writes_its_own_trace_and_explain_merges_them(tmp_path, start, alone):
    faulty = planted("sampled", SMALL_VOCAB)
    # The control has the same two ranks without Ray, which takes most of a minute to start.
    assert checks.symptom(start(V2_36, tensor_parallel_size=2), faulty) == "junk"

    unharmed, failed = run_on_ray(tmp_path, bystander(), faulty)
    checks.assert_failed_by_guard(failed)
    assert unharmed.token_ids == alone(V2_36, bystander())
    for host in HOSTS:
        trace = Trace(RIG, tmp_path / host)
        checks.assert_guard_is_sound(trace)
        assert {record["host"] for record in trace.records()} == {host}
        (request,) = trace.records("faulty_request")
        assert request["prompt_token_ids"], "--record-ids did not reach this host"
        assert checks.unguarded(trace) == []

    report = Trace(RIG, tmp_path / HOSTS[0]).explain(str(tmp_path / HOSTS[1]), "--json")
    (incident,) = json.loads(report)["incidents"]
    assert (incident["request_id"], incident["outcome"]) == (faulty["request_id"], "request_failed")
    assert {(hop["host"], hop["rank"]) for hop in incident["hops"]} == {
        ("host-a", 0),
        ("host-b", 1),
    }
