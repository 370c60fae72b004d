"""The audit finds KV that a request's tokens did not make, and no such reply gets out."""

import pytest
import torch

from tests.differential.mismatches import BLOCK, WHOLE_BLOCK, corruptions, prompt, summary
from tests.support.engine import BYSTANDER, generate, guarded, listen, new_engine, new_request
from tests.support.traces import assemble
from tests.support.wrapped import stored, wait_until
from tokensan.engine.scheduling.request import Origin
from tokensan.probes import InvalidTokenError
from tokensan.probes.diagnosis.audit import audits

EVERY = {"TOKENSAN_AUDIT": "1"}


@pytest.fixture(autouse=True)
def counts_are_written_at_once(monkeypatch):
    """Or they would land in the trace of a later test."""
    monkeypatch.setattr(audits, "_SECONDS_BETWEEN_COUNTS", 0)


@pytest.fixture(
    params=[
        "draft_model",
        *(pytest.param(each, marks=pytest.mark.wide) for each in (None, "eagle", "ngram")),
    ]
)
def drafter(request, drafters):
    return drafters[request.param]


def body(number, **fields):
    return BYSTANDER | {"prompt": prompt(number), "max_tokens": 8, **fields}


def incidents(folder):
    assert stored(folder, "probe_error") == []
    return [each for each in assemble(stored(folder)) if not each.is_notice]


def corrupting(engine, fault, victim="r0", other="r1"):
    """Plants `fault` once, in the prompt of `victim`."""
    due = [fault]

    def slots(request, start):
        return [
            request.blocks[each // BLOCK] * BLOCK + each % BLOCK
            for each in range(start, start + fault.length)
        ]

    def model_inputs(batch):
        for row, end in zip(batch.rows, batch.host_ends, strict=True):
            if due and fault.kind == "wrong_token" and row.request.origin.client_id == victim:
                batch.input_ids[end - row.length + due.pop().position] = 7

    def step_end():
        running = {each.origin.client_id: each for each in engine.scheduler.running}
        if not due or victim not in running:
            return
        own, start = running[victim], due.pop().position
        for cache in engine.cache if fault.layer is None else [engine.cache[fault.layer]]:
            if fault.kind == "unknown":
                values = torch.randn_like(cache[slots(own, start)]) * cache[slots(own, 0)].std()
            elif fault.kind == "shifted":
                values = cache[slots(own, (start + BLOCK) % (3 * BLOCK))]
            else:
                values = cache[slots(running[other], start)]
            cache[slots(own, start)] = values

    listen(engine, model_inputs=model_inputs, step_end=step_end)
    return engine


def tokens(outputs):
    return [(each.token_ids, each.finish_reason) for each in outputs]


@pytest.mark.parametrize("count", [8, pytest.param(100, marks=pytest.mark.wide)])
def test_each_kind_is_found_at_its_place_and_its_request_healed(
    model, drafter, loop, tmp_path, count
):
    faults, changed = [*corruptions(0, count, layers=2)], 0
    for number, fault in enumerate(faults):
        bodies = body(2 * number), body(2 * number + 1, max_tokens=16)
        expected = tokens(generate(new_engine(model), *bodies))
        changed += tokens(generate(corrupting(new_engine(model), fault), *bodies)) != expected
        engine = corrupting(new_engine(model, **drafter, **loop), fault)
        with guarded(tmp_path, "drop", **EVERY) as guard:
            assert tokens(generate(guard(engine), *bodies)) == expected
        assert engine.scheduler.pool.num_free == engine.scheduler.pool.num_blocks
    assert changed, "without the guard, some of these faults must change a reply"
    found = [each.detail("kv_mismatch") for each in incidents(tmp_path)]
    assert [*map(summary, found)] == [each.expected() for each in faults]
    assert [each["owner"] for each in found] == [
        "r1" if each.kind == "foreign" else None for each in faults
    ]
    assert {(each.request_id, each.outcome) for each in incidents(tmp_path)} == {
        ("r0", "recovered")
    }


@pytest.mark.parametrize(
    ("policy", "share", "outcome"),
    [("drop", "1", "recovered"), ("drop", "0.99", "observed"), ("trace", "1", "observed")],
)
def test_a_block_in_the_prefix_cache_harms_no_later_request(
    model, tmp_path, policy, share, outcome
):
    (right,) = tokens(generate(new_engine(model), body(0)))
    engine = corrupting(new_engine(model), WHOLE_BLOCK)
    generate(engine, body(0), body(1))
    with guarded(tmp_path, policy, TOKENSAN_AUDIT=share) as guard:
        guard(engine)
        generate(engine, body(3))
        first, later = (tokens(generate(engine, body(0)))[0] for _ in range(2))
    incident = incidents(tmp_path)[0]
    assert (incident.detail("kv_mismatch")["source"], incident.outcome) == ("prefix_cache", outcome)
    assert (first == right, later == right) == (outcome == "recovered", policy == "drop")


def test_a_stream_ends_with_an_error(model, tmp_path):
    engine = corrupting(new_engine(model), WHOLE_BLOCK)
    stream, other = new_request(engine, body(0), "r0"), new_request(engine, body(1), "r1")
    stream.origin = Origin("r0", streams=True)
    with guarded(tmp_path, "drop", **EVERY) as guard:
        failed, sound = guard(engine).generate([stream, other])
    assert (failed.finish_reason, sound.finish_reason) == ("error", "length")
    assert [each.outcome for each in incidents(tmp_path)] == ["request_failed"]


def test_assert_stops_the_engine(model, tmp_path):
    engine = corrupting(new_engine(model), WHOLE_BLOCK)
    with guarded(tmp_path, "assert", **EVERY) as guard, pytest.raises(InvalidTokenError):
        generate(guard(engine), body(0), body(1))
    assert [each.outcome for each in incidents(tmp_path)] == ["raised"]


@pytest.mark.parametrize(("share", "count"), [("1", 40), ("0.25", 10)])
def test_clean_requests_get_their_tokens_and_pass(model, drafter, loop, tmp_path, share, count):
    bodies = [body(n % 7, temperature=n % 2, seed=n, max_tokens=1 + n % 20) for n in range(40)]
    tight = {"max_num_batched_tokens": 24, "num_blocks": 14, "max_model_len": 96, **loop}
    greedy = slice(None, None, 2) if drafter else slice(None)  # drafts use up other random numbers
    expected = tokens(generate(new_engine(model, **tight), *bodies))
    with guarded(tmp_path, "drop", TOKENSAN_AUDIT=share) as guard:
        engine = guard(new_engine(model, **tight, **drafter))
        assert tokens(generate(engine, *bodies))[greedy] == expected[greedy]

        def passed():
            return sum(each["passed"] for each in stored(tmp_path, "kv_audits"))

        wait_until(lambda: passed() >= count - 1)
    assert incidents(tmp_path) == []
    assert engine.scheduler.num_preemptions or not drafter
    assert passed() <= count
