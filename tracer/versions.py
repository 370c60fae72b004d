"""The versions of each engine that the tests run on."""

from collections.abc import Mapping

TESTED = {"vllm": ("0.17.1", "0.24.0", "0.35.0", "0.36.0"), "sglang": ("1.0.1",)}


def untested(versions: Mapping[str, str]) -> list[str]:
    """Return the engines among these packages whose version is not tested, as "vllm 0.37.0"."""
    return [
        f"{name} {version}"
        for name, version in versions.items()
        if name in TESTED and version.partition("+")[0] not in TESTED[name]  # +cu129 is a build
    ]
