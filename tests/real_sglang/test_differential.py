"""The four promises under default settings: deployments x features x faults x neighbours."""

import json

import pytest

from tests.real_sglang.differential import Differential, Stock, server_options
from tests.real_sglang.differential_rows import DEPLOYMENTS, FAULTS

ALL = list(FAULTS)
_WINDOW, _BEAMS, _RANKS = "window, hierarchical cache", "beams, retraction", "EAGLE, two ranks"
# What CI has time for. `make test-wide` runs every fault on every deployment, with another seed.
IN_CI = {
    _WINDOW: ALL,
    _BEAMS: ALL,
    _RANKS: [*(each for each in ALL if "rank" in each), "one-off NaN in a decode step"],
    "embeddings": ALL,
}


@pytest.fixture(scope="module")
def stock(fork):
    """`stock(deployment)` is shared by the deployments of one model."""
    servers = {}

    def get(deployment):
        if (key := str(deployment.model())) not in servers:
            server = fork(**deployment.model())
            servers[key] = server, Stock(server)
        return servers[key][1]

    yield get
    for server, _ in servers.values():
        server.close()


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
def test_the_promises_hold(start, stock, name, faults, seed):
    deployment = DEPLOYMENTS[name]
    test = Differential(deployment, stock(deployment), f"{name} {seed}")
    server = start("drop", **server_options(deployment))
    broken = test.run(server, test.pairs(faults)) + test.untruths(server)
    assert not broken, "\n".join(map(str, broken))
    assert server.trace.records("probe_error") == []
    for record in server.trace.records("probes_attached"):
        assert (record["mode"], record["missing"], record["unguarded"]) == ("guard", {}, [])
    assert test.seen >= deployment.has & {"host", "retraction", "drafts"}
    assert "radix cache" in test.seen or "tokens" not in deployment.has  # an embedding does not say


def _wave_of(start, stock, name, fault, features, policy, **variables):
    deployment = DEPLOYMENTS[name]
    test, options = Differential(deployment, stock(deployment)), server_options(deployment)
    server = start(policy, **options | {"variables": options["variables"] | variables})
    return test, server, test.run(server, [(fault, each) for each in features])


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "fault", "feature", "promise"),
    [
        (_BEAMS, "bad sampled id", "plain", 1),
        (_BEAMS, "masked row", "plain", 2),
        (_WINDOW, "one-off NaN in a published chunk", "scoring", 2),
        (_WINDOW, "NaN in a prefill that is aborted", "no logprobs", 3),
        ("embeddings", "one-off NaN in a published chunk", "plain", 3),
    ],
)
def test_stock_sglang_breaks_a_promise(start, stock, name, fault, feature, promise):
    *_, broken = _wave_of(start, stock, name, fault, [feature], None)
    assert promise in {each.promise for each in broken}, broken


_SGLANG, _STEP = "adapters.sglang", "guard.workers.step:Step"
_QUARANTINE, _CHUNK = f"{_SGLANG}.quarantine:Quarantine", "one-off NaN in a published chunk"
# The function that is taken out and what it returns instead, and the waves that then go wrong.
DEFENCES = {
    "overflow by the temperature is seen": (
        {f"{_SGLANG}.checks:_show_overflow": None},
        (_BEAMS, "overflow", "plain"),
    ),
    "the logprobs of beams are checked": (
        {f"{_STEP}.check_result": None},
        (_BEAMS, "NaN in a further beam", "beams"),
    ),
    "scores are checked": (
        {f"{_STEP}.check_result": None},
        (_BEAMS, "NaN in a step that no other prompt is in", "scoring"),
    ),
    "embeddings are checked": (
        {f"{_STEP}.check_result": None},
        ("embeddings", "lasting NaN in the prompt", "plain"),
    ),
    "prefill chunks are checked": (
        {f"{_STEP}.check_hidden_states": None},
        (_WINDOW, "NaN in a prefill that is aborted", "no logprobs"),
    ),
    "the host's copy is not loaded": (
        {f"{_QUARANTINE}.rekey": None},
        (_WINDOW, _CHUNK, "plain"),
    ),
    "a substitute's KV is not shared": (
        {f"{_QUARANTINE}.isolate": []},
        (_BEAMS, "bad id in a published chunk", "plain"),
    ),
    "free pages are zeroed": (
        {f"{_SGLANG}.kv:zero_free_pages": None, f"{_SGLANG}.kv:zero_broken_slots": None},
        (_WINDOW, _CHUNK, "plain", "stream", "no logprobs", "penalties", "scoring"),
    ),
    "a NaN's request is tried again": (
        {f"{_SGLANG}.scheduler:Port.retry": None},
        (_WINDOW, "one-off NaN logit", "session"),
    ),
    "the verifier's own logits are scanned": (
        {f"{_STEP}.scan_model_logits": None},
        ("n-gram, pages", "one-off NaN in a decode step", "extreme"),
    ),
    "a refused turn keeps its bad id": (
        {f"{_SGLANG}.adapter:_keeps_its_ids": False},
        (_WINDOW, "bad prompt id", "session of branches"),
    ),
    "KV is audited": (
        {f"{_SGLANG}.audit.auditor:Auditor._is_wanted": False},
        ("every request audited", "KV that no token gives", "plain"),
    ),
    "ranks agree": (
        {f"{_SGLANG}.ranks:groups_of": []},
        ("two ranks, write-back, no overlap", "NaN logit on one rank", "plain"),
    ),
}


@pytest.mark.wide
@pytest.mark.parametrize("defence", DEFENCES)
def test_a_promise_breaks_without_each_defence(start, stock, defence):
    functions, (name, fault, *features) = DEFENCES[defence]
    test, server, broken = _wave_of(
        start, stock, name, fault, features, "drop", TAKEN_OUT=json.dumps(functions)
    )
    broken += test.untruths(server)
    print(*broken, sep="\n")
    assert broken and not server.trace.records("probe_error")


@pytest.mark.parametrize("is_guarded", [True, pytest.param(False, marks=pytest.mark.wide)])
def test_a_beam_search_on_a_substitutes_kv_fails_rather_than_go_wrong(
    start, stock, monkeypatch, is_guarded
):
    """It cannot be computed again."""
    monkeypatch.setattr(Differential, "sharer", "beams")
    without = {} if is_guarded else {"TAKEN_OUT": json.dumps({f"{_STEP}.condemn_late": None})}
    fault = "bad id in a published chunk"
    _, server, broken = _wave_of(start, stock, _BEAMS, fault, ["plain"], "drop", **without)
    assert [(each.what[:6], each.what.endswith("failed")) for each in broken] == [
        ("sharer", is_guarded)
    ]
    causes = [each["cause"] for each in server.trace.incidents("sharer")]
    assert (causes, server.trace.records("probe_error")) == (["kv_mismatch"] * is_guarded, [])
