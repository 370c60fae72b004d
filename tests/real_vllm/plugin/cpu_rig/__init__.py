"""A vLLM platform plugin that runs the stock GPU model runners on a CPU. For tests only."""

from cpu_rig import no_torchvision


def platform_class():
    no_torchvision.install()  # Here, to reach the process in which vLLM inspects a model.
    return "cpu_rig.platform.RigPlatform"
