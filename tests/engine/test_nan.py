"""A NaN in the built-in engine is traced to its origin, and its request healed."""

import random

import pytest
import torch

from tests.faults.models import with_edit
from tests.support.engine import BYSTANDER, generate, guarded, listen, new_engine, write_tiny_model
from tests.support.traces import assemble
from tests.support.wrapped import stored
from tokensan.exporters.spans import SpanBuilder
from tokensan.probes.attaching.own_errors import EngineStopped
from tokensan.probes.diagnosis.nan.searches import BURST
from tokensan.probes.guard.errors import InvalidTokenError
from tokensan.tracer.read.tracker import IncidentTracker
from tokensan.tracer.report.text_report import render_incident

LAYERS = 6
SHORT = BYSTANDER | {"max_tokens": 10, "prompt": [*range(300, 320)]}
MODULES = [f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "k_norm")]
MODULES += ["mlp.up_proj", "mlp.down_proj", "input_layernorm", "post_attention_layernorm"]


def edited(folder, edit):
    return with_edit(write_tiny_model(folder / "model", layers=LAYERS), edit)


def with_nan(folder, name, index=3):
    return edited(folder, lambda weights: weights[name][index].fill_(torch.nan))


def incidents(folder):
    """All but the one that a broken weight gets as the engine starts."""
    at_start = [each for each in stored(folder, "weight_broken") if each["request_id"] is None]
    records = [each for each in stored(folder) if each not in at_start]
    return [incident for incident in assemble(records) if not incident.is_notice]


def origin_in(model, folder, policy="drop", **options):
    with guarded(folder, policy) as guard:
        generate(guard(new_engine(model, **options)), SHORT)
    assert stored(folder, "probe_error") == []
    return incidents(folder)[0].detail("nan_origin")


@pytest.mark.parametrize("seed", range(18))
def test_a_nan_weight_is_named(tmp_path, seed):
    layer, module = random.Random(seed).randrange(LAYERS), MODULES[seed % len(MODULES)]
    model = with_nan(tmp_path, f"model.layers.{layer}.{module}.weight")
    assert origin_in(model, tmp_path, ["drop", "clamp", "trace"][seed % 3]) == {
        "layer": layer,
        "position": 0,
        "module": f"layers.{layer}.{module}",
        "parameter": f"layers.{layer}.{module}.weight",
        "kind": "weight",
        "dtype": "float32",
        "affects_everyone": True,
        "repeated": True,
    }


@pytest.mark.parametrize(
    ("name", "index", "position"), [("model.embed_tokens", 307, 7), ("lm_head", 5, 19)]
)
def test_a_nan_in_the_embedding_or_the_head_has_no_layer(tmp_path, name, index, position):
    origin = origin_in(with_nan(tmp_path, f"{name}.weight", index), tmp_path)
    assert (origin["layer"], origin["position"], origin["kind"]) == (None, position, "weight")
    assert origin["module"] == name.removeprefix("model.")
    assert origin.get("affects_everyone", False) == (name == "lm_head")


def test_an_overflow_is_told_from_a_broken_weight(tmp_path):
    def enlarge(weights):
        weights["model.layers.3.mlp.up_proj.weight"] *= 1000
        weights["model.layers.3.mlp.down_proj.weight"] *= 1000

    origin = origin_in(edited(tmp_path, enlarge), tmp_path, dtype="float16")
    assert (origin["layer"], origin["kind"], origin["dtype"]) == (3, "overflow", "float16")
    assert (origin["module"], origin["parameter"]) == ("layers.3.mlp.down_proj", None)


def test_a_nan_that_spread_from_a_drafts_row_is_not_blamed_on_the_device(tmp_path, loop):
    sound = write_tiny_model(tmp_path / "sound", layers=LAYERS)
    first_draft = generate(new_engine(sound), SHORT)[0].token_ids[1]
    model = with_nan(tmp_path, "model.embed_tokens.weight", first_draft)
    origin = origin_in(model, tmp_path, draft_model=sound, **loop)
    assert (origin["layer"], origin["position"], origin["kind"]) == (None, None, "unknown")
    assert origin["between"] == ["the embedding's input", "the KV of layer 1"]
    report = " ".join(render_incident(incidents(tmp_path)[0]).split())
    assert "without speculative decoding" in report and "device" not in report


def test_the_search_can_be_turned_off(tmp_path):
    model = with_nan(tmp_path, "model.layers.2.mlp.up_proj.weight")
    with guarded(tmp_path, "drop", TOKENSAN_NAN_ORIGIN="0") as guard:
        (output,) = generate(guard(new_engine(model)), SHORT)
    assert (output.finish_reason, stored(tmp_path, "nan_origin")) == ("error", [])


def test_assert_raises_with_the_origin_on_record(tmp_path):
    with pytest.raises(InvalidTokenError):
        origin_in(with_nan(tmp_path, "model.layers.2.mlp.up_proj.weight"), tmp_path, "assert")
    assert incidents(tmp_path)[0].detail("nan_origin")["layer"] == 2


def test_in_a_storm_beside_a_healthy_request_the_rest_say_why_they_have_no_origin(tmp_path):
    engine = new_engine(with_nan(tmp_path, "model.embed_tokens.weight", 4))
    healthy = SHORT | {"max_tokens": 40}
    (expected,) = generate(engine, healthy)
    storm = [{**SHORT, "prompt": [4, n + 5]} for n in range(50)]
    with guarded(tmp_path, "drop") as guard:
        got, *_ = generate(guard(engine), healthy, *storm)
    origins = [each.detail("nan_origin") for each in incidents(tmp_path)]
    assert got.token_ids == expected.token_ids
    assert [each["module"] for each in origins].count("embed_tokens") == BURST
    assert sum("too many requests" in each.get("missing", "") for each in origins) == 50 - BURST
    assert engine.scheduler.pool.num_free == engine.scheduler.pool.num_blocks


def test_the_breaker_waits_for_the_origin(tmp_path):
    engine = new_engine(with_nan(tmp_path, "model.layers.2.mlp.up_proj.weight"))
    settings = {"TOKENSAN_BREAKER": "2", "TOKENSAN_RECOVER": "0"}
    with guarded(tmp_path, "drop", **settings) as guard, pytest.raises(EngineStopped):
        generate(guard(engine), SHORT, SHORT | {"prompt": [7, 8]})
    assert [each.detail("nan_origin")["layer"] for each in incidents(tmp_path)] == [2, 2]


def test_an_extreme_parameter_is_not_blamed_for_the_models_nan(tmp_path):
    engine = new_engine(with_nan(tmp_path, "model.layers.2.mlp.up_proj.weight"))
    with guarded(tmp_path, "drop") as guard:
        generate(guard(engine), SHORT | {"temperature": 1e-7})
    assert [each.cause for each in incidents(tmp_path)] == ["nan_logits"]


def break_once(engine, due):
    """`due` maps a client's id to the output length at which its KV gets a NaN."""

    def step_end():
        for request in engine.scheduler.running:
            times = due.get(request.origin.client_id)
            if times and request.num_generated >= times[0] and request.steps_in_flight:
                times.pop(0)
                engine.cache[-1][request.blocks[0] * engine.config.block_size, -1] = torch.nan

    listen(engine, step_end=step_end)
    return engine


@pytest.mark.parametrize("recover", ["0", "1"])
def test_every_request_with_a_one_off_nan_is_healed(model, drafter, loop, tmp_path, recover):
    dice = random.Random(0)
    bodies = [SHORT | {"prompt": [n + 5] * 5, "max_tokens": 20} for n in range(40)]
    due = {f"r{n}": [dice.randrange(5)] for n in dice.sample(range(40), 4)}
    expected = [each.token_ids for each in generate(new_engine(model), *bodies)]
    engine = break_once(new_engine(model, max_num_seqs=8, **drafter, **loop), due)
    with guarded(tmp_path, "drop", TOKENSAN_RECOVER=recover) as guard:
        outputs = generate(guard(engine), *bodies)
    harmed = {f"r{n}" for n, each in enumerate(outputs) if each.token_ids != expected[n]}
    assert harmed == (set() if recover == "1" else due.keys())
    outcome = "recovered" if recover == "1" else "request_failed"
    found = incidents(tmp_path)
    assert {each.request_id: each.outcome for each in found} == dict.fromkeys(due, outcome)
    assert {each.detail("nan_origin")["kind"] for each in found} == {"transient"}
    assert engine.scheduler.pool.num_free == engine.scheduler.pool.num_blocks


def test_a_request_is_computed_again_only_once(model, tmp_path):
    engine = break_once(new_engine(model, async_scheduling=False), {"r0": [2, 6]})
    with guarded(tmp_path, "drop") as guard:
        (output,) = generate(guard(engine), SHORT)
    assert (output.finish_reason, engine.scheduler.num_preemptions) == ("error", 1)
    assert [each.outcome for each in incidents(tmp_path)] == ["request_failed"]


def test_a_masked_row_is_never_retried(model, tmp_path):
    engine = new_engine(model)
    listen(engine, logits=lambda logits, last: logits.fill_(-torch.inf))
    with guarded(tmp_path, "drop") as guard:
        (output,) = generate(guard(engine), SHORT)
    assert (output.finish_reason, engine.scheduler.num_preemptions) == ("error", 0)


def test_a_live_export_waits_for_the_second_try_and_shows_the_origin_first(model, tmp_path):
    engine = break_once(new_engine(model), {"r0": [2]})
    with guarded(tmp_path, "drop") as guard:
        generate(guard(engine), SHORT)
    tracker = IncidentTracker()
    for record in stored(tmp_path):
        if record["event"] == "request_outcome":
            assert tracker.closed(now=60) == []
        tracker.add(record, now=0)
    closed = [each for each in tracker.closed(now=120) if not each.is_notice]
    spans = SpanBuilder().of_incident(*closed, tracker.history)
    root, first, *_ = sorted(spans, key=lambda span: (span.start, -span.duration))
    assert root.tags["tokensan.outcome"] == "recovered"
    assert (first.name, first.tags["tokensan.nan_origin.position"]) == ("nan_origin", 0)


def test_rotation_may_leave_any_one_record_of_a_healed_request(model, tmp_path):
    with guarded(tmp_path, "drop") as guard:
        generate(guard(break_once(new_engine(model), {"r0": [2]})), SHORT)
    left = {each["event"]: [*assemble([each])] for each in stored(tmp_path)}
    assert left["request_retried"] == []
    assert "between the input of layer 1" in render_incident(*left["nan_origin"])
