"""vLLM 0.36.0 as it starts by default: compiled by Inductor, in full and piecewise graphs.

An engine takes most of a minute to start, so each serves a whole class of tests.
"""

import contextlib

import pytest

from tests.real_vllm import checks
from tests.real_vllm.checkpoints import SMALL_VOCAB
from tests.real_vllm.engines import Engine
from tests.real_vllm.rig import COMPILED, DEVICE_PATH, V2_36
from tests.real_vllm.servers import Server
from tests.real_vllm.traffic import bystander, planted

LAUNCHES = "tests.real_vllm.inside.launches"
AT = 2
# With a faulty request between them they make a batch of three, which is padded to four. The
# second joins late with a short prompt: such a mixed batch takes the piecewise graphs.
PAIR = [bystander(), bystander(prompt="a cat", join_at=1)]
FAULTS = {
    "V": planted("sampled", SMALL_VOCAB, at=AT),
    "-1": planted("sampled", -1, at=AT),
    "nan-row": planted("logits", "nan", at=AT),
    "masked-row": planted("logits", "-inf", at=AT),
    "only-in-the-graph": planted("input", SMALL_VOCAB, at=AT),
    "prompt": planted("prompt", -5, at=1),
}


@contextlib.contextmanager
def compiled(fork_server, policy, **options):
    parent = fork_server(V2_36.rig, bool(policy))
    environment = DEVICE_PATH | {"TOKENSAN_STRICT": "1"}
    options |= COMPILED | {"before_start": f"{LAUNCHES}:watch"}
    with contextlib.closing(Engine(parent, policy, environment, **options)) as engine:
        yield engine


def run_between_pair(engine, faulty):
    first, sample, last = engine.run(PAIR[0], faulty, PAIR[1])
    return sample, checks.tokens([first, last])


class Scenarios:
    @pytest.fixture(scope="class")
    @classmethod
    def stock(cls, fork_server):
        """What stock vLLM answers to clean requests, and what the faults then do to it."""
        with compiled(fork_server, None, **cls.options) as engine:
            clean = {**FAULTS["V"], "vllm_xargs": None}
            victim, pair = run_between_pair(engine, clean)
            symptoms = [checks.symptom(engine, FAULTS[name]) for name in cls.stock_symptoms]
        return {"victim": victim.token_ids, "pair": pair, "symptoms": symptoms}

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, fork_server):
        with compiled(fork_server, "drop", **cls.options) as engine:
            engine.warmed_up = set(engine.call(f"{LAUNCHES}:take_launches"))
            yield engine

    def test_control_faults_harm_stock_vllm(self, stock):
        assert stock["symptoms"] == list(self.stock_symptoms.values())

    def test_clean_requests_get_stock_tokens_from_replayed_graphs(self, engine, stock):
        before = len(engine.trace.records())
        engine.call(f"{LAUNCHES}:take_replays")
        assert checks.tokens(engine.run(*PAIR)) == stock["pair"]
        assert all(engine.call(f"{LAUNCHES}:take_replays").values())
        assert len(engine.trace.records()) == before
        checks.assert_guard_is_sound(engine.trace)

    @pytest.mark.parametrize("fault", FAULTS)
    def test_a_fault_fails_only_its_request(self, engine, stock, fault):
        faulty = FAULTS[fault]
        failed, pair = run_between_pair(engine, faulty)
        checks.assert_failed_by_guard(failed)
        assert failed.token_ids == stock["victim"][: 0 if fault == "prompt" else AT]
        assert pair == stock["pair"]
        checks.assert_still_serving(engine, pair[0][1])
        (incident,) = engine.trace.incidents(faulty["request_id"])
        assert incident["outcome"] == "request_failed"
        assert set(engine.call(f"{LAUNCHES}:take_launches")) <= engine.warmed_up

    def test_a_nans_origin_is_found_beside_the_graphs(self, engine, stock):
        name, plant = "model.layers.1.mlp.down_proj.weight", "tests.real_vllm.inside.nan:plant"
        engine.call(plant, how="weight", name=name)
        faulty = [bystander(), planted("logits", "nan")]
        engine.run(faulty[0])
        engine.call(plant, how="nothing")
        engine.run(faulty[1])
        origins = [engine.trace.incidents(each["request_id"])[0]["nan_origin"] for each in faulty]
        assert [(each["kind"], each["parameter"]) for each in origins] == [
            ("weight", name),
            ("unknown" if self.options else "transient", None),  # Drafts are not replayed.
        ]
        checks.assert_still_serving(engine, stock["pair"][0][1])


class TestWithNoDrafter(Scenarios):
    options = {}  # noqa: RUF012
    stock_symptoms = {"nan-row": "junk", "only-in-the-graph": "RuntimeError"}  # noqa: RUF012

    def test_a_bad_id_in_a_graphs_padding_fails_nobody(self, engine, stock):
        incidents = engine.trace.incidents()
        sample, pair = run_between_pair(engine, planted("padding", SMALL_VOCAB))
        assert (sample.token_ids, pair) == (stock["victim"], stock["pair"])
        assert engine.trace.incidents() == incidents
        (notice,) = [each for each in engine.trace.records() if each.get("padding")]
        assert (notice["severity"], notice["value"]) == ("notice", SMALL_VOCAB)

    def test_a_decode_step_makes_three_launches_outside_its_graph(self, engine):
        engine.call(f"{LAUNCHES}:take_launches")
        engine.run(bystander(prompt="a cat", max_tokens=5))
        names = [name for name, *_ in engine.call(f"{LAUNCHES}:take_launches")]
        names.remove("check_hidden_states")  # of the prefill
        assert names == ["check_ids", "_scan_logits", "check_sampled"] * 5


class TestWithMtp(Scenarios):
    options = {"drafter": "mtp", "drafts": 3}  # noqa: RUF012
    stock_symptoms = {"masked-row": "junk", "V": "RuntimeError"}  # noqa: RUF012

    @pytest.mark.parametrize(
        "fault",
        [
            pytest.param(name, marks=[pytest.mark.wide] * (name in ("-1", "masked-row", "prompt")))
            for name in FAULTS
        ],
    )
    def test_a_fault_fails_only_its_request(self, engine, stock, fault):
        super().test_a_fault_fails_only_its_request(engine, stock, fault)

    def test_a_bad_draft_in_a_padded_graph_names_its_request_and_fails_none(self, engine, stock):
        faulty, earlier = planted("draft", SMALL_VOCAB), len(engine.trace.incidents())
        sample, pair = run_between_pair(engine, faulty)
        assert (sample.token_ids, pair) == (stock["victim"], stock["pair"])
        (incident,) = engine.trace.incidents()[earlier:]
        assert (incident["request_id"], incident["outcome"]) == (faulty["request_id"], "continued")
        assert incident["origin"] == "embed_input_ids_out_of_range"


@pytest.mark.wide  # TestWithNoDrafter has the same fault offline.
def test_a_server_with_no_enforce_eager_contains_a_fault(tmp_path, alone):
    neighbour, faulty = bystander(max_tokens=40), planted("input", SMALL_VOCAB)
    with Server(V2_36, tmp_path, "drop", environment=DEVICE_PATH, **COMPILED) as server:
        streamed, failed = server.complete_beside(neighbour, faulty)
        assert server.healthy()
    assert "Graph capturing finished" in server.log.read_text()
    assert (failed.status, streamed.token_ids) == (500, alone(V2_36, neighbour))
    (incident,) = server.trace.incidents()
    assert faulty["request_id"] in incident["request_id"]
    checks.assert_guard_is_sound(server.trace)
