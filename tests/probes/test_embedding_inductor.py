"""Real Inductor graphs on one cache, which wrapped and unwrapped processes take turns to use."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tests.support.forked import forked

V = 10
FIRST, SECOND = None, 0  # padding ids: two graphs for the caches, and one kernel for the compiler


def run_compiled(padding_idx, tag="kept"):
    from torch._dynamo.utils import counters
    from torch._inductor import codecache, config

    if tag == "removed":
        details = codecache.FxGraphHashDetails
        details.__init__ = details.__init__.__wrapped__
    if tag != "kept":
        torch.compiler.config.cache_key_tag = ""
    config.cpp.vec_isa_ok = config.cpp_cache_precompile_headers = False  # each takes seconds
    config.compile_threads = 1
    table = nn.Embedding(V, 4, padding_idx)
    model = torch.compile(nn.Sequential(table, nn.ReLU()), fullgraph=True)
    with torch.no_grad():
        for _ in range(500):
            assert torch.equal(model(torch.tensor([1, 2])), table.weight[1:3].relu())
        with pytest.raises((IndexError, RuntimeError)) as caught:
            model(torch.tensor([1, V]))
    assert "index out of bounds" in str(caught.value)
    return caught.type.__name__, bool(counters["aot_autograd"]["autograd_cache_hit"])


def run_in_a_thread(*args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run_compiled, *args).result()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    cache = os.fspath(tmp_path_factory.mktemp("inductor"))

    def run(*args, function=run_compiled, policy=None):
        return forked(function, *args, policy=policy, TORCHINDUCTOR_CACHE_DIR=cache)

    return run


def test_a_wrapped_run_does_not_load_an_unguarded_graph(run):
    assert run(FIRST).result == ("RuntimeError", False)
    assert run(FIRST, "removed", policy="drop").result == ("RuntimeError", True)  # the control

    guarded = run(FIRST, policy="drop")
    assert guarded.result == ("RuntimeError", False)
    assert [(hop["value"], hop["module"]) for hop in guarded.hops] == [(V, "0")]

    overwritten = run(FIRST, "overwritten", function=run_in_a_thread, policy="drop")
    assert (overwritten.result, len(overwritten.hops)) == (("RuntimeError", True), 1)


def test_an_unwrapped_run_does_not_load_a_guarded_graph(run):
    guarded = run(SECOND, policy="drop")
    assert (guarded.result, len(guarded.hops)) == (("RuntimeError", False), 1)
    assert run(SECOND).result == ("RuntimeError", False)
