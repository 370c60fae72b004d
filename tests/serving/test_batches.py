"""The four promises on the engine behind `generate_batch`, with logprobs and more features."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import transformers
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig, Qwen2ForCausalLM
from transformers.generation.continuous_batching import input_outputs
from transformers.generation.continuous_batching.offloading_manager import OffloadingManager

from tests.differential import promises
from tests.differential.promises import FAILED, HUNG, OK, Sample, Served
from tests.serving import planted
from tests.serving.rows import FAULTS, LONG, NEIGHBOURS, NEW_TOKENS, PAGE, SHARED, tiny_model
from tests.support.programs import V, run
from tokensan.probes.adapters.transformers.batching import kv

CLEAN = [*NEIGHBOURS, LONG]
SIZES = {"page_size": PAGE, "num_blocks": 40, "max_batch_tokens": 64, "return_logprobs": True}
WINDOWS = {
    "kind": Qwen2ForCausalLM,
    "use_sliding_window": True,
    "sliding_window": 6,
    "max_window_layers": 1,
}
# Each has the settings of the batching, of the model, and of the guard.
FEATURES = {
    "prefix cache": ({}, {}, {}),
    "chunked prefill": ({"max_batch_tokens": 7, "allow_block_sharing": False}, {}, {}),
    "preemption": ({"num_blocks": 11}, {}, {}),
    "async batching": ({"use_async_batching": True}, {}, {}),
}
WIDE = {
    "async batching, chunks": ({"use_async_batching": True, "max_batch_tokens": 9}, {}, {}),
    "window, eager attention": ({}, {**WINDOWS, "attn_implementation": "eager"}, {}),
    "chunks first": ({"max_batch_tokens": 9, "scheduler_type": "prefill_first"}, {}, {}),
    "the GPU's kernels": ({}, {}, {"backend": "triton"}),
    "compiled, padded": (
        {"decode_compile_config": CompileConfig(backend="aot_eager", mode=None, dynamic=True)},
        {},
        {},
    ),
}


@pytest.fixture(autouse=True)
def _planted_and_quick():
    """Async batching asks for a GPU's streams. On a CPU there is nothing to wait for."""
    methods = ("__init__", "synchronize", "record_event", "wait_event")
    done = type("Done", (), dict.fromkeys(methods, lambda *_, **__: None))
    with (
        planted.faults(),
        planted.faults(Qwen2ForCausalLM),
        mock.patch("gc.collect"),  # each manager's `stop` calls it
        mock.patch.object(torch, "Event", done),
        mock.patch.object(input_outputs, "create_device_stream", done),
        mock.patch.object(
            input_outputs.ContinuousBatchingAsyncIOs, "_supported_device_types", ("cpu",)
        ),
    ):
        yield


def sample_of(output):
    if output is None:
        return Sample(HUNG, [], [])
    return Sample(FAILED if output.error else OK, output.generated_tokens, output.logprobs)


@contextlib.contextmanager
def engine(model, **options):
    config = ContinuousBatchingConfig(**SIZES | options, per_request_processors=True)
    with model.continuous_batching_context_manager(continuous_batching_config=config) as manager:
        yield manager


def serve(manager, requests, plan=()):
    """Serve (id, prompt, temperature) together."""
    planted.plan.clear()
    planted.plan.update(plan, together=len(requests))
    for name, prompt, temperature in requests:
        manager.add_request(prompt, name, NEW_TOKENS, temperature=temperature or 1.0)
    outputs = {}
    while len(outputs) < len(requests) and (output := manager.get_result(timeout=30)):
        outputs[output.request_id] = output
    return [sample_of(outputs.get(name)) for name, *_ in requests]


def alone(model):
    with engine(model, allow_block_sharing=False) as manager:
        return [serve(manager, [("alone", prompt, 0)])[0] for prompt in CLEAN]


def waves_of(manager, name, right):
    """Return a wave with the fault, and one of the same prompts afterwards."""
    fault = FAULTS[name]
    asked = [(f"[{name}] {n}", prompt, 0) for n, prompt in enumerate(NEIGHBOURS)]
    asked.insert(1, (f"[{name}] faulty", fault.prompt, fault.temperature))
    samples = serve(manager, asked, fault.plan(len(asked)))
    rights = [right[0], right[-1], *right[1:-1]]
    wave = [
        Served(request[0], [got], [each], fault.expected if "faulty" in request[0] else None)
        for request, got, each in zip(asked, samples, rights, strict=True)
    ]
    asked = [(f"[{name}] later {n}", prompt, 0) for n, prompt in enumerate(CLEAN)]
    later = zip(asked, serve(manager, asked), right, strict=True)
    return {name: wave, f"after {name}": [Served(a[0], [got], [each]) for a, got, each in later]}


def harm(waves):
    return [each for name, wave in waves.items() for each in promises.harm(name, wave, 1e-3)]


def greedy_model(**options):
    """It has a temperature all the same, so that one can overflow."""
    model = tiny_model(**options)
    model.generation_config.update(do_sample=False, temperature=None, top_k=None)
    warper = transformers.TemperatureLogitsWarper(0.9)
    model._get_logits_processor = lambda _: transformers.LogitsProcessorList([warper])
    return model


@pytest.mark.parametrize(
    "feature", [*FEATURES, *(pytest.param(each, marks=pytest.mark.wide) for each in WIDE)]
)
def test_the_promises_hold(feature):
    batching, options, settings = (FEATURES | WIDE)[feature]
    model, waves = greedy_model(**options), {}
    right = alone(model)

    def program():
        with engine(model, **batching) as manager:
            for name in FAULTS:
                waves.update(waves_of(manager, name, right))
            return manager.batch_processor.cache.cache_tensor.view(model.dtype).clone()

    offload = OffloadingManager._offload_to_cpu  # every preemption passes it
    with mock.patch.object(OffloadingManager, "_offload_to_cpu", autospec=True) as preempted:
        preempted.side_effect = offload
        ended = run(program, **settings)
    assert ended.error is None
    assert preempted.called == (feature == "preemption")
    broken = [*harm(waves), *promises.untruths(waves, ended.incidents)]
    assert not broken, "\n".join(map(str, broken[:5]))
    assert len(ended.incidents) == len(FAULTS)
    assert ended.result.isfinite().all()  # no NaN is left in a freed block


@pytest.mark.parametrize(
    ("fault", "promise"),
    [
        ("bad prompt id", 3),
        ("masked row", 2),
        ("overflowing temperature", 2),
        ("one-off NaN logits", 2),
        ("one-off NaN values of the prompt", 3),
    ],
)
def test_without_the_guard_a_promise_breaks(fault, promise):
    model = greedy_model()
    right = alone(model)
    with engine(model) as manager:
        assert promise in {each.promise for each in harm(waves_of(manager, fault, right))}


def test_without_the_guard_a_nan_harms_later_requests_through_the_prefix_cache():
    model, name = greedy_model(), "one-off NaN values of the prompt"
    right = alone(model)
    with engine(model) as manager:
        assert f"after {name}" in {each.wave for each in harm(waves_of(manager, name, right))}


def batch(model, prompts, new_tokens=NEW_TOKENS, forks=1, **options):
    config = GenerationConfig(max_new_tokens=new_tokens, eos_token_id=-1, do_sample=forks > 1)
    config.update(num_return_sequences=forks, top_k=1 if forks > 1 else None)
    planted.plan["together"] = len(prompts)
    outputs = model.generate_batch(prompts, config, ContinuousBatchingConfig(**SIZES | options))
    return [*map(sample_of, outputs.values())]


def ends(samples):
    return [each.end for each in samples]


def test_a_sequence_that_outgrows_the_position_table_fails_alone():
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 20}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=V, **sizes)).eval()
    prompts = [[1, 2], SHARED * 2, [3]]
    assert ends(batch(model, prompts)) == [FAILED] * 3  # the control
    ended = run(lambda: batch(model, prompts))
    assert ends(ended.result) == [OK, FAILED, OK]
    assert ended.result[0].tokens == batch(model, prompts[:1])[0].tokens
    assert (ended.incident["request_id"], ended.incident["cause"]) == ("req_1", "position_overflow")


@pytest.mark.parametrize("value", [V, -100, 2**40])
def test_a_bad_prompt_fails_with_its_forks(value):
    model, prompts = tiny_model(), [SHARED, [3, value]]
    assert OK not in ends(batch(model, prompts, forks=2))  # the control
    ended = run(lambda: batch(model, prompts, forks=2))
    assert (ends(ended.result), ended.incident["value"]) == ([OK, OK, FAILED, FAILED], value)


def test_forks_are_made_after_their_parent_read_a_neighbours_nan():
    model, prompts = tiny_model(), [SHARED, LONG]
    right = [each.tokens for each in batch(model, prompts, forks=2)]

    def program():
        planted.plan.update(fault="keys", position=len(LONG) - 3, times=1)
        return [each.tokens for each in batch(model, prompts, forks=2)]

    assert program() != right  # the control
    assert run(program).result == right


@pytest.mark.parametrize(
    ("policy", "settings", "outcome", "harms_others"),
    [
        ("drop", {"recover": False}, "request_failed", False),
        ("clamp", {}, "clamped", False),
        ("trace", {}, "observed", True),
    ],
)
def test_the_other_policies_meet_a_nan_that_spreads(policy, settings, outcome, harms_others):
    model, prompts = tiny_model(), [SHARED, LONG]
    right = batch(model, prompts)[0].tokens
    planted.plan.update(fault="keys", position=len(LONG), times=math.inf)
    ended = run(lambda: batch(model, prompts), policy, **settings)
    assert (ended.result[0].tokens != right) == harms_others
    assert {each["outcome"] for each in ended.incidents} == {outcome}


def test_under_clamp_a_bad_prompt_goes_on_with_the_nearest_id():
    model = tiny_model()
    ended = run(lambda: batch(model, [[*SHARED, 2**40, *SHARED]]), "clamp")
    assert ended.result == batch(model, [[*SHARED, V - 1, *SHARED]])
    assert ended.incident["outcome"] == "clamped"


def test_neighbours_live_even_if_the_source_of_a_nan_is_not_found():
    model, prompts = tiny_model(), [SHARED, LONG, [4, 4]]
    right = [each.tokens for each in batch(model, prompts)]
    planted.plan.update(fault="keys", position=len(LONG), times=math.inf)
    with mock.patch.object(kv, "first_broken_layer", return_value=0):
        samples = run(lambda: batch(model, prompts)).result
    assert ends(samples) == [OK, FAILED, OK]
    assert [each.tokens for each in samples[::2]] == right[::2]


def test_a_nan_in_a_shared_block_of_the_prefix_cache_is_removed():
    model = greedy_model()
    right = alone(model)

    def program():
        with engine(model) as manager:
            serve(manager, [("first", LONG, 0)])
            (allocator,) = manager.batch_processor.cache.cache_allocators.values()
            (block,) = allocator.match_prefix_blocks(SHARED)
            allocator._copy_view[block].view(model.dtype)[0] = math.nan
            samples = serve(manager, [(str(n), each, 0) for n, each in enumerate(CLEAN)])
        return [got.tokens == each.tokens for got, each in zip(samples, right, strict=True)]

    assert not any(program())  # the control
    assert all(run(program).result)


@pytest.mark.parametrize("prompt", [[3, V], LONG], ids=["bad id", "NaN"])
def test_under_assert_the_engine_stops(prompt):
    planted.plan.update(fault="logits", position=len(LONG), times=math.inf)
    ended = run(lambda: batch(tiny_model(), [SHARED, prompt]), "assert")
    assert (ends(ended.result), ended.incident["outcome"]) == ([FAILED] * 2, "raised")


@pytest.mark.parametrize("is_healthy_between", [False, True])
def test_the_breaker_stops_only_an_engine_that_serves_nobody(is_healthy_between):
    def program():
        with engine(greedy_model()) as manager:
            for last in (1, 2):
                plan = {"fault": "logits", "position": len(LONG), "times": math.inf}
                serve(manager, [(f"faulty {last}", [*LONG, last], 0)], plan)
                if is_healthy_between:
                    serve(manager, [("clean", SHARED, 0)])
        return manager.background_thread_status.fatal_error

    assert (run(program, breaker=2).result is None) == is_healthy_between


def test_a_version_that_does_not_fit_is_left_alone_with_a_warning(monkeypatch, capfd):
    monkeypatch.delattr(planted.ContinuousBatchProcessor, "warmup")
    model, config = tiny_model(), ContinuousBatchingConfig(**SIZES)
    ended = run(
        lambda: model.generate_batch([SHARED], None, config, warmup=False, max_new_tokens=2)
    )
    assert ends(map(sample_of, ended.result.values())) == [OK]
    assert "continuous batching is not guarded" in capfd.readouterr().err


def test_clean_sampling_draws_the_same_tokens():
    def program():
        planted.plan["together"] = len(CLEAN)
        config = ContinuousBatchingConfig(**SIZES, seed=1)
        outputs = tiny_model().generate_batch(CLEAN, None, config, max_new_tokens=NEW_TOKENS)
        return [*map(sample_of, outputs.values())]

    assert run(program) == (program(), None, [])
