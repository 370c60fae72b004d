"""The adapter under every policy, on the direct path and where findings arrive late."""

import pytest

from tests.support.engine import (
    BYSTANDER,
    DEFECTS,
    TRIGGER,
    VOCAB_SIZE,
    generate,
    guarded,
    listen,
    new_engine,
)
from tests.support.traces import assemble
from tests.support.wrapped import stored
from tokensan.probes import inject
from tokensan.probes.adapters.builtin import adapter as builtin
from tokensan.probes.guard.errors import InvalidTokenError

SHORT = BYSTANDER | {"max_tokens": 12}
RECOVERED = "sample_recovered_tokens_return"
CHAINS = {
    "recovered-tail": [("prepare_next_token_ids_padded", -1), ("set_inputs_first_pass", -1)],
    "async-output": [("update_async_output_token_ids", VOCAB_SIZE), ("model_inputs", VOCAB_SIZE)],
}
backends = pytest.mark.parametrize("backend", ["torch", "triton"])


@pytest.fixture(scope="module")
def expected(model):
    return generate(new_engine(model), SHORT)[0].token_ids


@pytest.fixture(params=DEFECTS)
def defective(request, model):
    return new_engine(model, draft_model=model, num_speculative_tokens=2, defect=request.param)


def incidents(folder):
    """A step that was in flight when its request failed may add a notice."""
    return [incident for incident in assemble(stored(folder)) if not incident.is_notice]


def is_idle(engine):
    pool = engine.scheduler.pool
    return not engine.is_busy and pool.num_free == pool.num_blocks


def on_call(number, action):
    calls = iter(range(1, 1000))
    return lambda *arguments: action(*arguments) if next(calls) == number else None


@pytest.mark.parametrize("method", ["draft_model", "eagle"])
@pytest.mark.parametrize("defect", DEFECTS)
def test_unguarded_a_defect_lets_one_request_kill_the_engine(
    model, drafters, expected, defect, method
):
    engine = new_engine(model, defect=defect, **drafters[method])
    healthy, _ = generate(engine, SHORT, TRIGGER | {"min_tokens": 0})
    assert healthy.token_ids == expected
    with pytest.raises(IndexError, match="index out of range in self"):
        generate(engine, SHORT, TRIGGER)


@backends
def test_drop_fails_the_faulty_request_alone(defective, expected, tmp_path, backend):
    with guarded(tmp_path, "drop", backend) as guard:
        bystander, faulty = generate(guard(defective), SHORT, TRIGGER | {"logprobs": 1})
    assert bystander.token_ids == expected
    assert (faulty.finish_reason, faulty.text in ("yes", "no")) == ("error", True)
    assert faulty.stop_reason.startswith(f"tokensan: token id {VOCAB_SIZE} is outside")
    assert is_idle(defective)
    (incident,) = incidents(tmp_path)
    assert (incident.request_id, incident.value, incident.origin) == ("r1", VOCAB_SIZE, RECOVERED)
    assert (incident.cause, incident.outcome) == ("all_masked_logits", "request_failed")
    assert incident.first["position"] == len(faulty.token_ids)
    assert incident.request["constraints"] == ["structured_outputs"]
    assert incident.request["constraint_values"] is None


@backends
def test_clamp_lets_every_request_finish(defective, expected, tmp_path, backend):
    with guarded(tmp_path, "clamp", backend) as guard:
        bystander, faulty = generate(guard(defective), SHORT, TRIGGER | {"min_tokens": 5})
    assert bystander.token_ids == expected
    assert faulty.finish_reason == "stop"
    assert VOCAB_SIZE - 1 in faulty.token_ids
    assert [(each.request_id, each.outcome) for each in incidents(tmp_path)] == [("r1", "clamped")]


@backends
def test_assert_names_the_id_before_a_client_gets_it(defective, tmp_path, backend):
    with guarded(tmp_path, "assert", backend) as guard, pytest.raises(InvalidTokenError) as raised:
        faulty = []
        listen(defective, model_inputs=lambda batch: faulty.append(batch.rows[1].request))
        generate(guard(defective), SHORT, TRIGGER)
    error = raised.value
    assert (error.value, error.bound, error.request_id) == (VOCAB_SIZE, VOCAB_SIZE, "r1")
    assert error.origin == RECOVERED
    assert defective.tokenizer.decode(faulty[0].token_ids).endswith((":yes", ":no"))
    assert [each.outcome for each in incidents(tmp_path)] == ["raised"]


@backends
def test_trace_records_every_hop_up_to_the_crash(defective, tmp_path, backend):
    with guarded(tmp_path, "trace", backend) as guard, pytest.raises(IndexError, match="in self"):
        generate(guard(defective), SHORT, TRIGGER)
    (incident,) = incidents(tmp_path)
    start = [("logits_row_broken", None), (RECOVERED, VOCAB_SIZE)]
    chain = [(hop["event"], hop["value"]) for hop in incident.hops]
    assert chain == start + CHAINS[defective.config.defect]
    assert incident.outcome == "engine_stopped"
    for write in stored(tmp_path, "update_async_output_token_ids"):
        assert (write["num_sampled_ids"], write["num_placeholders"]) == (1, 3)
        assert write["first_placeholder"] == incident.first["position"]


@pytest.mark.parametrize("method", ["draft_model", "eagle", "ngram"])
def test_async_output_under_drop_never_stalls(model, drafters, expected, tmp_path, method):
    sizes = {"max_model_len": 64, "block_size": 4, "num_blocks": 24, "max_num_seqs": 4}
    engine = new_engine(model, defect="async-output", **sizes, **drafters[method])
    listen(engine, step_begin=lambda number, ids: number < 2000 or pytest.fail("it has stalled"))
    triggers = [
        TRIGGER | {"prompt": "yes.no." * 3, "seed": n, "presence_penalty": n % 2} for n in range(22)
    ]
    with guarded(tmp_path, "drop") as guard:
        outputs = generate(guard(engine), *(body for each in triggers for body in (SHORT, each)))
    assert [output.token_ids for output in outputs[::2]] == [expected] * 22
    assert [output.finish_reason for output in outputs[1::2]] == ["error"] * 22
    assert is_idle(engine)


@pytest.mark.parametrize("policy", ["drop", "clamp", "trace"])
def test_a_request_that_the_engine_would_fail_anyway_is_in_the_trace(model, tmp_path, policy):
    with guarded(tmp_path, policy) as guard:
        (faulty,) = generate(guard(new_engine(model, draft_model=model)), TRIGGER)
    (incident,) = incidents(tmp_path)
    assert faulty.finish_reason == "error"
    assert (incident.cause, incident.outcome) == ("all_masked_logits", "request_failed")


def test_clean_requests_are_untouched_and_unrecorded(model, drafter, loop, tmp_path):
    bodies = [
        SHORT | {"prompt": "abab" * 20, "temperature": 1, "seed": 3, "presence_penalty": 1},
        TRIGGER | {"min_tokens": 1},
        SHORT,
    ]
    options = {"max_num_batched_tokens": 16, **drafter, **loop}
    unguarded = generate(new_engine(model, **options), *bodies)
    with guarded(tmp_path, "assert") as guard:
        outputs = generate(guard(new_engine(model, **options)), *bodies)
    assert [each.token_ids for each in outputs] == [each.token_ids for each in unguarded]
    assert [record["event"] for record in stored(tmp_path)] == ["probes_attached"]


PLANTS = {
    "drafts": (lambda ids: ids[0, 1:].fill_(VOCAB_SIZE), "draft_output", "continued"),
    "rotation": (lambda ids, _: ids[0].fill_(-1), "set_inputs_first_pass", "continued"),
    "sampled": (lambda ids, _: ids[0, 1].fill_(VOCAB_SIZE), "sampler_output", "continued"),
    "model_inputs": (lambda batch: batch.input_ids[0].fill_(-1), "model_inputs", "request_failed"),
    "async_output": (
        lambda request_id, ids, fields: ids.__setitem__(-1, 2**40),
        "update_async_output_token_ids",
        "request_failed",
    ),
}


@backends
@pytest.mark.parametrize("point", PLANTS)
def test_drop_contains_an_id_planted_at_any_point(model, expected, tmp_path, point, backend):
    plant, origin, outcome = PLANTS[point]
    engine = new_engine(model, draft_model=model, num_speculative_tokens=2)
    listen(engine, **{point: on_call(3 if point == "async_output" else 2, plant)})
    with guarded(tmp_path, "drop", backend) as guard:
        victim, bystander = generate(guard(engine), SHORT, SHORT)
    (incident,) = incidents(tmp_path)
    assert (incident.request_id, incident.origin, incident.outcome) == ("r0", origin, outcome)
    assert bystander.token_ids == expected
    assert victim.token_ids == expected[: len(victim.token_ids)]
    assert victim.finish_reason == ("length" if outcome == "continued" else "error")


@pytest.mark.parametrize("point", sorted(PLANTS.keys() - {"sampled"}))
def test_unguarded_those_planted_ids_kill_the_engine(model, point):
    engine = new_engine(model, draft_model=model, num_speculative_tokens=2)
    listen(engine, **{point: on_call(3 if point == "async_output" else 2, PLANTS[point][0])})
    with pytest.raises(IndexError):
        generate(engine, SHORT, SHORT)


def test_kv_of_a_clamped_input_stays_out_of_the_prefix_cache(model, expected, tmp_path):
    engine = new_engine(model, block_size=2)
    with guarded(tmp_path, "clamp") as guard, inject("model_inputs", -1):
        generate(guard(engine), SHORT)
        (later,) = generate(engine, SHORT)
    assert (later.request.num_cached, later.token_ids) == (0, expected)


def test_an_error_in_a_probe_is_reported_and_serving_goes_on(
    model, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(builtin.Listener, "next_tokens", lambda *_: 1 / 0)
    with guarded(tmp_path, "drop") as guard:
        assert generate(guard(new_engine(model)), SHORT)[0].token_ids == expected
    assert stored(tmp_path, "probe_error")[0]["error"] == "ZeroDivisionError"
