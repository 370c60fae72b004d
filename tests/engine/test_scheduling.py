import functools
from collections import defaultdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engine import BYSTANDER, TRIGGER, generate, listen, new_engine, new_request
from tokensan.engine import hooks
from tokensan.engine.drafters import look_up_ngram

SHARED = list(range(100, 130))
BODIES = [
    BYSTANDER | {"prompt": SHARED[:1], "max_tokens": 12},
    BYSTANDER | {"prompt": SHARED[:8], "max_tokens": 1},
    BYSTANDER | {"prompt": SHARED[:17], "max_tokens": 15, "frequency_penalty": -1},
    BYSTANDER | {"prompt": SHARED[:4] * 3, "max_tokens": 20},
    BYSTANDER | {"prompt": SHARED, "max_tokens": 2},
    {"prompt": SHARED[:9], "temperature": 0, "structured_outputs": {"regex": "[a-z]{12}"}},
    TRIGGER | {"prompt": SHARED[:12], "temperature": 0},
]
actions = st.tuples(
    st.sampled_from(["submit", "submit", "step", "step", "step", "abort", "preempt"]),
    st.integers(0, len(BODIES) - 1),
)


@functools.cache
def undisturbed(model):
    engine = new_engine(model, async_scheduling=False, enable_prefix_caching=False)
    return [generate(engine, body)[0] for body in BODIES]


@settings(max_examples=8)
@given(st.lists(actions, min_size=25, max_size=60), st.integers(1, 24), st.integers(9, 20))
def test_every_request_is_answered_and_every_block_freed(
    model, drafter, loop, acts, budget, blocks
):
    sizes = {"max_model_len": 32, "block_size": 4, "num_blocks": blocks, "max_num_seqs": 3}
    engine = new_engine(model, max_num_batched_tokens=budget, **sizes, **drafter, **loop)
    scheduler, sent, aborted, heard = engine.scheduler, {}, set(), defaultdict(list)

    def step():
        for output in engine.step():
            heard[output.request.id].append(output)

    for action, choice in acts:
        if action == "submit":
            scheduler.add(request := new_request(engine, BODIES[choice]))
            sent[request.id] = undisturbed(model)[choice]
        elif action == "abort" and sent:
            aborted.add(request_id := list(sent)[-1 - choice % len(sent)])
            scheduler.abort(request_id)
        elif action == "preempt" and scheduler.running:
            scheduler.preempt(scheduler.running[choice % len(scheduler.running)])
        else:
            step()
    for _ in range(2000):
        step()
        if not engine.is_busy:
            break

    assert scheduler.pool.num_free == blocks
    for request_id, expected in sent.items():
        *earlier, last = heard[request_id]
        tokens = [token for output in heard[request_id] for token in output.token_ids]
        assert not any(output.finish_reason for output in earlier)
        if last.finish_reason == "abort" and request_id in aborted:
            assert tokens == expected.token_ids[: len(tokens)]
        else:
            assert (tokens, last.finish_reason) == (expected.token_ids, expected.finish_reason)


@pytest.mark.parametrize(
    ("is_async", "expected"),
    [(True, ["go 1", "go 2", "got 1", "got 2"]), (False, ["go 1", "got 1", "go 2", "got 2"])],
)
def test_only_the_async_loop_launches_before_it_waits(model, is_async, expected):
    engine, events = new_engine(model, async_scheduling=is_async), []
    listen(engine, step_begin=lambda number, ids: events.append(f"go {number}"))
    listen(engine, output_ready=lambda number: events.append(f"got {number}"))
    generate(engine, BYSTANDER | {"max_tokens": 2})
    assert events == expected


def test_a_speculative_step_passes_every_point_in_order(model):
    engine, seen = new_engine(model, draft_model=model), []
    listen(engine, **{point: lambda *_, point=point: seen.append(point) for point in hooks.POINTS})
    generate(engine, BYSTANDER | {"presence_penalty": 1})
    second_step = seen[seen.index("step_begin", 1) : seen.index("after_delivery") + 1]
    assert second_step.pop(1) == "output_ready"  # of the first step
    others = ("output_ready", "release", "outputs", "request_end", "crash")
    assert [*dict.fromkeys(second_step)] == [each for each in hooks.POINTS if each not in others]
    assert seen[-4:] == ["release", "request_end", "after_delivery", "outputs"]


def test_a_nan_fails_its_own_request_and_poisons_no_other(model, drafter, loop):
    sizes = {"max_model_len": 64, "block_size": 4, "num_blocks": 40}
    engine = new_engine(model, **sizes, **drafter, **loop)
    healthy = [BYSTANDER | {"prompt": SHARED[:length]} for length in (3, 21)]
    expected = [output.token_ids for output in generate(new_engine(model), *healthy)]
    engine._runner._target._table = engine._runner._target._table.index_fill(
        0, torch.tensor([7]), torch.nan
    )
    for layer in engine.cache:
        layer.fill_(torch.nan)
    poisoned = BYSTANDER | {"prompt": [7, *SHARED]}
    failed, *others = generate(engine, poisoned, *healthy)
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert "NaN" in failed.stop_reason
    assert [output.token_ids for output in others] == expected
    assert generate(engine, poisoned)[0].request.num_cached == 0


def test_evicted_blocks_are_not_reused(model):
    body = BYSTANDER | {"prompt": SHARED}
    kept, evicting = new_engine(model), new_engine(model)

    def evict(scheduler):
        for request_id in scheduler.requests:
            scheduler.evict(request_id)

    listen(evicting, after_delivery=evict)
    for engine, cached in ((kept, 16), (evicting, 0)):
        generate(engine, body)
        assert generate(engine, body)[0].request.num_cached == cached


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([1, 2, 3, 4, 5, 1, 2], [3, 4]),
        ([1, 2, 3, 9, 2, 3, 8, 1, 2, 3], [9, 2]),
        ([1, 2, 3], []),
        ([5], []),
        ([256, 256, 0, 7, 1, 1], []),
    ],
)
def test_ngram_lookup_continues_the_longest_match(ids, expected):
    assert look_up_ngram(ids, 2) == expected
