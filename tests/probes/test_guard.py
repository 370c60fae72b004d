"""The guard on both paths: findings read at once (torch), and read late (triton)."""

import gc
import math
import sys

import pytest
import torch
from cachetools import LRUCache

from tests.support.bare_guard import (
    DRAFTS,
    INPUTS,
    POSITIONS,
    RECOVERED,
    ROTATION,
    SAMPLED,
    TOKENS,
    BareGuard,
    V,
    configured,
)
from tests.support.host_reads import HostReads
from tokensan.kernels.guard import programs
from tokensan.kernels.guard.interface import Rows, Sampled
from tokensan.probes.diagnosis import reporter
from tokensan.probes.guard.workers import judge
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Event
from tokensan.tracer.write import flood

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["torch", "triton"])
def bare(request, tmp_path):
    with configured(tmp_path, backend=request.param):
        yield BareGuard(tmp_path, DEVICE)


late = pytest.mark.parametrize("bare", ["triton"], indirect=True)


def fates(verdicts):
    return [(each.request_id, each.action, each.label.cause) for each in verdicts]


def clean_step(bare, tensors):
    ids, ends, logits, sampled, drafts = tensors
    step = bare.begin(["a", "b"])
    step.check_inputs(INPUTS, ids, V, Rows(ends))
    step.check_lookup(TOKENS, ids, V)
    step.scan_logits(logits)
    step.check_sampled(SAMPLED, sampled, V, Sampled())
    step.check_ids(DRAFTS, drafts, V, Rows(all_drafts=True))
    return bare.guard.collect(step)


def clean_tensors(bare):
    logits = bare.tensor([[0.0, -math.inf]] * 2, torch.float32)
    lists = ([3, 4, 5], [2, 3], [[1, -1], [2, 9]], [[1, -1], [0, 9]])
    ids, ends, sampled, drafts = map(bare.tensor, lists)
    return ids, ends, logits, sampled, drafts


def test_a_clean_step_changes_and_writes_nothing(bare):
    tensors = clean_tensors(bare)
    assert clean_step(bare, tensors) == []
    assert all(map(torch.equal, tensors, clean_tensors(bare)))
    assert bare.records() == []


@pytest.mark.parametrize(
    ("policy", "rows", "actions"),
    [
        (Policy.DROP, [[0, -1, -1], [4, -1, -1], [1, 2, 3]], ["failed", "dropped"]),
        (Policy.CLAMP, [[9, -1, -1], [4, 0, 5], [1, 2, 3]], ["clamped", "clamped"]),
        (Policy.ASSERT, [[0, -1, -1], [4, -1, -1], [1, 2, 3]], ["raised", "raised"]),
        (Policy.TRACE, [[V, -1, -1], [4, -2, 5], [1, 2, 3]], ["observed", "observed"]),
    ],
)
def test_each_policy_on_sampled_rows(bare, policy, rows, actions):
    step = bare.begin(["a", "b", "c"], policy)
    assert bare.sample(step, [[V, -1, -1], [4, -2, 5], [1, 2, 3]]).tolist() == rows
    verdicts = bare.collect(step)
    assert [(each.request_id, each.action) for each in verdicts] == [
        *zip("ab", actions, strict=True)
    ]


@late
def test_late_findings_keep_the_requests_and_policy_of_their_own_step(bare):
    first = bare.begin(["a", "b"], Policy.CLAMP)
    bare.sample(first, [[1], [V]])
    second = bare.begin(["b", "c", "a"], Policy.DROP)
    bare.sample(second, [[1], [-1], [1]])
    assert bare.records() == []
    assert fates(bare.collect(first)) == [("b", "clamped", "unknown")]
    assert fates(bare.collect(second)) == [("c", "failed", "unknown")]


@late
def test_a_drafters_findings_wait_for_the_next_output(bare):
    first = bare.begin(["a", "b"])
    first.check_inputs(ROTATION, bare.tensor([1, 2, -1]), V, Rows(bare.tensor([2, 3])))
    assert bare.collect(first) == []
    assert fates(bare.collect(bare.begin(["a"]))) == [("b", "substituted", "placeholder_leak")]


def test_no_failure_is_lost_when_every_row_of_many_uncollected_steps_is_bad(bare):
    batches = [[f"{number}-{row}" for row in range(8)] for number in range(7)]
    for request_ids in batches:
        step = bare.begin(request_ids)
        bare.sample(step, [[V]] * 8)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
    failed = [each.request_id for each in bare.collect(step)]
    assert sorted(failed) == sorted(each for batch in batches for each in batch)


def test_only_the_direct_path_reads_tensors_on_the_host(bare):
    tensors = clean_tensors(bare)
    with HostReads() as reads:
        clean_step(bare, tensors)
        step = bare.begin(["a"])
        bare.sample(step, [[V]])
        assert fates(bare.collect(step)) == [("a", "failed", "unknown")]
    assert bool(reads.places) != step.findings.on(bare.device).kernels.late


def test_a_recovered_candidate_is_a_fault_only_if_it_is_used(bare):
    step = bare.begin(["unused", "used"])
    step.scan_logits(
        bare.tensor([[0.0], [math.nan], [0.0], [-math.inf]], torch.float32), last=False
    )
    ends = bare.tensor([2, 4])
    step.observe_ids(RECOVERED, bare.tensor([3, V, 3, V]), V, Rows(ends))
    bare.sample(step, [[3, -1, -1], [7, V, -1]], logit_ends=ends)
    assert fates(bare.collect(step)) == [("used", "dropped", "all_masked_logits")]
    (record,) = bare.records(Event.RECOVERED)
    assert (record["value"], record["recovered_token_ids"]) == (V, [None, V])


def test_a_discarded_row_is_no_fault(bare):
    step = bare.begin(["prefilling", "decoding"], discarded=[True, False])
    bare.sample(step, [[V], [V]])
    assert [each.request_id for each in bare.collect(step)] == ["decoding"]


def test_a_bad_input_fails_its_request_unless_it_is_a_draft(bare):
    bare.prompts["prompt"] = [1, V]
    step = bare.begin(["prompt", "token", "draft"], drafts={"token": [0, 0], "draft": [0, 0]})
    ids = bare.tensor([1, V, -1, 7, 2, 5, -1, -1])
    step.check_inputs(INPUTS, ids, V, Rows(bare.tensor([2, 5, 8])))
    assert ids.tolist() == [1, 0, 0, 7, 2, 5, 0, 0]
    verdicts = bare.collect(step)
    assert fates(verdicts) == [
        ("prompt", "failed", "caller_supplied"),
        ("token", "failed", "placeholder_leak"),
        ("draft", "substituted", "placeholder_leak"),
    ]
    assert [each.taints_cache for each in verdicts] == [True, True, False]


def test_padding_is_made_safe_and_blames_no_request(bare):
    step = bare.begin(["a"])
    ids = bare.tensor([3, 6, -88214, 1061800448])
    step.check_inputs(INPUTS, ids[:2], V, Rows(bare.tensor([2])))
    assert step.check_lookup(TOKENS, ids, V).tolist() == [3, 6, 0, 0]
    assert bare.collect(step) == []
    assert [(each["severity"], each["request_id"]) for each in bare.records()] == [("notice", None)]


def test_a_position_overflow_fails_its_request_even_under_clamp(bare):
    step = bare.begin(["a", "b"], Policy.CLAMP)
    step.check_inputs(INPUTS, bare.tensor([1, 1, 1, 1]), V, Rows(bare.tensor([1, 4])))
    step.check_lookup(POSITIONS, bare.tensor([0, 6, 7, 8]), 8)
    assert fates(bare.collect(step)) == [("b", "failed", "position_overflow")]


def test_a_table_shared_with_the_drafter_is_told_apart_by_its_inputs(bare):
    step = bare.begin(["a", "b"])
    ids = bare.tensor([9, 1])
    step.check_inputs(ROTATION, ids, V, Rows(bare.tensor([1, 2])))
    step.check_lookup(TOKENS, ids, 8)
    verdicts = bare.collect(bare.begin(["a", "b"]))
    assert fates(verdicts) == [("a", "substituted", "draft_vocab_mismatch")]


@pytest.mark.parametrize("record_ids", [0, 1])
def test_valid_ids_are_recorded_only_when_asked_for(tmp_path, record_ids):
    with configured(tmp_path, record_ids=record_ids):
        bare = BareGuard(tmp_path)
        bare.sample(bare.begin(["a"]), [[7, V, -1]])
    request, hop = bare.records()
    assert hop["sampled_token_ids"] == [7 if record_ids else None, V, -1]
    assert request["prompt_token_ids"] == ([1, 2] if record_ids else None)


@late
def test_a_dying_engine_still_reports_its_unread_findings(bare):
    bare.sample(bare.begin(["a"], Policy.TRACE), [[V]])
    bare.guard.crashed(RuntimeError("device-side assert triggered"))
    events = [each["event"] for each in bare.records()]
    assert events == [Event.REQUEST, Event.SAMPLER_OUTPUT, Event.ENGINE_STOPPED]


def test_a_crash_with_no_unrepaired_id_is_not_blamed_on_one(bare):
    bare.sample(bare.begin(["a"]), [[V]])
    bare.guard.crashed(MemoryError())
    assert bare.records(Event.ENGINE_STOPPED) == []


@pytest.mark.parametrize(
    ("error", "wording"),
    [
        (RuntimeError("CUDA error: device-side assert triggered: a secret"), "device-side assert"),
        (IndexError("a secret"), None),
    ],
)
def test_an_index_error_that_no_probe_explains_is_recorded_once(bare, error, wording):
    bare.begin(["a", "b"])
    for _ in range(2):
        bare.guard.crashed(error)
    crash, stop = bare.records()
    assert (crash["event"], crash["cause"], crash["wording"]) == (Event.CRASH, "unknown", wording)
    assert crash["request_ids"] == ["client-a", "client-b"]
    assert stop["reason"] == "index_error"
    assert "secret" not in str([crash, stop])


@late
def test_a_kernel_that_cannot_launch_gives_way_to_its_twin(bare, monkeypatch, capsys):
    monkeypatch.setattr(programs, "check_sampled", None)
    step = bare.begin(["a"])
    assert bare.sample(step, [[3, V, 4]]).tolist() == [[3, -1, -1]]
    assert fates(bare.collect(step)) == [("a", "dropped", "unknown")]
    assert len(bare.records(Event.PROBE_ERROR)) == 1
    assert "Triton kernel check_sampled raised TypeError" in capsys.readouterr().err


def test_memory_is_flat_over_clean_steps_and_faults(tmp_path, monkeypatch):
    # Smaller memories fill sooner. benchmarks/memory.py runs the real sizes.
    monkeypatch.setattr(reporter, "_REMEMBERED_REQUESTS", 50)
    monkeypatch.setattr(flood, "_REMEMBERED_INCIDENTS", 50)

    monkeypatch.setattr(judge, "_REMEMBERED_REQUESTS", 50)
    monkeypatch.setattr(judge, "_id_uses", LRUCache(50))

    def work(count):
        for _ in range(count):
            clean_step(bare, tensors)
            step = bare.begin([f"request-{bare.steps}"])
            bare.sample(step, [[V]])
            assert len(bare.collect(step)) == 1
        gc.collect()
        return sys.getallocatedblocks()

    with configured(tmp_path):
        bare = BareGuard(tmp_path)
        tensors = clean_tensors(bare)
        warm = work(300)
        assert work(2000) - warm < 1000  # one object kept for each fault would make 2000
