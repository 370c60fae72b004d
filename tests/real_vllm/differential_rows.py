"""The rows of the differential test. A new deployment, feature or fault meets all the others."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.differential.promises import NO_INCIDENT, Expected
from tests.real_vllm import checkpoints, other_checkpoints
from tests.real_vllm.checkpoints import SMALL_VOCAB
from tests.real_vllm.rig import DEVICE_PATH, V1_17, Runner

# What a request asks for. All ask for logprobs, and are greedy unless they say otherwise.
FEATURES = {
    "plain": {},
    "prompt logprobs": {"prompt_logprobs": 0},
    "n": {"n": 2, "temperature": 1, "seed": 5},
    "stream": {"stream": True},
    "grammar": {"structured_outputs": {"regex": "[a-m]{30}"}},
    "penalties": {"repetition_penalty": 1.3, "presence_penalty": 0.5},
    "sampled": {"temperature": 1, "seed": 7},
    "top-k": {"temperature": 1, "top_k": 3, "seed": 11},
    "stop string": {"stop": ["e"], "min_tokens": 2},
    "extreme": {"repetition_penalty": 1e7},
}


@dataclass(frozen=True)
class Fault:
    """What plugin/cpu_rig/faults.py plants."""

    expected: Expected
    kind: str | None
    value: object = "nan"
    at: int = 1  # in the output
    in_prompt: int | None = None  # among the prompt's text, in place of `at`
    once: bool = False
    rank: int | None = None
    fields: dict = field(default_factory=dict)  # of its request
    needs: frozenset = frozenset({"tokens"})  # of a deployment
    meets: tuple[str, ...] = ()  # features that it has once gone wrong with, and meets in every run
    stops: bool = False  # its request ends with the token at `at`


def _fails(*causes):
    return Expected(("request_failed",), causes)


_HEALS = Expected(("recovered",), ("nan_logits",))
_UNSEEN = Expected((NO_INCIDENT,))
_BAD_DRAFT = Expected(("continued",), ("unknown",))
_ANY = frozenset()
_DRAFTS, _IMAGES, _RANKS = (frozenset({each}) for each in ("drafts", "images", "ranks"))
FAULTS = {
    "bad sampled id": Fault(_fails("sampler_out_of_range"), "sampled", SMALL_VOCAB, at=2),
    "bad prompt id": Fault(_fails("caller_supplied"), "prompt", -5, in_prompt=21, needs=_ANY),
    "bad id beside an image": Fault(
        _fails("caller_supplied"), "prompt", -5, in_prompt=0, needs=_IMAGES, meets=("image",)
    ),
    "masked row": Fault(_fails("all_masked_logits"), "logits", "-inf"),
    "one-off NaN in the prompt": Fault(
        _HEALS, "hidden", in_prompt=21, once=True, needs=_ANY, meets=("prompt logprobs",)
    ),
    "one-off NaN in a decode step": Fault(_HEALS, "hidden", once=True, meets=("extreme", "top-k")),
    "one-off NaN in the last layer": Fault(
        Expected(("recovered", NO_INCIDENT), ("nan_logits",)),  # only prompt logprobs read it
        "last_hidden",
        in_prompt=21,
        once=True,
        meets=("prompt logprobs",),
    ),
    "one-off NaN logit": Fault(_HEALS, "logit", once=True, meets=("top-k",)),
    "one-off NaN in an image": Fault(
        _HEALS, "image", once=True, fields={"image": "green"}, needs=_IMAGES, meets=("image",)
    ),
    "lasting NaN in the prompt": Fault(
        # Its second try may take the prefix from a neighbour, in whose steps nothing is planted.
        Expected(("request_failed", "recovered"), ("nan_logits",)),
        "hidden",
        in_prompt=21,
        needs=_ANY,
    ),
    "lasting NaN in a decode step": Fault(_fails("nan_logits"), "hidden"),
    "NaN in a prefill that is aborted": Fault(
        _UNSEEN, "hidden", in_prompt=6, fields={"abort_at": 1}, needs=_ANY, meets=("plain",)
    ),
    "NaN in a block that a window frees": Fault(
        Expected(("recovered", NO_INCIDENT), ("nan_logits",)),
        "hidden",
        in_prompt=15,  # its block's last slot, which the next holder leaves stale
        once=True,
        needs=frozenset({"window"}),
        meets=("plain",),
    ),
    "NaN from a stop token": Fault(
        Expected(("recovered", NO_INCIDENT), ("nan_logits",)),  # a drafter may propose that token
        "hidden",
        once=True,
        stops=True,
        meets=("plain",),
    ),
    "the KV of another token": Fault(
        Expected(("recovered",), ("kv_mismatch",)),
        "prompt",
        7,
        in_prompt=37,  # in a block that no neighbour shares
        once=True,
        fields={"whole": True},
        needs=frozenset({"audit"}),
        meets=tuple(each for each in FEATURES if each != "stream"),
    ),
    "disconnect": Fault(_UNSEEN, None, fields={"abort_at": 4}),
    "bad draft": Fault(_BAD_DRAFT, "draft", SMALL_VOCAB, needs=_DRAFTS, meets=("sampled",)),
    "bad id on one rank": Fault(
        _fails("sampler_out_of_range"), "sampled", SMALL_VOCAB, rank=1, needs=_RANKS
    ),
    "bad draft on one rank": Fault(
        _BAD_DRAFT, "draft", SMALL_VOCAB, rank=1, needs=_DRAFTS | _RANKS, meets=("plain",)
    ),
}


@dataclass(frozen=True)
class Deployment:
    options: Callable[[], dict]  # of `LLM`
    has: set[str]  # what faults may need, and what the test checks that it has seen
    features: Callable[[], dict] = dict  # further ones
    environment: dict = field(default_factory=dict)
    runner: Runner | None = None  # by default, that of the newest vLLM
    takes_seeds: bool = True  # on a CPU the V1 runner cannot rewind one after a prefill chunk
    tolerance: float = 1e-3
    prompt_length: int = 46


def store_keyed_by_tokens():
    """Options for vLLM's ExampleConnector, which stores in its engine's working folder."""
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    extras = {"kv_connector_extra_config": {"shared_storage_path": "store"}}
    return {"kv_transfer_config": connector | extras}


_OFFLOADING = {"kv_offloading_size": 0.02}
_IMAGE = {"image": {"image": "red"}}
DEPLOYMENTS = {
    "preemption, LoRA": Deployment(
        lambda: {"num_gpu_blocks_override": 8, "enable_lora": True, "max_lora_rank": 8},
        {"tokens", "preemption"},
        lambda: {"LoRA": {"lora": other_checkpoints.lora(1)}},
        {"VLLM_RAISE_ON_LOGIT_NANS": "1"},
    ),
    "window, offloading, checksums": Deployment(
        lambda: {
            "model": other_checkpoints.windowed(),
            "kv_transfer_config": {"enable_kv_checksum": True},
            **_OFFLOADING,
        },
        {"tokens", "offloading", "window"},
        prompt_length=94,  # so that the window frees blocks before the prefill ends
    ),
    # Like LMCache's, this connector ignores cache salts. It cannot store a prompt in chunks.
    "a store keyed by tokens": Deployment(
        lambda: {"max_num_batched_tokens": 256, **store_keyed_by_tokens()},
        {"tokens", "offloading", "no salts"},
    ),
    "sampled drafts": Deployment(
        lambda: {
            "drafter": "self",
            "drafts": 2,
            "speculation": {"draft_sample_method": "probabilistic"},
        },
        {"tokens", "drafts"},
    ),
    "greedy drafts, two ranks": Deployment(
        lambda: {"drafter": "self", "drafts": 2, "tensor_parallel_size": 2},
        {"tokens", "drafts", "ranks"},
    ),
    "images": Deployment(
        lambda: {"model": other_checkpoints.llava()}, {"tokens", "images"}, lambda: _IMAGE
    ),
    "pooling": Deployment(
        lambda: {"model": checkpoints.target(), "runner": "pooling", "convert": "embed"}, set()
    ),
    # As a user reported it. fp8 rounds differently when a prompt is computed in other chunks.
    "hybrid, MTP, fp8, offloading": Deployment(
        lambda: {
            "model": other_checkpoints.hybrid(),
            "dtype": "float16",
            "drafter": "mtp",
            "drafts": 4,
            "kv_cache_dtype": "fp8_e5m2",
            "enable_prefix_caching": True,
            "max_num_batched_tokens": 64,
            **_OFFLOADING,
        },
        {"tokens", "drafts", "offloading"},
        tolerance=0.05,
        prompt_length=134,
    ),
    "0.17.1, images": Deployment(
        lambda: {"model": other_checkpoints.llava()},
        {"tokens", "images"},
        lambda: _IMAGE,
        runner=V1_17,
        takes_seeds=False,
    ),
    "device path, EAGLE": Deployment(
        lambda: {"drafter": "eagle", "drafts": 2}, {"tokens", "drafts"}, environment=DEVICE_PATH
    ),
    "every request audited": Deployment(
        dict, {"tokens", "audit"}, environment={"TOKENSAN_AUDIT": "1"}
    ),
    "two stages": Deployment(lambda: {"pipeline_parallel_size": 2}, {"tokens"}),
    "synchronous, window": Deployment(
        lambda: {"model": other_checkpoints.windowed(), "async_scheduling": False},
        {"tokens"},
    ),
}
