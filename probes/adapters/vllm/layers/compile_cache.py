"""Keeps guarded and unguarded graphs apart in vLLM's compile caches, whose keys see no patch.

This must not import torch: vLLM prepares the environment for that import, and may be doing so now.
"""

import os
from types import ModuleType

from tokensan.probes import CACHE_TAG, Call, Probe
from tokensan.probes.attaching.patching import attach


def attach_to(module: ModuleType) -> None:
    attach(PROBES, module)


def add_to_key(call: Call) -> None:
    """Add our tag to the factors from which the keys of the AOT and piecewise caches are made."""
    call.result["TOKENSAN_GRAPHS"] = CACHE_TAG


def use_own_folder(call: Call) -> None:
    """Use a subfolder of the cache, since an explicit `cache_dir` has no key at all."""
    prefix = call["prefix"] or ""  # vLLM expects the path to end in it
    call["cache_dir"] = os.path.join(call["cache_dir"].removesuffix(prefix), CACHE_TAG, prefix)
    os.makedirs(call["cache_dir"], exist_ok=True)


PROBES = [
    Probe("compile_cache", "vllm.envs", "compile_factors", after=add_to_key),
    Probe(
        "compile_cache_folder",
        "vllm.compilation.backends",
        "CompilerManager.initialize_cache",
        ("cache_dir",),
        before=use_own_folder,
        optional=True,
    ),
]
