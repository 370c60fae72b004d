"""With the probe on `torch.embedding`, a clean program gives what it gives without."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.support import wrapped
from tests.support.forked import forked

IDS = [[1, 2, 0], [9, 2, 2]]


def direct(weight, ids):
    return torch.embedding(weight, ids, 0)


def gradient(table, ids, call):
    call(ids).square().sum().backward()
    return table.weight.grad.to_dense()


def per_sample_gradients(table, ids):
    loss = torch.func.grad(lambda weight, row: functional.embedding(row, weight).square().sum())
    return torch.vmap(loss, in_dims=(None, 0))(table.weight.detach(), ids)


def fake(table, ids):
    with FakeTensorMode() as mode:
        return functional.embedding(mode.from_tensor(ids), mode.from_tensor(table.weight)).shape


def overridden(table, ids):
    class Override(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function is torch.embedding

    return torch.embedding(table.weight.as_subclass(Override), ids)


def jagged(table, ids):
    return table(torch.nested.nested_tensor([ids[0], ids[1, :2]], layout=torch.jagged)).values()


def saved_and_loaded(table, ids):
    file = io.BytesIO()
    torch.save(copy.deepcopy(table), file)
    assert b"tokensan" not in file.getvalue() + pickle.dumps(torch.embedding)
    assert pickle.loads(pickle.dumps(torch.embedding)) is torch.embedding
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)(ids)


def operators(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


def dynamic(table, ids):
    model = torch.compile(table, fullgraph=True, dynamic=True, backend="aot_eager")
    model(ids)
    with torch.compiler.set_stance("fail_on_recompile"):
        return model(ids.repeat(2, 3))


def after_a_graph_break(table, ids):
    def run(ids):
        for _ in range(2):  # a break in a loop sends the frame, and not its callees, to Python
            torch._dynamo.graph_break()
            rows = torch.embedding(table.weight, ids) + table(ids)
        return rows

    return torch.compile(run, backend="aot_eager")(ids)


def error_of(weight, ids):
    with pytest.raises((TypeError, RuntimeError, IndexError)) as caught:
        torch.embedding(weight, ids)
    return repr(caught.value)


def aot(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def renormed():
    return nn.Embedding(10, 4, max_norm=0.5)


PROGRAMS = {
    "autograd": lambda table, ids: gradient(table, ids, table),
    "sparse": lambda table, ids: gradient(
        table, ids, lambda ids: functional.embedding(ids, table.weight, sparse=True)
    ),
    "max_norm": lambda table, ids: renormed()(ids),
    "no ids": lambda table, ids: table(ids[:0]).shape,
    "no rows and no ids": lambda table, ids: nn.Embedding(0, 4)(ids[:0]).shape,
    "meta": lambda table, ids: table.to("meta")(ids.to("meta")).shape,
    "meta table": lambda table, ids: table.to("meta")(ids).shape,
    "fake": fake,
    "vmap of grad": per_sample_gradients,
    "vmap of tables": lambda table, ids: torch.vmap(direct)(torch.randn(2, 10, 4), ids),
    "override": overridden,
    "jagged": jagged,
    "pickle": saved_and_loaded,
    "script": lambda table, ids: torch.jit.script(renormed())(ids),
    "script direct": lambda table, ids: torch.jit.script(direct)(table.weight, ids),
    "trace": lambda table, ids: [
        n.kind() for n in torch.jit.trace(renormed(), ids, check_trace=False).graph.nodes()
    ],
    "make_fx": lambda table, ids: operators(make_fx(direct)(table.weight, ids).graph),
    "export": lambda table, ids: operators(torch.export.export(table, (ids,)).graph),
    "strict export": lambda table, ids: operators(
        torch.export.export(table, (ids,), strict=True).run_decompositions().graph
    ),
    "compile and train": lambda table, ids: gradient(table, ids, aot(table)),
    "compile and checkpoint": lambda table, ids: gradient(
        table, ids, aot(lambda ids: checkpoint(table, ids, use_reentrant=False))
    ),
    "compile cond": lambda table, ids: aot(
        lambda ids: torch.cond(ids.sum() > 0, lambda x: table(x), lambda x: -table(x), (ids,))
    )(ids),
    "compile direct": lambda table, ids: aot(direct)(table.weight, ids),
    "compile computed table": lambda table, ids: aot(lambda w: direct(w * 2, ids))(table.weight),
    "compile vmap": lambda table, ids: aot(torch.vmap(lambda row: table(row)))(ids),
    "compile dynamic": dynamic,
    "graph break": after_a_graph_break,
    "float ids": lambda table, ids: error_of(table.weight, ids.float()),
    "list of ids": lambda table, ids: error_of(table.weight, IDS),
    "flat table": lambda table, ids: error_of(table.weight[0], ids),
    "no rows": lambda table, ids: error_of(table.weight[:0], ids),
}


def run_all():
    results = {}
    for name, program in PROGRAMS.items():
        torch.manual_seed(0)
        try:
            result = program(nn.Embedding(10, 4, padding_idx=0), torch.tensor(IDS))
            results[name] = result.tolist() if isinstance(result, torch.Tensor) else result
        except Exception as error:
            results[name] = RuntimeError(repr(error))
    return results


@pytest.fixture(scope="module")
def unguarded():
    return forked(run_all).result


@pytest.fixture(scope="module", params=["torch", "triton"])
def guarded(request):
    return forked(run_all, policy="assert", TOKENSAN_BACKEND=request.param)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_clean_program_is_unchanged(name, unguarded, guarded):
    assert not isinstance(unguarded[name], Exception)
    assert guarded.result[name] == unguarded[name]


def test_clean_programs_write_only_that_the_probe_attached(guarded):
    records = [record for record in guarded.records if record["event"] != "run_start"]
    assert [(record["event"], record.get("attached")) for record in records] == [
        ("probes_attached", ["torch.embedding"])
    ]


def dispatched():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **(kwargs or {}))

    table, ids = nn.Embedding(10, 4), torch.tensor(IDS)
    with Watch(), torch.profiler.profile() as profile:
        table(ids)
    return seen, sorted({event.name for event in profile.events()})


def test_a_clean_cpu_call_runs_no_further_operator():
    assert forked(dispatched, policy="drop").result == forked(dispatched).result


def test_attaching_imports_no_compiler(tmp_path):
    program = """
        import sys, torch
        torch.nn.Embedding(4, 4)(torch.tensor([1]))
        print(type(torch.embedding).__name__, {"triton", "torch._dynamo"} & set(sys.modules))
    """
    done = wrapped.finish(wrapped.wrapped(wrapped.python(program)), tmp_path)
    assert done.stdout == "function set()\n", done.stderr
