"""Keeps guarded and unguarded graphs apart in PyTorch's compile caches."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

# In the key of every compile cache. Count it up when `graph_ops`, or their places, change.
CACHE_TAG = "tokensan-5"

guards_graphs = threading.Event()  # set for as long as compiled graphs get our operators


@contextlib.contextmanager
def graphs_guarded() -> Iterator[None]:
    """Tag the graphs that are compiled in this block, and use none that was compiled before it."""
    if (dynamo := sys.modules.get("torch._dynamo")) and hasattr(dynamo, "reset_code_caches"):
        dynamo.reset_code_caches()  # it would go on running the unguarded graphs in its memory
    guards_graphs.set()
    yield
    guards_graphs.clear()


@functools.cache
def keep_cache_tag(codecache: ModuleType) -> None:
    """Add our tag to each guarded graph's key, which is computed before our operators are in it.

    Untagged, a wrapped run would load an unguarded graph, and an unwrapped run one it cannot run.
    PyTorch's own setting for a tag would not do: it holds for one thread, and programs replace it.
    """
    collect = codecache.FxGraphHashDetails.__init__

    @functools.wraps(collect)
    def collect_with_tag(self: Any, *args: Any, **kwargs: Any) -> None:
        collect(self, *args, **kwargs)
        if guards_graphs.is_set():
            self.cache_key_tag = getattr(self, "cache_key_tag", "") + CACHE_TAG

    codecache.FxGraphHashDetails.__init__ = collect_with_tag
