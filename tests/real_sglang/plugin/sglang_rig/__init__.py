"""For tests only: lets the official SGLang wheel run its GPU code paths on CPU tensors."""

from sglang_rig import absent_packages

absent_packages.install()  # SGLang asks for its platform before it runs plugins.


def platform_class():
    return "sglang_rig.platform:Platform"


def install():
    from sglang_rig import faults, idling, loopback, speculation, whole_pages

    for part in (loopback, idling, speculation, whole_pages, faults):
        part.install()
