"""For tests only: lets the official SGLang wheel run its GPU code paths on CPU tensors."""

import importlib

from sglang_rig import absent_packages

_PARTS = """loopback idling speculation caches data_parallel whole_pages faults weights images waves
    unpinned without wrong_kv"""

absent_packages.install()  # SGLang asks for its platform before it runs plugins.


def platform_class():
    return "sglang_rig.platform:Platform"


def install():
    for part in _PARTS.split():
        importlib.import_module(f"sglang_rig.{part}").install()
