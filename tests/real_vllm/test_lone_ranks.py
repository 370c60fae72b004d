"""A fault that only one rank sees, where that rank is far from the scheduler or has its own."""

import json
import subprocess

import pytest

from tests.real_vllm import checks
from tests.real_vllm.checkpoints import SMALL_VOCAB
from tests.real_vllm.rig import (
    DEVICE_PATH,
    ISOLATED,
    PATIENCE,
    V2_36,
    Trace,
    as_flags,
    engine_options,
    importable_from_checkout,
    skip_unless_isolated,
    stop,
)
from tests.real_vllm.traffic import bystander, planted

RIG = V2_36.rig
GUARDED = [RIG.program("tokensan"), "run", "--run-id", "both", "--trace-dir", "trace", "--"]
policies = pytest.mark.parametrize("policy", [None, "drop"])


def on_rank_one(**fields):
    """The true token is in that rank's half of the embedding, so its fault loses it."""
    return planted("sampled", SMALL_VOCAB, at=1, rank=1, max_tokens=3, **fields)


def script(name):
    return [RIG.program("python"), *importable_from_checkout(f"tests.real_vllm.inside.{name}")]


def finish(processes, log):
    try:
        statuses = [process.wait(PATIENCE) for process in processes]
    except subprocess.TimeoutExpired:
        statuses = ["a hang"]
    finally:
        for process in processes:
            stop(process)
    assert not any(statuses), log.read_text()[-6000:]


@pytest.mark.wide
@policies
def test_a_rank_on_another_host_fails_its_request_in_time(tmp_path, alone, policy):
    """On the device path, where a rank learns of its own finding only as the step ends."""
    skip_unless_isolated()
    faulty, clean = on_rank_one(return_token_ids=True), bystander(max_tokens=3)
    (tmp_path / "job.json").write_text(json.dumps([faulty, clean | {"return_token_ids": True}]))
    options = engine_options(tensor_parallel_size=2)
    server = [RIG.program("vllm"), "serve", options.pop("model"), *as_flags(options)]
    command = [*ISOLATED, *script("two_hosts"), *(GUARDED if policy else ()), *server]
    log = tmp_path / "hosts.log"
    finish([RIG.start(command, tmp_path, log, **DEVICE_PATH)], log)

    (status, answer), (_, later) = json.loads((tmp_path / "replies.json").read_text())
    assert json.loads(later)["choices"][0]["token_ids"] == alone(V2_36, clean)
    if policy is None:
        assert status == 200
        assert json.loads(answer)["choices"][0]["token_ids"] != alone(V2_36, on_rank_one())
        return
    trace = Trace(RIG, tmp_path / "trace")
    (incident,) = trace.incidents()
    assert (status, incident["outcome"]) == (500, "request_failed")
    assert {hop["rank"] for hop in incident["hops"]} == {1}
    checks.assert_guard_is_sound(trace)


@pytest.mark.wide
@policies
def test_the_schedulers_of_an_external_launcher_fail_a_request_together(tmp_path, alone, policy):
    faulty, clean = on_rank_one(), bystander(max_tokens=3)
    options = engine_options(tensor_parallel_size=2, seed=0)
    options["distributed_executor_backend"] = "external_launcher"
    (tmp_path / "job.json").write_text(
        json.dumps({"options": options, "requests": [faulty, clean]})
    )
    command, log = [*(GUARDED if policy else ()), *script("launched")], tmp_path / "ranks.log"
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "WORLD_SIZE": "2"}
    ranks = [RIG.start(command, tmp_path, log, RANK=n, LOCAL_RANK=n, **environment) for n in "01"]
    finish(ranks, log)

    for rank in "01":
        samples = json.loads((tmp_path / f"samples-{rank}.json").read_text())
        (failed,), (unharmed,) = samples[faulty["request_id"]], samples[clean["request_id"]]
        assert unharmed["token_ids"] == alone(V2_36, clean)
        assert failed["finish_reason"] == ("error" if policy else "length")
        assert failed["token_ids"] != alone(V2_36, faulty)
    if policy:
        outcomes = [each["outcome"] for each in Trace(RIG, tmp_path / "trace").incidents()]
        assert outcomes == ["request_failed"] * 2  # each rank has its own copy of the request


def test_under_an_unknown_executor_a_verdict_comes_through_the_socket(start, alone):
    unknown = {"TAKEN_OUT": json.dumps({"adapters.vllm.ranks:route_of": "socket"})}
    take_out = "tests.real_vllm.inside.without:take_out"
    engine = start(V2_36, "drop", unknown, tensor_parallel_size=2, before_start=take_out)
    failed, unharmed = engine.run(on_rank_one(), clean := bystander(max_tokens=3))
    checks.assert_failed_by_guard(failed)
    assert unharmed.token_ids == alone(V2_36, clean)
    assert any("does not know this executor" in line for line in checks.unguarded(engine.trace))
