"""The rows of the differential test. A new deployment, feature or fault meets all the others."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.differential.promises import NO_INCIDENT, Expected
from tests.real_sglang import checkpoints
from tests.real_sglang.servers import V

PROMPT_LENGTH, CHUNK = 42, 16


@dataclass(frozen=True)
class Feature:
    """What a request asks for. It has one right answer, and by default logprobs too."""

    fields: dict = field(default_factory=dict)
    needs: str = "tokens"  # of a deployment


_SAMPLED = {"temperature": 1, "top_p": 1e-6}  # passes the sampler, which is left one token
FEATURES = {
    "plain": Feature(needs="any"),
    "no logprobs": Feature({"return_logprob": False}),  # so no id of an early chunk is checked
    "stream": Feature({"stream": True}),
    "prompt logprobs": Feature({"logprob_start_len": 0}),
    "top and chosen logprobs": Feature({"top_logprobs_num": 2, "token_ids_logprob": [5, 6]}),
    "scoring": Feature({"max_new_tokens": 0, "token_ids_logprob": [5, 6]}, "scores"),
    "grammar": Feature({"regex": "[a-m]{30}"}),
    "penalties": Feature({"repetition_penalty": 1.3, "presence_penalty": 0.5}),
    "sampled": Feature(_SAMPLED),
    "extreme": Feature({"repetition_penalty": 1e-7}),
    "session": Feature({"session": {"streaming": True}}, "sessions"),
    "session of branches": Feature({"session": {"streaming": False}}, "sessions"),
    "beams": Feature({"beam_width": 2, "return_logprob": False}, "beams"),
}


@dataclass(frozen=True)
class Fault:
    expected: Expected
    planted: str | None = None  # as plugin/sglang_rig/faults.py reads it
    fields: dict = field(default_factory=dict)  # of its request
    needs: frozenset = frozenset({"tokens"})  # of a deployment
    meets: tuple[str, ...] = ()  # features that it has once gone wrong with, and meets in every run
    beside: str | None = None  # the feature of a neighbour that it has once harmed
    in_prompt: bool = False  # so a request that samples nothing can have it too


def _fails(*causes):
    return Expected(("request_failed",), causes)


def _at(index):
    """The position of a fault in the prompt's token `index`."""
    return index + 1 - PROMPT_LENGTH


def _of_a_prompt(expected, planted=None, needs=(), **others):
    return Fault(expected, planted, needs=frozenset(needs), in_prompt=True, **others)


_HEALS = Expected(("recovered",), ("nan_logits",))
_MAY_BE_UNREAD = Expected(("recovered", NO_INCIDENT), ("nan_logits",))
_UNSEEN = Expected((NO_INCIDENT,))
_BAD_DRAFT = Expected(("continued",), ("unknown",))
_BAD_ID, _RANK = f"sampled,{V},1", "@rank,1"
_DRAFTS, _RANKS = frozenset({"drafts"}), frozenset({"ranks"})
FAULTS = {
    "bad sampled id": Fault(_fails("sampler_out_of_range"), _BAD_ID, meets=("session",)),
    "bad prompt id": _of_a_prompt(
        _fails("caller_supplied"), fields={"last_id": -5}, meets=("session", "session of branches")
    ),
    "bad id in a published chunk": _of_a_prompt(
        _fails("placeholder_leak"), f"input,-1,{_at(21)}", meets=("plain",)
    ),
    "masked row": Fault(_fails("all_masked_logits"), "logits,-inf,1"),
    "overflow": Fault(
        _fails("parameter_overflow"),
        fields=_SAMPLED | {"repetition_penalty": 1e-36, "temperature": 0.001},
        meets=("plain",),
    ),
    "one-off NaN in a first chunk": _of_a_prompt(_HEALS, f"layer,0,{_at(5)},once"),
    "one-off NaN in a published chunk": _of_a_prompt(
        _HEALS,
        f"layer,0,{_at(21)},once",
        meets=("plain", "no logprobs", "prompt logprobs", "scoring", "session"),
    ),
    "one-off NaN in a decode step": Fault(_HEALS, "layer,0,1,once", meets=("extreme", "beams")),
    "one-off NaN logit": Fault(_HEALS, "logits,nan,1,once", meets=("sampled",)),
    "lasting NaN in the prompt": _of_a_prompt(
        # Its second try may take the prefix from a neighbour, in whose steps nothing is planted.
        Expected(("request_failed", "recovered"), ("nan_logits",)),
        f"layer,0,{_at(PROMPT_LENGTH - 1)}",
        beside="session",
    ),
    "NaN in a step that no other prompt is in": _of_a_prompt(
        _HEALS, "layer,0,0,once", {"scores"}, fields={"is_alone": True}, meets=("scoring",)
    ),
    "NaN in a further beam": Fault(
        _HEALS, "beam,0,3", needs=frozenset({"beams"}), meets=("beams",)
    ),
    "lasting NaN in a decode step": Fault(_fails("nan_logits"), "layer,0,2", meets=("session",)),
    "NaN in a prefill that is aborted": _of_a_prompt(
        Expected(("continued", NO_INCIDENT), ("nan_logits",)),
        f"layer,0,{_at(5)}",
        fields={"leave": 3},
        meets=("no logprobs",),
    ),
    "NaN that leaves the window": _of_a_prompt(
        _MAY_BE_UNREAD, f"layer,1,{_at(15)},once", {"window"}, meets=("no logprobs",)
    ),
    "NaN from a stop token": Fault(
        _MAY_BE_UNREAD, "layer,0,3,once", {"stops_at": 2}, meets=("plain",)
    ),
    "KV that no token gives": Fault(
        Expected(("recovered",), ("kv_mismatch",)),
        "kv,unknown,computed,37,2,None,,0",  # past the prefix that a neighbour shares
        needs=frozenset({"audit"}),
        meets=("plain", "prompt logprobs", "grammar", "penalties", "sampled"),
    ),
    "disconnect": Fault(_UNSEEN, fields={"leave": 6}),
    "bad draft": Fault(_BAD_DRAFT, f"draft,{V},0", needs=_DRAFTS),
    "bad id on one rank": Fault(
        _fails("sampler_out_of_range"), _BAD_ID + _RANK, needs=_RANKS, meets=("plain",)
    ),
    "NaN logit on one rank": Fault(_HEALS, "logits,nan,1,once" + _RANK, needs=_RANKS),
    "bad draft on one rank": Fault(
        _BAD_DRAFT, f"draft,{V},0,once" + _RANK, needs=_DRAFTS | _RANKS, meets=("plain", "grammar")
    ),
}


@dataclass(frozen=True)
class Deployment:
    options: dict  # of the guarded server alone
    has: set[str]  # what features and faults may need, and what the test checks that it has seen
    model: Callable[[], dict] = dict  # options that the stock server needs too
    variables: dict = field(default_factory=dict)


RETRACTS = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"}
_SESSIONS = {"enable_streaming_session": True}
HOST = {
    "enable_hierarchical_cache": True,
    "hicache_io_backend": "direct",
    "hicache_mem_layout": "layer_first",
    "page_size": 4,
    "max_total_tokens": 256,
}
DEPLOYMENTS = {
    "window, hierarchical cache": Deployment(
        HOST | _SESSIONS | {"swa_full_tokens_ratio": 1},
        {"tokens", "scores", "sessions", "window", "host"},
        lambda: {"model_path": checkpoints.windowed()},
    ),
    "beams, retraction": Deployment(
        {}, {"tokens", "scores", "beams", "retraction"}, variables=RETRACTS
    ),
    "EAGLE, two ranks": Deployment(
        {"drafter": "EAGLE", "tp_size": 2},
        {"tokens", "drafts", "ranks"},
        variables={"SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION": "1"},
    ),
    "embeddings": Deployment({}, set(), lambda: {"is_embedding": True}),
    "two ranks, write-back, no overlap": Deployment(
        HOST | _SESSIONS | {"tp_size": 2, "hicache_write_policy": "write_back", "overlap": False},
        {"tokens", "scores", "sessions", "ranks", "host"},
    ),
    "every request audited": Deployment(
        HOST | _SESSIONS,
        {"tokens", "scores", "sessions", "host", "audit"},
        variables={"TOKENSAN_AUDIT": "1"},
    ),
    "n-gram, pages": Deployment({"drafter": "NGRAM", "page_size": 4}, {"tokens", "drafts"}),
}
