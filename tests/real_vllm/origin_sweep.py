"""Plants broken weights, overflows and one-off NaNs in each family of models, at seeded places."""

import random
from collections.abc import Callable
from typing import NamedTuple

from tests.differential.origins import Planted, judge
from tests.real_vllm import checks, other_checkpoints
from tests.real_vllm.rig import COMPILED, DEVICE_PATH
from tests.real_vllm.traffic import bystander, victim

INSIDE = "tests.real_vllm.inside.nan"
PROMPT = [*range(300, 340)]  # longer than the sliding window
ENVIRONMENT = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}

_LAYER = "model.layers.{}."
_DENSE = ["self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"]
_NORMS = ["input_layernorm", "post_attention_layernorm"]
_TOWER = "vision_tower.vision_model.encoder.layers.0."


class Family(NamedTuple):
    options: Callable[[], dict]  # of `LLM`
    modules: list[str]  # that have a weight
    overflows: list[str]
    one_offs: list[str]
    request: Callable[[], dict] = dict


def _in_layers(layers, names, prefix=_LAYER):
    return [prefix.format(layer) + name for layer in layers for name in names]


def _dense(options, layers=range(other_checkpoints.LAYERS)):
    parts = [*_DENSE, *_NORMS], ["self_attn.o_proj", "mlp.down_proj"]
    one_offs = _in_layers(layers[:-1], ["mlp"] * options().get("enforce_eager", True))
    return Family(options, *(_in_layers(layers, each) for each in parts), one_offs)


def _llama(**options):
    return lambda: {"model": other_checkpoints.llama(), "dtype": "float16", **options}


FAMILIES = {
    "Llama, with a drafter": _dense(_llama(drafter="self", drafts=2)),
    "Llama, compiled": _dense(
        lambda: {"model": other_checkpoints.llama(), **COMPILED},
    ),
    "mixture of experts, on two ranks": Family(
        lambda: {
            "model": other_checkpoints.experts(),
            "dtype": "float16",
            "tensor_parallel_size": 2,
            "enable_expert_parallel": True,
        },
        _in_layers(range(3), ["self_attn.qkv_proj", "self_attn.o_proj", "self_attn.k_norm"]),
        _in_layers(range(3), ["self_attn.o_proj"]),
        _in_layers(range(2), ["mlp"]),
    ),
    "MLA": Family(
        lambda: {"model": other_checkpoints.latent(), "dtype": "float16"},
        _in_layers(
            range(3),
            [
                f"self_attn.{each}"
                for each in ("q_proj", "kv_a_proj_with_mqa", "kv_a_layernorm", "o_proj")
            ],
        ),
        _in_layers(range(3), ["self_attn.o_proj", "mlp.down_proj"]),
        _in_layers(range(2), ["mlp"]),
    ),
    "sliding window, in chunks": _dense(
        lambda: {"model": other_checkpoints.windowed(), "max_num_batched_tokens": 24}, range(2)
    ),
    "hybrid, with an fp8 cache": Family(
        lambda: {
            "model": other_checkpoints.hybrid(),
            "dtype": "float16",
            "kv_cache_dtype": "fp8_e5m2",
        },
        _in_layers([1], [f"linear_attn.{each}" for each in ("in_proj_qkvz", "conv1d", "out_proj")])
        + _in_layers([0, 2], _DENSE),
        _in_layers([1], ["linear_attn.out_proj", "mlp.down_proj"]),
        _in_layers(range(2), ["mlp"]),
    ),
    "vision": Family(
        lambda: {"model": other_checkpoints.llava(), "dtype": "float16"},
        [
            f"{_TOWER}mlp.fc1",
            f"{_TOWER}self_attn.out_proj",
            "multi_modal_projector.linear_2",
            "language_model.model.layers.1.mlp.down_proj",
        ],
        [f"{_TOWER}mlp.fc2"],
        _in_layers([0], ["mlp"], f"language_model.{_LAYER}"),
        lambda: {"prompt": "<image>" + "the end " * 9, "image": "red"},
    ),
    "LoRA": Family(
        lambda: {"enable_lora": True, "max_lora_rank": 8, "dtype": "float16"},
        _in_layers(range(2), [f"{each}.base_layer" for each in _DENSE]),
        _in_layers(range(2), ["mlp.down_proj.base_layer"]),
        _in_layers([0], ["mlp"]),
        lambda: {"lora": other_checkpoints.lora(1)},
    ),
}


def environment_of(family):
    """Only the Triton kernels can be captured in a graph."""
    return ENVIRONMENT | ({} if family.options().get("enforce_eager", True) else DEVICE_PATH)


def faults_of(family, seed, count):
    dice = random.Random(seed)

    def some(modules):
        return dice.sample(modules, min(count, len(modules)))

    return [
        *(Planted("weight", module) for module in some(family.modules)),
        *(Planted("overflow", module) for module in some(family.overflows)),
        *(Planted("one-off", module, dice.randrange(1, 20)) for module in some(family.one_offs)),
    ]


def plant(engine, how, **arguments):
    engine.call(f"{INSIDE}:plant", how=how, **arguments)


def origins_of(engine, requests):
    checks.assert_guard_is_sound(engine.trace)
    found = {each["request_id"]: each.get("nan_origin") for each in engine.trace.incidents()}
    return [found.get(request["request_id"]) for request in requests]


def sweep(engine, family, seed=0, count=2):
    """Gives each planted fault with its origin and the judgement of that."""
    faults, requests = faults_of(family, seed, count), []
    ranks = engine.options.get("tensor_parallel_size", 1)
    for number, fault in enumerate(faults):
        requests.append(victim(**{"prompt": PROMPT, "max_tokens": 2, **family.request()}))
        if fault.kind == "one-off":
            token = None if "image" in requests[-1] else PROMPT[fault.position]
            plant(engine, "one_off", module=fault.module, faults=[(token, fault.position)])
            engine.run(requests[-1], bystander(max_tokens=2, join_at=1))
        else:
            plant(engine, fault.kind, name=f"{fault.module}.weight", rank=number % ranks)
            engine.run(requests[-1])
    plant(engine, "nothing")
    pairs = zip(faults, origins_of(engine, requests), strict=True)
    return [(fault, origin, judge(fault, origin)) for fault, origin in pairs]
