"""The embedding probe with no adapter. Each program has a process of its own, since a device-side
assert ends a CUDA context for good."""

import pytest

from tests.support import wrapped

pytestmark = pytest.mark.usefixtures("gpu")

TABLE = """
    import torch
    table = torch.nn.Embedding.from_pretrained(torch.arange(10.0)[:, None]).cuda()
    ids = torch.tensor([1, 2], device="cuda")
"""
EAGER = """
    def look_up():
        return table(ids)
"""
CAPTURED = """
    table(ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows = table(ids)

    def look_up():
        graph.replay()
        return rows
"""
COMPILED = """
    compiled = torch.compile(table, fullgraph=True, mode="reduce-overhead")

    def look_up():
        return compiled(ids)
"""
TRAFFIC = """
    for last in (2, 3, 4, 5, 77, 6):
        ids[1] = last
        print(int(look_up()[1]), flush=True)
"""
WAYS = pytest.mark.parametrize(
    "way", [EAGER, CAPTURED, COMPILED], ids=["eager", "graph", "compile"]
)


def run(way, folder, policy=None):
    command = wrapped.python(TABLE, way, TRAFFIC)
    return wrapped.finish(
        wrapped.wrapped(command, "--policy", policy) if policy else command, folder
    )


@WAYS
def test_control_a_bad_id_is_a_device_side_assert(way, tmp_path):
    assert "device-side assert" in run(way, tmp_path).stderr


@WAYS
def test_clamp_goes_on_and_records_the_id(way, tmp_path):
    done = run(way, tmp_path, "clamp")
    assert done.stdout.split() == ["2", "3", "4", "5", "9", "6"], done.stderr
    (hop,) = wrapped.stored(tmp_path, "embed_input_ids_out_of_range")
    assert hop["value"] == 77


@WAYS
def test_assert_raises_on_the_host_before_the_output_is_used(way, tmp_path):
    done = run(way, tmp_path, "assert")
    assert "InvalidTokenError" in done.stderr
    assert "device-side assert" not in done.stderr
    assert done.stdout.split() == ["2", "3", "4", "5"]


@WAYS
def test_drop_names_the_id_and_leaves_the_rest_to_pytorch(way, tmp_path):
    done = run(way, tmp_path, "drop")
    assert "device-side assert" in done.stderr and "id 77 is outside" in done.stderr
    assert done.stdout == run(way, tmp_path).stdout
