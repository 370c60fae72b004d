"""The four promises under default settings: deployments x features x faults x neighbours."""

import json

import pytest

from tests.real_vllm import checks
from tests.real_vllm.differential import Differential, engine_options
from tests.real_vllm.differential_rows import DEPLOYMENTS, FAULTS
from tests.real_vllm.rig import NEWEST

pytestmark = pytest.mark.timeout(1500)
ALL = list(FAULTS)
# What CI has time for. `make test-wide` runs every fault on every deployment, with another seed.
IN_CI = {
    "preemption, LoRA": ALL,
    "window, offloading, checksums": ALL,
    "greedy drafts, two ranks": [each for each in ALL if "rank" in each],
    "images": [each for each in ALL if "image" in FAULTS[each].meets],
    "pooling": ALL,
    "0.17.1, images": ALL,
}


@pytest.fixture
def deploy(start):
    def start_engine(deployment, policy=None, variables=None, **options):
        options = engine_options(deployment) | options
        options["environment"] |= variables or {}
        return start(deployment.runner or NEWEST, policy, **options)

    return start_engine


@pytest.mark.parametrize(
    ("name", "faults", "seed"),
    [
        *(pytest.param(name, faults, 0, id=name) for name, faults in IN_CI.items()),
        *(
            pytest.param(name, ALL, 1, id=f"{name}, all faults", marks=pytest.mark.wide)
            for name in DEPLOYMENTS
        ),
    ],
)
def test_the_promises_hold(deploy, name, faults, seed):
    deployment = DEPLOYMENTS[name]
    test = Differential(deployment, deploy(deployment), f"{name} {seed}")
    engine = deploy(deployment, "drop")
    broken = test.run(engine, test.pairs(faults)) + test.untruths(engine)
    assert not broken, "\n".join(map(str, broken))
    checks.assert_guard_is_sound(engine.trace)

    # The features were really on: with offloading, the hit is one from the host.
    preemptions = engine.call("counters")["vllm:num_preemptions"]
    assert test.clean_traffic(engine) > 0
    if "preemption" in deployment.has:
        assert engine.call("counters")["vllm:num_preemptions"] > preemptions


@pytest.mark.parametrize(
    ("name", "fault", "feature", "promise"),
    [
        ("preemption, LoRA", "one-off NaN logit", "plain", 1),
        *(
            pytest.param(*row, marks=pytest.mark.wide)
            for row in [
                ("synchronous, window", "bad prompt id", "plain", 1),
                ("synchronous, window", "bad sampled id", "stream", 1),
                ("synchronous, window", "masked row", "plain", 2),
                ("window, offloading, checksums", "one-off NaN in the prompt", "plain", 3),
                ("window, offloading, checksums", "NaN in a prefill that is aborted", "plain", 3),
                ("pooling", "one-off NaN in the prompt", "plain", 3),
                ("images", "one-off NaN in an image", "image", 3),
            ]
        ),
    ],
)
def test_stock_vllm_breaks_a_promise(deploy, name, fault, feature, promise):
    deployment = DEPLOYMENTS[name]
    test = Differential(deployment, deploy(deployment))
    broken = test.run(deploy(deployment), [(fault, feature)])
    assert promise in {each.promise for each in broken}, broken


_VLLM, _STEP = "adapters.vllm", "guard.workers.step:Step"
_WINDOW, _STORE = "window, offloading, checksums", "a store keyed by tokens"
# The functions that are taken out and what they return instead, and the wave that then goes wrong.
DEFENCES = {
    "a failed prefill gets an output": (
        {f"{_VLLM}.failing:_prepare_row": None},
        ("pooling", "bad prompt id", "plain"),
    ),
    "vLLM's NaN check is held back": (
        {f"{_VLLM}.runners.handover:_contains_nans": False},
        ("preemption, LoRA", "one-off NaN logit", "plain"),
    ),
    "a lookup's owner is sought": (
        {"guard.workers.findings:find_owners": []},
        ("0.17.1, images", "bad id beside an image", "image"),
    ),
    "every rank answers": (
        {f"{_VLLM}.ranks:_move_answers": None},
        ("greedy drafts, two ranks", "bad id on one rank", "plain"),
    ),
    "a bad draft is rejected": (
        {
            f"{_VLLM}.runners.v2_drafters:no_draft": 0,
            f"{_VLLM}.runners.handover:Handover.note_weighed_drafts": None,
        },
        ("sampled drafts", "bad draft", "sampled"),
    ),
    "wrapped outputs carry verdicts": (
        {f"{_VLLM}.runners.handover:Handover._deliver_when_read": None},
        (_WINDOW, "bad sampled id", "plain"),
    ),
    "embeddings are checked": (
        {f"{_STEP}.check_result": None},
        ("pooling", "lasting NaN in the prompt", "plain"),
    ),
    "prompt logprobs are checked": (
        {f"{_STEP}.check_result": None},
        (_WINDOW, "one-off NaN in the last layer", "prompt logprobs"),
    ),
    "offloaded poison is not loaded": (
        {f"{_VLLM}.kv.offloads:Offloads.distrust": None},
        (_WINDOW, "bad prompt id", "plain"),
    ),
    "a store that ignores salts is not trusted with them": (
        {f"{_VLLM}.kv.offloads:_respects_salts": True},
        (_STORE, "bad prompt id", "plain"),
    ),
    "freed blocks are remembered": (
        {f"{_VLLM}.kv.in_flight:InFlight._note_blocks": None},
        (_WINDOW, "NaN from a stop token", "plain"),
    ),
    "a NaN is seen before a window frees its block": (
        {f"{_STEP}.check_hidden_states": None},
        (_WINDOW, "NaN in a block that a window frees", "plain"),
    ),
    "prefill chunks are checked": (
        {f"{_STEP}.check_hidden_states": None},
        (_WINDOW, "NaN in a prefill that is aborted", "plain"),
    ),
    "blocks past a request's end are zeroed": (
        {f"{_VLLM}.kv.orders:OrderBook.poison": None},
        (_WINDOW, "NaN from a stop token", "plain"),
    ),
    "the model's own logits are scanned": (
        {f"{_STEP}.scan_model_logits": None},
        (_WINDOW, "one-off NaN in a decode step", "extreme"),
    ),
    "a NaN's request is tried again": (
        {f"{_VLLM}.delivery:Delivery.retry": None},
        (_WINDOW, "one-off NaN logit", "plain"),
    ),
    "heirs are computed again": (
        {f"{_VLLM}.kv.quarantine:Quarantine._recompute_all": None},
        ("preemption, LoRA", "bad prompt id", "plain"),
    ),
    "a spoilt image is encoded again": (
        {f"{_VLLM}.kv.quarantine:Quarantine._distrust_images": []},
        ("images", "one-off NaN in an image", "image"),
    ),
}


@pytest.mark.wide
@pytest.mark.parametrize("defence", DEFENCES)
def test_a_promise_breaks_without_each_defence(deploy, defence):
    functions, (name, *pair) = DEFENCES[defence]
    deployment, variables = DEPLOYMENTS[name], {"TAKEN_OUT": json.dumps(functions)}
    test = Differential(deployment, deploy(deployment))
    engine = deploy(
        deployment, "drop", variables, before_start="tests.real_vllm.inside.without:take_out"
    )
    broken = test.run(engine, [pair]) + test.untruths(engine)
    print(*broken, sep="\n")
    assert broken and not engine.trace.records("probe_error")
