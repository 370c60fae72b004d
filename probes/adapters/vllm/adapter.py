"""Hands each watched vLLM module to the probes that are meant for it."""

from types import ModuleType

from tokensan.probes.adapters.vllm import frontend, scheduler
from tokensan.probes.adapters.vllm.runners import v1, v2
from tokensan.probes.attaching import patching

PARTS = {
    "V1 runner": v1.PROBES,
    "V2 runner": v2.PROBES,
    "scheduler": scheduler.PROBES,
    "front end": frontend.PROBES,
}


def attach(module: ModuleType) -> None:
    for probes in PARTS.values():
        patching.attach(probes, module)
