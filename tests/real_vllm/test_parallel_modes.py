"""Pipeline and data parallelism and batch-sharded sampling, where the ranks do different work."""

import time

import pytest

from tests.real_vllm import checks
from tests.real_vllm.checkpoints import SMALL_VOCAB
from tests.real_vllm.engines import OFFLINE
from tests.real_vllm.rig import DEVICE_PATH, PATIENCE, V1_17, V2_36
from tests.real_vllm.servers import Server
from tests.real_vllm.traffic import bystander, planted, trigger_b

TWO_REPLICAS = {"data_parallel_size": 2, "api_server_count": 1}
# vLLM steps the replicas of a model with experts together, an idle one with dummy batches. It goes
# by the config, so this needs no expert kernels.
IN_LOCKSTEP = TWO_REPLICAS | {"hf_overrides": {"num_experts": 2}, "drafter": "eagle", "drafts": 2}


def assert_fails_alone(engine, faulty, bystander_tokens):
    """Returns the ranks that saw the fault in its first step."""
    before, failed, after = engine.run(bystander(max_tokens=4), faulty, bystander(max_tokens=4))
    checks.assert_failed_by_guard(failed)
    assert before.token_ids == after.token_ids == bystander_tokens[:4]
    (incident,) = engine.trace.incidents(faulty["request_id"])
    assert incident["outcome"] == "request_failed"
    first_step = incident["hops"][0]["step"]
    return {hop["rank"] for hop in incident["hops"] if hop["step"] == first_step}


def assert_crashes_a_stage(engine, faulty):
    """The engine itself would wait five minutes for that stage, so no answer is awaited."""
    engine.connection.send((f"{OFFLINE}:run", {"requests": [faulty]}))
    deadline = time.monotonic() + PATIENCE
    while "IndexError: index out of range" not in engine.log.read_text():
        assert time.monotonic() < deadline, "no stage crashed"
        time.sleep(0.2)
    engine.close()


@pytest.mark.parametrize("runner", [V1_17, V2_36])
class TestPipeline:
    sampled = planted("sampled", SMALL_VOCAB)
    broken_row = planted("logits", "nan")
    # The first stage embeds, and vLLM discards its output: the verdict needs a way of its own.
    on_the_first_stage = planted("prompt", -5, rank=0)

    @pytest.fixture
    def start_pipeline(self, start, runner):
        def start_engine(policy=None, **environment):
            if runner.generation == 1:  # It makes its buffers between stages in the warm-up.
                environment["CPU_RIG_WARM_UP"] = "1"
            return start(runner, policy, environment, pipeline_parallel_size=2)

        return start_engine

    @pytest.mark.wide
    def test_faults_harm_stock_vllm(self, start_pipeline):
        engine = start_pipeline()
        assert checks.symptom(engine, self.broken_row) == "junk"
        assert_crashes_a_stage(engine, self.sampled)
        assert_crashes_a_stage(start_pipeline(), self.on_the_first_stage)

    @pytest.mark.parametrize("backend", ["auto", "triton"])
    def test_a_fault_on_either_stage_fails_alone(self, start_pipeline, alone, runner, backend):
        engine = start_pipeline("drop", TOKENSAN_BACKEND=backend)
        expected = alone(runner, bystander())
        assert assert_fails_alone(engine, self.sampled, expected) == {1}
        assert assert_fails_alone(engine, self.broken_row, expected) == {1}
        assert assert_fails_alone(engine, self.on_the_first_stage, expected) == {0}
        checks.assert_still_serving(engine, expected)


def test_batch_sharded_sampling_is_guarded_on_the_rank_that_has_the_logits(start, alone):
    options = {"tensor_parallel_size": 2, "enable_batch_sharded_sampling": True}
    faulty, masked = planted("sampled", SMALL_VOCAB), trigger_b(max_tokens=2)
    stock = start(V2_36, **options)
    _, sample = stock.run(bystander(max_tokens=4), faulty)
    assert (sample.finish_reason, sample.token_ids[2]) == ("length", SMALL_VOCAB)
    (junk,) = stock.run(masked)
    assert junk.finish_reason == "length" and {*junk.token_ids} != {*masked["allowed_token_ids"]}

    engine = start(V2_36, "drop", **options)
    for each in (faulty, masked):
        assert len(assert_fails_alone(engine, each, alone(V2_36, bystander()))) == 1
    checks.assert_guard_is_sound(engine.trace)
    assert checks.unguarded(engine.trace) == []


@pytest.mark.parametrize("options", [TWO_REPLICAS, IN_LOCKSTEP], ids=["independent", "lockstep"])
class TestDataParallelServer:
    @pytest.mark.wide
    def test_a_bad_id_on_one_replica_stops_a_stock_server(self, tmp_path, options):
        with Server(V2_36, tmp_path, **options) as server:
            assert server.complete(planted("sampled", SMALL_VOCAB), replica=1).status == 500
            server.exit_status()
        assert "IndexError" in server.log.read_text()

    def test_a_fault_on_either_replica_fails_alone(self, tmp_path, alone, options):
        environment = DEVICE_PATH | {"TOKENSAN_STRICT": "1"}
        with Server(V2_36, tmp_path, "drop", environment=environment, **options) as server:
            for replica in (0, 1):
                faulty = planted("sampled", SMALL_VOCAB)
                assert server.complete(faulty, replica=replica).status == 500
            answers = [server.complete(bystander(), replica=each).token_ids for each in (0, 1)]
            assert server.listening_addresses() == {"127.0.0.1"}
        assert answers == [alone(V2_36, bystander())] * 2
        incidents = server.trace.incidents()
        assert [incident["outcome"] for incident in incidents] == ["request_failed"] * 2
        assert len({incident["hops"][0]["pid"] for incident in incidents}) == 2
        checks.assert_guard_is_sound(server.trace)
