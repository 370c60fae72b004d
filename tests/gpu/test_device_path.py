"""What only a GPU can show: syncs, graph replay, and a dead CUDA context."""

import contextlib
import math

import pytest
import torch

from tests.support.bare_guard import INPUTS, SAMPLED, TOKENS, BareGuard, V, configured
from tests.support.wrapped import finish, python, stored, wrapped
from tokensan.kernels.guard.interface import Rows, Sampled
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Event

pytestmark = pytest.mark.usefixtures("gpu")


@contextlib.contextmanager
def syncs_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def faulty_step(bare, forbidding):
    ids, ends, sampled = bare.tensor([1, V]), bare.tensor([1, 2]), bare.tensor([[3], [V]])
    logits = bare.tensor([[math.nan], [0.0]], torch.float32)
    with forbidding:
        step = bare.begin(["a", "b"])
        step.check_inputs(INPUTS, ids, V, Rows(ends))
        step.check_lookup(TOKENS, ids, V)
        step.scan_logits(logits)
        step.check_sampled(SAMPLED, sampled, V, Sampled())
    return step


def test_a_step_adds_no_sync(tmp_path):
    with configured(tmp_path):
        bare = BareGuard(tmp_path, "cuda")
        bare.collect(faulty_step(bare, contextlib.nullcontext()))  # compiles
        step = faulty_step(bare, syncs_forbidden())
        torch.cuda.synchronize()
        with syncs_forbidden():
            verdicts = bare.guard.collect(step)
        assert {each.request_id for each in verdicts} == {"a", "b"}
        assert bare.records(Event.PROBE_ERROR) == []


def test_control_the_direct_path_syncs(tmp_path):
    with configured(tmp_path, backend="torch"), pytest.raises(RuntimeError, match="synchroniz"):
        faulty_step(BareGuard(tmp_path, "cuda"), syncs_forbidden())


def test_a_replayed_graph_follows_each_steps_policy_and_batch(tmp_path):
    with configured(tmp_path):
        bare = BareGuard(tmp_path, "cuda")
        ids = bare.tensor([1, 1, 1, 1])
        dummy = bare.guard.enter(bare.guard.dummy, bare.device)
        dummy.check_lookup(TOKENS, ids, V)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            safe = dummy.check_lookup(TOKENS, ids, V)

        for policy, ends, owner, replacement in [
            (Policy.DROP, [1, 4], "b", 0),
            (Policy.CLAMP, [3, 4], "a", V - 1),
            (Policy.TRACE, [2, 3], "b", V),
        ]:
            step = bare.begin(["a", "b"], policy)
            step.check_inputs(INPUTS, ids.fill_(1), V, Rows(bare.tensor(ends)))
            ids[2] = V
            graph.replay()
            assert [each.request_id for each in bare.collect(step)] == [owner]
            assert safe.tolist() == [1, 1, replacement, 1]


TABLE = """
import torch
table = torch.nn.Embedding(10, 4).cuda().requires_grad_(False)
ids = torch.tensor([1, 2, 3], device="cuda")
table(ids)
"""
EAGER = "table(ids + 7).sum().item()"
REPLAYED = """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = table(ids)
for _ in range(100):
    graph.replay()
ids += 7
for _ in range(2):
    graph.replay()
    out.sum().item()
"""


@pytest.mark.parametrize("lookup", [EAGER, REPLAYED], ids=["eager", "replayed"])
class TestABadIdAtAnEmbedding:
    def run(self, lookup, folder, policy):
        return finish(wrapped(python(TABLE, lookup), "--policy", policy), folder)

    def test_control_kills_the_context(self, tmp_path, lookup):
        assert "device-side assert" in finish(python(TABLE, lookup), tmp_path).stderr

    def test_is_an_ordinary_error_under_assert(self, tmp_path, lookup):
        result = self.run(lookup, tmp_path, "assert")
        assert "InvalidTokenError" in result.stderr
        assert "device-side assert" not in result.stderr

    def test_is_survived_under_clamp(self, tmp_path, lookup):
        assert self.run(lookup, tmp_path, "clamp").returncode == 0
        assert stored(tmp_path, Event.EMBEDDING)[0]["replacement"] == 9

    @pytest.mark.parametrize("policy", ["drop", "trace"])
    def test_is_recorded_though_the_context_dies(self, tmp_path, lookup, policy):
        assert "device-side assert" in self.run(lookup, tmp_path, policy).stderr
        assert stored(tmp_path, Event.EMBEDDING)[0]["value"] == 10
