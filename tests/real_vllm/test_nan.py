"""A NaN in real vLLM: its origin is found, its blocks are zeroed, and its request is healed."""

import random

import pytest

from tests.real_vllm import checkpoints, checks
from tests.real_vllm.engines import EngineDied
from tests.real_vllm.origin_sweep import INSIDE, origins_of, plant
from tests.real_vllm.rig import V1_17, V1_24, V2_24, V2_36
from tests.real_vllm.traffic import bystander, planted, victim

LAYERS = 6
PROMPT = [*range(300, 320)]
MODULES = ["self_attn.qkv_proj", "self_attn.o_proj", "self_attn.k_norm", "mlp.gate_up_proj"]
MODULES += ["mlp.down_proj", "input_layernorm", "post_attention_layernorm"]
WHOLE_PAGES = {"CPU_RIG_WHOLE_PAGES": "1"}
runners = pytest.mark.parametrize("runner", [pytest.param(V1_17, marks=pytest.mark.wide), V2_36])


@pytest.fixture
def deep(start):
    def start_engine(runner, policy="drop", environment=None, **options):
        environment = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1", **(environment or {})}
        return start(runner, policy, environment, model=checkpoints.deep(), **options)

    return start_engine


def origins(engine, *faults, max_tokens=2):
    """Plants each fault in turn, and gives the `nan_origin` of a request that meets it."""
    requests = [victim(prompt=PROMPT, max_tokens=max_tokens) for _ in faults]
    for fault, request in zip(faults, requests, strict=True):
        plant(engine, **fault)
        engine.run(request)
    return origins_of(engine, requests)


def fields(origin, *names):
    return origin and tuple(origin[name] for name in names)


def weight_sweep(layers=range(LAYERS), seed=0):
    dice = random.Random(seed)
    places = [(dice.choice(layers), module) for module in MODULES]
    places += [(layer, dice.choice(MODULES)) for layer in layers]
    return [(layer, f"model.layers.{layer}.{module}.weight") for layer, module in places]


def assert_weights_are_named(engine, sweep, **where):
    found = origins(engine, *({"how": "weight", "name": name, **where} for _, name in sweep))
    assert [fields(each, "layer", "parameter") for each in found] == sweep
    assert {each["kind"] for each in found} == {"weight"}
    return found


def assert_other_births_are_placed(engine):
    """The embedding, the head, and a one-off NaN on either side of the middle of the model."""
    layers = range(LAYERS // 2 - 2, LAYERS // 2 + 1)
    found = origins(
        engine,
        {"how": "weight", "name": "model.embed_tokens.weight", "index": 307},
        {"how": "weight", "name": "lm_head.weight"},
        *(
            {"how": "one_off", "module": f"model.layers.{n}.mlp", "faults": [(305, 5)]}
            for n in layers
        ),
    )
    assert [fields(each, "layer", "parameter") for each in found] == [
        (None, "model.embed_tokens.weight"),
        (None, "lm_head.weight"),
        *((layer, None) for layer in layers),
    ]
    assert [each["position"] for each in found[2:]] == [5] * len(layers)


@pytest.mark.parametrize("runner", [V1_17, V1_24, V2_24, V2_36])
def test_a_nan_weight_is_named(deep, runner):
    engine = deep(runner)
    found = assert_weights_are_named(engine, weight_sweep())
    assert {fields(each, "position", "affects_everyone") for each in found} == {(0, True)}
    assert "not the requests' fault" in " ".join(engine.trace.explain().split())


@pytest.mark.parametrize(
    ("runner", "policy"), [(V1_17, "drop"), (V2_36, "clamp"), (V2_36, "trace")]
)
def test_the_embedding_the_head_and_one_off_nans(deep, runner, policy):
    dice = random.Random(policy)
    rows = [dice.randrange(1, 19) for _ in range(2)]
    one_offs = [(dice.randrange(LAYERS - 1), dice.randrange(20)) for _ in range(4)]
    found = origins(
        deep(runner, policy),
        *({"how": "weight", "name": "model.embed_tokens.weight", "index": 300 + n} for n in rows),
        {"how": "weight", "name": "lm_head.weight"},
        *(
            {
                "how": "one_off",
                "module": f"model.layers.{layer}.{dice.choice(['mlp', 'self_attn.o_proj'])}",
                "faults": [(300 + position, position)],
            }
            for layer, position in one_offs
        ),
    )
    assert [fields(each, "layer", "position", "module", "kind") for each in found] == [
        *((None, row, "model.embed_tokens", "weight") for row in rows),
        (None, 19, "lm_head", "weight"),
        *((layer, position, None, "transient") for layer, position in one_offs),
    ]
    assert all("between" in each for each in found[3:])


@runners
def test_a_nan_that_spread_from_a_drafts_row_is_not_put_a_layer_too_late(deep, runner):
    engine, layers = deep(runner, drafter="self"), [0, 2, LAYERS - 2]
    (undisturbed,) = engine.run(victim(prompt=PROMPT))
    first_draft = undisturbed.token_ids[1], len(PROMPT) + 1
    faults = [
        {"how": "one_off", "module": f"model.layers.{layer}.mlp", "faults": [first_draft]}
        for layer in layers
    ]
    ends = [f"the KV of layer {layer}" for layer in range(LAYERS)] + ["the logits"]
    found = origins(engine, *faults, max_tokens=6)
    assert [fields(each, "layer", "position", "kind", "between") for each in found] == [
        (None, None, "unknown", [ends[layer], ends[layer + 2]]) for layer in layers
    ]


@runners
def test_an_overflow_and_a_stale_block(deep, runner):
    layers = random.Random(0).sample(range(LAYERS), 4)
    found = origins(
        deep(runner, environment=WHOLE_PAGES, dtype="float16"),
        *(
            {"how": "overflow", "name": f"model.layers.{layer}.mlp.down_proj.weight"}
            for layer in layers
        ),
        *({"how": "stale", "layer": layer} for layer in layers),
    )
    assert [fields(each, "layer", "kind", "parameter", "dtype") for each in found] == [
        (layer, kind, None, "float16") for kind in ("overflow", "stale_cache") for layer in layers
    ]


@runners
def test_assert_raises_with_the_origin_on_record(deep, runner):
    engine = deep(runner, "assert")
    plant(engine, "weight", name="model.layers.4.mlp.down_proj.weight")
    with pytest.raises(EngineDied) as death:
        engine.run(victim())
    (incident,) = engine.trace.incidents()
    assert (death.value.kind, incident["outcome"]) == ("InvalidTokenError", "raised")
    assert incident["nan_origin"]["layer"] == 4


@pytest.mark.wide
@runners
def test_origins_with_two_tensor_parallel_ranks(deep, runner):
    engine = deep(runner, tensor_parallel_size=2)
    sweep = [each for each in weight_sweep() if "norm" not in each[1]][:5]
    assert_weights_are_named(engine, sweep, rank=1)
    assert_other_births_are_placed(engine)
    assert engine.call(f"{INSIDE}:broken_entries") == 0


@pytest.mark.parametrize("runner", [pytest.param(V1_17, marks=pytest.mark.wide), V2_36])
def test_origins_on_either_pipeline_stage(deep, runner):
    environment = {"CPU_RIG_WARM_UP": "1"} if runner.generation == 1 else {}
    engine = deep(runner, environment=environment, pipeline_parallel_size=2)
    assert_weights_are_named(engine, weight_sweep()[-LAYERS:])
    assert_other_births_are_placed(engine)
    assert engine.call(f"{INSIDE}:broken_entries") == 0


@runners
@pytest.mark.parametrize(
    ("policy", "drafter"),
    [
        pytest.param(None, None, marks=pytest.mark.wide),
        ("drop", None),
        ("clamp", None),
        ("drop", "eagle"),
    ],
)
def test_freed_blocks_harm_later_requests_only_without_the_guard(deep, runner, policy, drafter):
    options = {"num_gpu_blocks_override": 12, "max_model_len": 96, "drafter": drafter}
    engine = deep(runner, policy, WHOLE_PAGES, **options)
    later = [bystander(prompt=[400 + n] * 5, max_tokens=3) for n in range(4)]
    expected = checks.tokens(engine.run(*later))
    plant(engine, "weight", name="model.embed_tokens.weight", index=300)
    engine.run(*(victim(prompt=[300, *[500 + n] * 70], max_tokens=3) for n in range(2)))
    pairs = zip(checks.tokens(engine.run(*later)), expected, strict=True)
    harmed = sum(got != wanted for got, wanted in pairs)
    assert (harmed > 0) == (engine.call(f"{INSIDE}:broken_entries") > 0) == (policy is None)


@runners
@pytest.mark.parametrize("policy", [None, "drop"])
def test_sharers_of_a_prefix_are_harmed_only_without_the_guard(deep, runner, policy):
    """One shares only the sound first block, and the other also the one with the NaN."""
    engine, prompt = deep(runner, policy, WHOLE_PAGES), [*range(300, 334)]
    sharers = [bystander(prompt=prompt[:17]), bystander(prompt=prompt, join_at=1)]
    expected = checks.tokens(engine.run(*sharers))
    plant(engine, "one_off", module="model.layers.1.mlp", faults=[(320, 20)])
    faulty, *others = engine.run(victim(prompt=prompt), *sharers)
    assert (checks.tokens(others) == expected) == bool(policy)
    if policy:
        assert (faulty.finish_reason, faulty.token_ids[:1]) == ("length", expected[1][1][:1])
        assert engine.call(f"{INSIDE}:broken_entries") == engine.call("blocks_in_use") == 0


def run_with_one_off_nans(engine, count):
    """Gives the ids of the requests that met one, and of those whose tokens or end it changed."""
    dice = random.Random(0)
    requests = [victim(prompt=[400 + n] * (3 + n % 7), max_tokens=5) for n in range(count)]
    expected = engine.run(*requests, step_limit=200)
    faults = {}
    for n in dice.sample(range(count), max(count // 10, 2)):
        sequence = requests[n]["prompt"] + expected[n].token_ids
        position = len(sequence) - dice.choice([3, 4, 5, 6, 7])
        faults[requests[n]["request_id"]] = sequence[position], position
    plant(engine, "one_off", module="model.layers.2.mlp", faults=[*faults.values()])
    found, wanted = checks.tokens(engine.run(*requests, step_limit=200)), checks.tokens(expected)
    changed = {each["request_id"] for n, each in enumerate(requests) if found[n] != wanted[n]}
    return {*faults}, changed


@pytest.mark.wide
@runners
def test_one_off_nans_change_the_tokens_of_stock_vllm(deep, runner):
    faulty, changed = run_with_one_off_nans(deep(runner, None, WHOLE_PAGES), 10)
    assert faulty <= changed


@runners
@pytest.mark.parametrize(
    "options", [{}, {"drafter": "eagle", "drafts": 2}, {"async_scheduling": False}], ids=str
)
def test_one_off_nans_are_healed_and_a_lasting_one_is_not(deep, runner, options):
    engine = deep(runner, environment=WHOLE_PAGES, **options)
    faulty, changed = run_with_one_off_nans(engine, 10)
    assert changed == set()
    assert [each["outcome"] for each in engine.trace.incidents()] == ["recovered"] * len(faulty)

    plant(engine, "weight", name="model.layers.1.mlp.down_proj.weight")
    checks.assert_failed_by_guard(*engine.run(lasting := victim()))
    assert engine.trace.incidents(lasting["request_id"])[0]["outcome"] == "request_failed"
    assert engine.call("blocks_in_use") == 0
    checks.assert_guard_is_sound(engine.trace)


@pytest.mark.parametrize("policy", ["clamp", "trace"])
def test_an_engine_that_vllms_own_nan_check_stops_is_reported_as_stopped(start, policy):
    """Under `drop` it lives: see the differential test."""
    engine = start(V2_36, policy, {"VLLM_RAISE_ON_LOGIT_NANS": "1"})
    faulty = planted("logits", "nan")
    assert checks.symptom(engine, faulty) == "RuntimeError"
    assert checks.only_incident(engine.trace, faulty)["outcome"] == "engine_stopped"


def test_a_recomputation_is_in_no_request_metric(deep):
    options = {"kv_offloading_size": 0.02}

    def counters(**settings):
        engine = deep(V2_36, environment=settings, disable_log_stats=False, **options)
        plant(engine, "weight", name="model.embed_tokens.weight", index=307)
        engine.run(victim(prompt=PROMPT), bystander())
        found = engine.call("counters")
        steady = {name: value for name, value in found.items() if "time" not in name}
        return len(engine.trace.records("nan_origin")), steady

    searches, without = counters(TOKENSAN_NAN_ORIGIN="0")
    assert searches == 0
    assert without["vllm:generation_tokens"] and without["vllm:external_prefix_cache_queries"]
    assert counters() == (1, without)


def test_a_recomputation_that_waits_or_is_preempted_is_in_no_gauge(deep):
    options = {"num_gpu_blocks_override": 8, "max_model_len": 112, "max_num_batched_tokens": 8}
    options["scheduler_reserve_full_isl"] = False
    engine = deep(V2_36, environment={"TOKENSAN_RECOVER": "0"}, disable_log_stats=False, **options)
    engine.call("tests.real_vllm.inside.request_counts:watch")
    plant(engine, "weight", name="model.embed_tokens.weight", index=363)
    growing = [bystander(max_tokens=50, prompt=[*range(500, end)]) for end in (514, 502)]
    engine.run(*growing, victim(prompt=[*range(300, 364)]), step_limit=300)
    told, of_clients, of_hidden = engine.call("tests.real_vllm.inside.request_counts:seen")
    assert of_hidden == {"running", "waiting", "preempted"}
    assert told == of_clients


def test_the_breaker_waits_for_the_origin(deep):
    engine = deep(V2_36, environment={"TOKENSAN_BREAKER": "1", "TOKENSAN_RECOVER": "0"})
    plant(engine, "weight", name="model.layers.4.mlp.down_proj.weight")
    assert checks.symptom(engine, victim()) == "EngineStopped"
    assert engine.trace.incidents()[0]["nan_origin"]["layer"] == 4
