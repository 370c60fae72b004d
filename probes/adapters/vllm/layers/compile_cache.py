"""Keeps guarded and unguarded graphs apart in vLLM's compile caches, whose keys see no patch.

This must not import torch: vLLM prepares the environment for that import, and may be doing so now.
"""

import os
from types import ModuleType

from tokensan.probes.attaching import patching
from tokensan.probes.attaching.patching import Call, Probe
from tokensan.probes.pytorch.compile_cache import CACHE_TAG

_ENVS = "vllm.envs"
_salted = False


def attach(module: ModuleType) -> None:
    global _salted
    patching.attach([_CACHE_FOLDER], module)
    if module.__name__ == _ENVS and hasattr(module, "compile_factors"):
        # Every variable that vLLM has registered is in the keys of its AOT and piecewise caches.
        module.environment_variables["TOKENSAN_GRAPHS"] = lambda: CACHE_TAG
        _salted = True


def missing() -> str | None:
    """Why a cached graph could be the wrong kind, if it could."""
    reasons = [] if _salted else [f"{_ENVS} has no compile_factors"]
    reasons += patching.coverage([_CACHE_FOLDER]).missing.values()
    return f"{reasons[0]}; set VLLM_DISABLE_COMPILE_CACHE=1" if reasons else None


def _use_own_folder(call: Call) -> None:
    """An explicit `cache_dir` has no key at all."""
    prefix = call["prefix"] or ""  # vLLM expects the path to end in it
    call["cache_dir"] = os.path.join(call["cache_dir"].removesuffix(prefix), CACHE_TAG, prefix)
    os.makedirs(call["cache_dir"], exist_ok=True)


_CACHE_FOLDER = Probe(
    "compile_cache",
    "vllm.compilation.backends",
    "CompilerManager.initialize_cache",
    ("cache_dir",),
    before=_use_own_folder,
    optional=True,
)
