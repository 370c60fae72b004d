"""The probe on `torch.embedding`, when an id is bad."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support.forked import forked
from tokensan.probes import Event, Index, InvalidTokenError, Policy, Rows, Session, Site, Stamp
from tokensan.probes.pytorch.embeddings.tables import index_of

V, POSITIONS = 10, 6
BACKENDS = pytest.mark.parametrize("backend", ["torch", "triton"])


def numbered(rows, **options):
    """A table in which each row holds its own number."""
    return nn.Embedding.from_pretrained(torch.arange(rows, dtype=torch.float)[:, None], **options)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1, V)
        self.body = nn.ModuleDict({"wte": numbered(V), "wpe": numbered(POSITIONS)})
        self.head.weight = self.body.wte.weight

    def forward(self, ids):
        positions = self.body.wpe(torch.arange(ids.shape[-1]))
        return (self.body.wte(ids) + 0 * positions)[..., 0]


def embed(ids):
    return Model()(torch.tensor(ids)).tolist()


def test_unguarded_the_error_names_no_id():
    error = forked(embed, [1, 77]).error
    assert type(error) is IndexError
    assert "77" not in str(error)


@BACKENDS
@pytest.mark.parametrize("policy", ["drop", "assert"])
def test_with_no_request_to_fail_the_call_raises(policy, backend):
    run = forked(embed, [[1, 2], [3, 77]], policy=policy, TOKENSAN_BACKEND=backend)
    if policy == "drop":
        assert repr(run.error) == repr(forked(embed, [77]).error)
        assert "77" in run.error.__notes__[0] and "body.wte" in run.error.__notes__[0]
    else:
        assert isinstance(run.error, InvalidTokenError) and "body.wte" in str(run.error)
        assert (run.error.value, run.error.bound, run.error.site) == (77, V, Event.EMBEDDING)
    (hop,) = run.hops
    expected = {"value": 77, "position": 3, "rows": V, "shape": [2, 2], "dtype": "torch.int64"}
    assert hop.items() >= expected.items()
    is_passed_on = (policy, backend) == ("drop", "triton")  # it looks before PyTorch does
    assert (hop["module"], hop["action"]) == ("body.wte", "observed" if is_passed_on else "raised")
    assert hop["policy"] == policy
    assert hop["input_ids"] == [None, None, None, 77]
    assert hop["caller"].startswith(__file__) and hop["caller"].endswith(" in forward")


@BACKENDS
def test_under_trace_the_original_error_follows_the_record(backend):
    run = forked(embed, [1, -1], policy="trace", TOKENSAN_BACKEND=backend)
    assert repr(run.error) == repr(forked(embed, [1, -1]).error)
    assert [(hop["value"], hop["action"]) for hop in run.hops] == [(-1, "observed")]


def every_layout():
    views = [
        lambda ids: ids,
        lambda ids: ids[0, 2],
        lambda ids: ids.t(),
        lambda ids: ids[:, ::2],
        lambda ids: ids[1:].expand(2, 3, 3),
    ]
    for dtype, view, width in itertools.product((torch.int32, torch.int64), views, (1, 3)):
        ids = view(torch.tensor([[1, -5, V], [2**31 - 1, 4, 9]], dtype=dtype))
        before = ids.clone()
        table = torch.arange(V, dtype=torch.float)[:, None].repeat(1, width)
        assert torch.embedding(table, ids)[..., 0].tolist() == before.clamp(0, V - 1).tolist()
        assert torch.equal(ids, before)


@BACKENDS
def test_clamp_takes_any_type_shape_and_stride_and_leaves_the_tensor_alone(backend):
    run = forked(every_layout, policy="clamp", TOKENSAN_BACKEND=backend)
    assert run.result is None
    assert len({hop["call_id"] for hop in run.hops}) == 20
    assert all(hop["replacement"] in (0, V - 1) for hop in run.hops)


def test_a_position_is_never_clamped():
    run = forked(embed, [1] * (POSITIONS + 1), policy="clamp")
    assert type(run.error) is IndexError
    assert [(hop["module"], hop["cause"]) for hop in run.hops] == [
        ("body.wpe", "position_overflow")
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("transformer.wpe", True),
        ("bert.embeddings.position_embeddings", True),
        ("model.decoder.embed_positions", True),
        ("BertEmbedding.token_type_embeddings", True),
        ("OPTLearnedPositionalEmbedding", True),
        ("encoder.pos_embed.0", True),
        ("transformer.wte", False),
        ("position_encoder.embed_tokens", False),
        ("composition", False),
        ("pos_tags", False),
    ],
)
def test_position_tables_are_known_by_name(name, expected):
    assert (index_of(name) is Index.POSITION) is expected


class Subclass(torch.Tensor):
    pass


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(numbered(V).weight)

    def forward(self, ids):
        return functional.embedding(ids, self.codes)


def sharded(ids, by_rows):
    from torch.distributed import init_process_group
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    ids, rows = DTensor.from_local(ids, mesh, [Replicate()]), numbered(V).weight
    if by_rows:
        table = DTensor.from_local(rows[V // 2 :], mesh, [Shard(0)])
        return functional.embedding(ids, table).full_tensor()
    table = DTensor.from_local(rows, mesh, [Shard(1)])
    return compiled(lambda: functional.embedding(ids, table), "aot_eager")().to_local()


def compiled(model, backend):
    return torch.compile(model, fullgraph=True, backend=backend)


def on_default_device(ids):
    with torch.device("cpu"):
        return numbered(V)(ids)


WAYS = {
    "bare": (lambda ids: numbered(V)(ids), "Embedding"),
    "functional": (lambda ids: Functional()(ids), "Functional.codes"),
    "keywords": (lambda ids: torch.embedding(weight=numbered(V).weight, indices=ids), None),
    "max_norm": (lambda ids: numbered(V, max_norm=100.0)(ids), "Embedding"),
    "compiled max_norm": (
        lambda ids: compiled(numbered(V, max_norm=100.0), "aot_eager")(ids),
        None,
    ),
    "subclass": (lambda ids: numbered(V)(ids.as_subclass(Subclass)), "Embedding"),
    "function mode": (on_default_device, "Embedding"),
    "vmap": (lambda ids: torch.vmap(numbered(V))(ids[:, None]), "Embedding"),
    "dtensor": (lambda ids: sharded(ids, by_rows=True), None),
    "compiled dtensor": (lambda ids: sharded(ids, by_rows=False), None),
    "fx": (lambda ids: torch.fx.symbolic_trace(Functional())(ids), "Functional.codes"),
    "dynamo": (lambda ids: compiled(Model(), "eager")(ids), "body.wte"),
    "aot": (lambda ids: compiled(Model(), "aot_eager")(ids), "body.wte"),
}


def look_up(way):
    return WAYS[way][0](torch.tensor([7, V])).flatten().tolist()


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_a_table_is_guarded(way):
    control = forked(look_up, way)
    if way == "dtensor":
        assert control.result == [7, 0]  # no shard owns the id, and none complains
    else:
        assert isinstance(control.error, IndexError | RuntimeError)
    run = forked(look_up, way, policy="clamp")
    assert run.result == [7, V - 1]
    assert [(hop["value"], hop["module"]) for hop in run.hops] == [(V, WAYS[way][1])]
    run = forked(look_up, way, policy="drop")
    assert (run.value, repr(run.error)) == (control.value, repr(control.error))
    assert [hop["value"] for hop in run.hops] == [V]


def from_many_threads():
    tables = [nn.ModuleDict({f"table{n}": numbered(V)}) for n in range(40)]
    barrier = threading.Barrier(4)

    def fault(n):
        model = tables[n]
        barrier.wait()
        with pytest.raises(IndexError) as caught:
            model[f"table{n}"](torch.tensor([V + n]))
        (note,) = caught.value.__notes__
        return int(note.split()[3])

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(fault, range(40)))


def test_each_thread_gets_its_own_error():
    run = forked(from_many_threads, policy="drop")
    assert run.result == [V + n for n in range(40)]
    assert sorted(hop["value"] for hop in run.hops) == run.result


def in_a_step(compile_first, elsewhere):
    model, guard = Model(), Session("cpu", max_requests=4, vocab_size=V)
    model = compiled(model, "aot_eager") if compile_first else model
    with guard.step(["short", "long"], stamp=Stamp(1, Policy.CLAMP)) as step:
        ids = torch.ones(POSITIONS + 1, dtype=torch.int64)
        rows = Rows(ends=torch.tensor([2, len(ids)]))
        step.check_inputs(Site(Event.MODEL_INPUTS, "inputs"), ids, V, rows)
        if elsewhere:
            with ThreadPoolExecutor(1) as pool, pytest.raises(IndexError):
                pool.submit(model, ids).result()
        else:
            model(ids)
    return [(verdict.request_id, verdict.action) for verdict in guard.collect(step)]


@BACKENDS
@pytest.mark.parametrize("compile_first", [False, True])
def test_in_an_engines_step_the_owning_request_fails_instead(compile_first, backend):
    run = forked(in_a_step, compile_first, False, policy="clamp", TOKENSAN_BACKEND=backend)
    assert run.result == [("long", "failed")]
    assert [(hop["module"], hop["cause"]) for hop in run.hops] == [
        ("body.wpe", "position_overflow")
    ]


def test_another_threads_lookup_is_not_blamed_on_the_step():
    assert forked(in_a_step, False, True, policy="clamp").result == []


def with_a_broken_probe():
    from tokensan.probes.pytorch.embeddings import tables

    tables.table_of = None
    return embed([V])


def test_an_error_in_the_probe_is_reported_and_leaves_the_call_to_pytorch():
    run = forked(with_a_broken_probe, policy="drop")
    assert type(run.error) is IndexError
    assert [record["error"] for record in run.events(Event.PROBE_ERROR)] == ["TypeError"]


def test_in_strict_mode_an_error_in_the_probe_stops_the_program():
    run = forked(with_a_broken_probe, policy="drop", TOKENSAN_STRICT=1)
    assert type(run.error).__name__ == "EngineStopped"
    assert [record["reason"] for record in run.events(Event.ENGINE_STOPPED)] == ["strict"]
