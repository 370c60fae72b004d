"""Keeps guarded and unguarded graphs apart in PyTorch's compile caches."""

import functools
from types import ModuleType
from typing import Any

# In the key of every compile cache. Count it up when `graph_ops`, or their places, change.
CACHE_TAG = "tokensan-3"


def tag_compile_cache() -> None:
    """Add our tag to PyTorch's cache keys, which it computes before our operators are in a graph.

    Untagged, a wrapped run would load an unguarded graph, and an unwrapped run one it cannot run.
    """
    from torch.compiler import config

    if hasattr(config, "cache_key_tag"):
        config.cache_key_tag = _tagged(config.cache_key_tag)


@functools.cache
def keep_cache_tag(codecache: ModuleType) -> None:
    """Add the tag to each key too: other threads, and a program's own tag, lose the setting."""
    collect = codecache.FxGraphHashDetails.__init__

    @functools.wraps(collect)
    def collect_with_tag(self: Any, *args: Any, **kwargs: Any) -> None:
        collect(self, *args, **kwargs)
        self.cache_key_tag = _tagged(getattr(self, "cache_key_tag", ""))

    codecache.FxGraphHashDetails.__init__ = collect_with_tag


def _tagged(tag: str) -> str:
    return tag if tag.endswith(CACHE_TAG) else tag + CACHE_TAG
