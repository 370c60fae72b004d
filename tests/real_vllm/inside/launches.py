"""Runs in a rig: notes the guard's Triton launches, and the replays of graphs."""

import torch
from cpu_rig import graphs
from triton.runtime.interpreter import InterpretedFunction

_launches = []


def watch():
    """A replayed graph passes by this, as it passes by Triton's launcher on a GPU."""
    run = InterpretedFunction.run

    def noted(kernel, *args, **kwargs):
        if kernel.fn.__module__.startswith("tokensan."):
            # With the last argument, a block size, these are all that picks a compiled variant.
            dtypes = [str(each.dtype) for each in args if isinstance(each, torch.Tensor)]
            _launches.append((kernel.fn.__name__, id(kernel), *dtypes, args[-1]))
        return run(kernel, *args, **kwargs)

    InterpretedFunction.run = noted


def take_launches(llm):
    launches, _launches[:] = _launches[:], []
    return launches


def take_replays(llm):
    counts = {"full": graphs.replays["run_fullgraph"], "piecewise": graphs.replays["__call__"]}
    graphs.replays.clear()
    return counts
