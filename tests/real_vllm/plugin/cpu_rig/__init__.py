"""A vLLM platform plugin that runs the stock GPU model runners on a CPU. For tests only."""


def platform_class():
    return "cpu_rig.platform.RigPlatform"
