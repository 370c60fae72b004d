"""Plants broken weights, overflows and one-off NaNs in each family that SGLang's rig can load."""

import contextlib

from tests.differential.origins import judge
from tests.real_sglang import checkpoints
from tests.real_sglang.servers import request
from tests.real_vllm import other_checkpoints
from tests.real_vllm.origin_sweep import PROMPT, Family, faults_of

_ATTENTION = ["self_attn.qkv_proj", "self_attn.o_proj"]
_DENSE = [*_ATTENTION, "mlp.gate_up_proj", "mlp.down_proj", "post_attention_layernorm"]
_LATENT = [f"self_attn.{each}" for each in ("q_proj", "kv_a_proj_with_mqa", "o_proj")]
# On a CPU, SGLang builds DeepSeek's rotary embedding only with this scaling.
_SCALING = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}
YARN = {"rope_parameters": _SCALING | {"rope_theta": 10000.0}, "moe_layer_freq": 1}


def _family(checkpoint, modules=_DENSE, one_offs=2, **options):
    def places(names, count=3):
        return [f"model.layers.{layer}.{name}" for layer in range(count) for name in names]

    return Family(
        lambda: {"model_path": checkpoint(), "dtype": "float16", **options},
        places(modules),
        places([each for each in modules if each.endswith(("o_proj", "down_proj"))]),
        places(["mlp"], one_offs),
    )


FAMILIES = {
    "Llama, with a drafter": _family(other_checkpoints.llama, drafter="EAGLE"),
    "Llama, on two ranks": _family(other_checkpoints.llama, tp_size=2),
    "Llama, with an fp8 cache": _family(other_checkpoints.llama, kv_cache_dtype="fp8_e5m2"),
    "mixture of experts": _family(other_checkpoints.experts, [*_ATTENTION, "self_attn.k_norm"]),
    "MLA": _family(other_checkpoints.latent, _LATENT, json_model_override_args=YARN),
    # A one-off NaN in the layer before the window would leave it, and reach no logits.
    "sliding window, in chunks": _family(checkpoints.windowed, one_offs=1, chunked_prefill_size=24),
}


def planted(how, name="", rank=0):
    return f"plant,{how},{name},{rank}"


def origin_of(server, asked, *others):
    server.run(asked, *others)
    assert server.is_idle_with_no_leak(), server.log.read_text()[-4000:]
    assert server.trace.records("probe_error") == []
    return next((each.get("nan_origin") for each in server.trace.incidents(asked["rid"])), None)


def sweep(server, family, seed=0, count=2):
    """Yields each planted fault with its origin and the judgement of that."""
    ranks = family.options().get("tp_size", 1)
    for number, fault in enumerate(faults_of(family, seed, count)):
        if fault.kind == "one-off":
            layer, position = fault.module.split(".")[2], fault.position + 1 - len(PROMPT)
            asked = f"{planted('nothing')}@layer,{layer},{position},once"
        else:
            asked = planted(fault.kind, f"{fault.module}.weight", number % ranks)
        origin = origin_of(server, request(asked, PROMPT, max_new_tokens=2))
        yield fault, origin, judge(fault, origin)


def results(start, seed=6, count=6):
    """Yields (family, fault, origin, judgement). `start` is what `servers.forking` gives."""
    for name, family in FAMILIES.items():
        with contextlib.closing(start("drop", **family.options())) as server:
            yield from ((name, *row) for row in sweep(server, family, seed, count))
