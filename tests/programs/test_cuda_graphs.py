"""A lookup in a CUDA graph with no adapter. The graph is a stand-in, and the kernel is real."""

import pytest
import torch
from torch import nn

from tests.support.forked import forked

V = 10


def replay_with_a_bad_id():
    """Return the rows that a replay hands its caller, or the error that it meets instead."""
    from triton.runtime.interpreter import GridExecutor

    from tokensan.probes.pytorch.embeddings import lookups

    launches, launch = [], GridExecutor.__call__
    table = nn.Embedding.from_pretrained(torch.arange(V, dtype=torch.float)[:, None])
    ids = torch.tensor([1, 2])

    class Graph:
        def replay(self):
            """Launch the captured kernels on the captured tensors, and run no other Python."""
            for arguments in launches:
                launch(*arguments)
            self.rows = torch.ops.aten.embedding(table.weight, safe)

    torch.cuda.CUDAGraph = Graph
    torch.cuda.synchronize = torch.cuda.set_device = lambda device=None: None
    lookups._prepare_for_capture(ids.device)
    with pytest.MonkeyPatch.context() as capture:
        capture.setattr(lookups, "is_capturing", lambda device: True)
        capture.setattr(GridExecutor, "__call__", lambda *arguments: launches.append(arguments))
        safe = lookups.check_table(ids, V, table.weight)
    graph = Graph()
    graph.replay()
    assert launches and graph.rows.flatten().tolist() == [1, 2]
    ids[1] = 77
    try:
        graph.replay()
    finally:
        lookups.calls().findings.drain()  # as at the program's exit
    return graph.rows.flatten().tolist()


@pytest.mark.parametrize(
    ("policy", "rows", "error", "action"),
    [
        ("drop", None, "index out of range in self", "observed"),
        ("assert", None, "token id 77 is outside [0, 10)", "raised"),
        ("clamp", [1, V - 1], None, "clamped"),
    ],
)
def test_only_clamp_hands_the_caller_a_substitutes_row(policy, rows, error, action):
    run = forked(replay_with_a_bad_id, policy=policy, TOKENSAN_BACKEND="triton")
    assert run.value == rows, run.traceback
    assert error is None or error in str(run.error), run.traceback
    (hop,) = run.hops
    assert (hop["value"], hop["action"], hop["policy"]) == (77, action, policy)
