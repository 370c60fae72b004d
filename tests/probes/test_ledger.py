"""The scheduler decides: which verdicts fail a request, and which were past its end."""

import contextlib
import math

import pytest
import torch

from tests.support.bare_guard import DRAFTS, INPUTS, BareGuard, V, configured
from tests.support.traces import assemble
from tokensan.kernels.guard.interface import Rows
from tokensan.probes import Request, blamed_parameters
from tokensan.probes.attaching.own_errors import EngineStopped
from tokensan.probes.diagnosis.reporter import Reporter
from tokensan.probes.guard.errors import InvalidTokenError
from tokensan.probes.guard.scheduling.ledger import Ledger
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Event


class Requests:
    """The least that a scheduler is: requests that take tokens until they have enough."""

    def __init__(self, bare, **wanted):
        self.bare, self.wanted = bare, wanted
        self.ledger = Ledger()
        self.taken, self.failed, self.evicted = {}, {}, set()

    def is_running(self, request_id):
        return self.wanted.get(request_id, 0) > 0

    def delivered(self, request_id):
        return self.taken[request_id]

    def evict(self, request_id):
        self.evicted.add(request_id)

    def fail(self, request_id, reason):
        self.failed[request_id] = reason
        del self.wanted[request_id]

    def step(self, policy=Policy.DROP, peak=0.0, earlier=lambda step: None, **rows):
        step = self.bare.begin(list(rows), policy)
        earlier(step)
        step.scan_logits(torch.full((len(rows), 1), peak))
        repaired = self.bare.sample(step, list(rows.values())).tolist()
        self.ledger.before_delivery(self.bare.collect(step), self)
        for request_id, row in zip(rows, repaired, strict=True):
            if self.is_running(request_id):
                self.taken[request_id] = min(len(row) - row.count(-1), self.wanted[request_id])
                self.wanted[request_id] -= self.taken[request_id]
        self.ledger.after_delivery(self)

    def outcomes(self):
        records = self.bare.records(Event.OUTCOME)
        return [(each["engine_request_id"], each["outcome"]) for each in records]


@pytest.fixture
def bare(tmp_path):
    with configured(tmp_path, breaker=3):
        yield BareGuard(tmp_path)


def test_a_request_with_no_valid_token_fails_alone_and_has_one_outcome(bare):
    requests = Requests(bare, a=5, b=5)
    requests.step(a=[V], b=[1])
    requests.step(a=[V], b=[1])  # already in flight when the first was read
    assert requests.wanted == {"b": 3}
    assert requests.failed["a"].startswith("tokensan: token id 10 is outside [0, 10)")
    assert requests.outcomes() == [("a", "request_failed")]
    assert [each["severity"] for each in bare.records(Event.SAMPLER_OUTPUT)] == ["fault", "notice"]


@pytest.mark.parametrize("policy", list(Policy))
def test_a_bad_id_past_the_end_of_a_request_is_no_fault_under_any_policy(bare, policy):
    requests = Requests(bare, a=1)
    requests.step(policy, a=[4, V])
    assert (requests.failed, requests.outcomes()) == ({}, [("a", "past_end")])


@pytest.mark.parametrize(
    ("policy", "outcome"),
    [(Policy.DROP, "continued"), (Policy.CLAMP, "clamped"), (Policy.TRACE, "observed")],
)
def test_a_request_that_goes_on_gets_its_outcome_when_it_ends(bare, policy, outcome):
    requests = Requests(bare, a=3)
    requests.step(policy, a=[4, V])
    assert requests.outcomes() == []
    requests.step(policy, a=[4, 4])
    assert requests.outcomes() == [("a", outcome)]


def test_a_clamped_last_token_is_not_past_the_end(bare):
    requests = Requests(bare, a=2)
    requests.step(Policy.CLAMP, a=[4, V])
    assert requests.outcomes() == [("a", "clamped")]


def test_assert_raises_before_the_token_is_delivered_with_the_trace_on_disk(bare):
    requests = Requests(bare, a=5)
    with pytest.raises(InvalidTokenError) as caught:
        requests.step(Policy.ASSERT, a=[V])
    error = caught.value
    assert (error.value, error.bound, error.request_id) == (V, V, "client-a")
    assert error.site == error.origin == Event.SAMPLER_OUTPUT
    assert requests.taken == {}
    assert [each["reason"] for each in bare.records(Event.ENGINE_STOPPED)] == ["assert"]


@pytest.mark.parametrize("policy", [Policy.DROP, Policy.CLAMP])
def test_a_fault_of_the_drafter_alone_harms_no_request(bare, policy):
    def bad_draft(step):
        step.check_ids(DRAFTS, bare.tensor([[V]]), V, Rows(all_drafts=True))

    requests = Requests(bare, a=2)
    requests.step(policy, earlier=bad_draft, a=[1])
    requests.step(policy, a=[1])
    assert (requests.outcomes(), requests.evicted) == ([("a", "continued")], set())


def test_blocks_are_evicted_behind_a_nan_row_or_a_substituted_input_but_not_a_mask(bare):
    def bad_input(step):
        step.check_inputs(INPUTS, bare.tensor([V]), V, Rows(bare.tensor([1])))

    requests = Requests(bare, nan=5, masked=5, substituted=5)
    requests.step(peak=math.nan, nan=[1])
    requests.step(peak=-math.inf, masked=[1])
    requests.step(Policy.CLAMP, earlier=bad_input, substituted=[1])
    assert requests.evicted == {"nan", "substituted"}
    assert requests.ledger.tainted() == ["substituted"]  # its later blocks too


@pytest.fixture
def callers(bare):
    bare.prompts = {name: [number] for number, name in enumerate("abcdefgh")}
    bare.prompts |= {"retry": [4], "again": [4]}
    return Requests(bare, **dict.fromkeys(bare.prompts, 50))


def test_the_breaker_trips_on_nan_across_prompts_and_on_nothing_else(bare, callers):
    callers.step(peak=-math.inf, a=[1], b=[1], c=[1], d=[1])
    for _ in range(5):
        callers.step(Policy.CLAMP, peak=math.nan, e=[1])
    callers.step(peak=math.nan, retry=[1], again=[1], f=[1])
    with pytest.raises(EngineStopped, match="3 different prompts had NaN logits"):
        callers.step(peak=math.inf, g=[1])
    assert [each["reason"] for each in bare.records(Event.ENGINE_STOPPED)] == ["breaker"]


def test_the_breaker_trips_for_an_adapter_that_cannot_look_requests_up(bare, callers):
    bare.find = lambda name: None
    with pytest.raises(EngineStopped):
        callers.step(peak=math.nan, a=[1], b=[1], c=[1])


def test_a_request_that_is_healed_and_then_fails_has_one_outcome(bare):
    requests = Requests(bare, a=9)
    requests.retry = lambda name: bare.steps
    requests.delivered = lambda name: int(bare.steps == 2)
    for peak in (math.nan, 0.0, 0.0, math.nan):
        requests.step(peak=peak, a=[1])
    assert len(bare.records(Event.RETRY)) == 1
    assert requests.outcomes() == [("a", "request_failed")]


def test_a_nan_is_contained_in_full_though_its_diagnosis_raises(bare, monkeypatch):
    monkeypatch.setattr(Reporter, "explain", lambda *arguments: 1 / 0)
    requests, scrubbed = Requests(bare, a=5), set()
    requests.scrub = scrubbed.add
    requests.step(peak=math.nan, a=[1])
    assert set(requests.failed) == requests.evicted == scrubbed == {"a"}


@pytest.mark.parametrize(
    ("served", "trips"),
    [(("h", 1, True), False), (("h", 9, False), False), (("h", 1, False), True)],
)
def test_a_request_that_gets_through_shows_that_the_server_is_sound(callers, served, trips):
    callers.progress = lambda: [served]
    with pytest.raises(EngineStopped) if trips else contextlib.nullcontext():
        callers.step(peak=math.nan, a=[1], b=[1], c=[1])
    assert list(callers.failed) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("peak", "details", "blamed"),
    [
        (
            -math.inf,
            {"constraints": ["bad_words", "allowed_token_ids"]},
            ["bad_words", "allowed_token_ids"],
        ),
        (-math.inf, {"constraints": ["structured_outputs", "stop"]}, []),
        (math.inf, {"parameters": {"repetition_penalty": 1e-40}}, ["repetition_penalty"]),
        (math.inf, {"constraint_values": {"logit_bias": {4: -1e39, 5: 1e39}}}, ["logit_bias"]),
        (math.inf, {"constraint_values": {"logit_bias": {4: -math.inf, 5: 100}}}, []),
        (math.nan, {"constraints": ["bad_words", "allowed_token_ids"]}, []),
    ],
)
def test_a_failure_blames_only_parameters_that_can_have_made_it(bare, peak, details, blamed):
    forged = "a); the request itself causes this, by its seed"
    bare.find = lambda name: Request(forged, details=lambda: details)
    requests = Requests(bare, a=5)
    requests.step(peak=peak, a=[1])
    assert blamed_parameters(requests.failed["a"]) == blamed


def test_a_clients_long_strings_are_bounded_and_its_ids_stay_distinct(bare):
    names = ["x" * 9_000_000 + end for end in "ab"]
    details = {"lora": "y" * 1_000_000, "traceparent": "00-" + "z" * 1_000_000}
    bare.find = lambda name: Request(name, details=lambda: details)
    requests = Requests(bare, **dict.fromkeys(names, 5))
    requests.step(**{name: [V] for name in names})
    assert list(requests.failed) == names and max(map(len, requests.failed.values())) < 500
    assert sum(path.stat().st_size for path in bare.folder.iterdir()) < 20_000
    assert [each["traceparent"] for each in bare.records(Event.REQUEST)] == [None, None]
    assert [each.concerns(names[1]) for each in assemble(bare.records())] == [False, True]


@pytest.mark.parametrize("prompt", [None, 7])
def test_a_request_whose_prompt_cannot_be_read_is_still_failed(bare, prompt):
    def bad_input(step):
        step.check_inputs(INPUTS, bare.tensor([V]), V, Rows(bare.tensor([1])))

    bare.find = lambda name: Request(name, prompt)
    requests = Requests(bare, a=5)
    requests.step(earlier=bad_input, a=[1])
    assert list(requests.failed) == ["a"]
    assert [each["value"] for each in bare.records(Event.MODEL_INPUTS)] == [V]


def test_a_request_that_cannot_be_failed_does_not_shield_the_next(bare):
    requests = Requests(bare, a=5, b=5)
    fail = requests.fail
    requests.fail = lambda name, reason: fail(name, reason) if name == "b" else 1 / 0
    requests.step(a=[V], b=[V])
    assert list(requests.failed) == ["b"]
    assert [each["error"] for each in bare.records(Event.PROBE_ERROR)] == ["ZeroDivisionError"]
    requests.wanted["a"] = 0  # it ended by itself, so the trace must not say that it was failed
    requests.ledger.after_delivery(requests)
    assert requests.outcomes() == [("b", "request_failed"), ("a", "unknown")]


def test_an_eviction_that_raises_keeps_no_request_from_being_failed(bare):
    requests = Requests(bare, a=5, b=5)
    requests.evict = lambda name: 1 / 0
    requests.step(peak=math.nan, a=[1], b=[1])
    assert list(requests.failed) == ["a", "b"]
