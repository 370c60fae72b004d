"""vLLM's adapters: one for each part, since the parts may run in different processes."""

from types import ModuleType

from tokensan.probes import Adapter
from tokensan.probes.adapters.vllm import facts, progress, scheduler
from tokensan.probes.adapters.vllm.frontend import beams, health, outputs, routes, rust
from tokensan.probes.adapters.vllm.runners import v1, v2

PARTS = [
    Adapter("vLLM's V1 runner", v1.PROBES),
    Adapter("vLLM's V2 runner", v2.PROBES),
    Adapter("vLLM's scheduler", scheduler.PROBES),
    Adapter("vLLM's monitoring", [facts.PROBE, progress.PROBE]),
    Adapter(
        "vLLM's front end",
        [each for part in (outputs, routes, health, beams, rust) for each in part.PROBES],
    ),
]


def attach(module: ModuleType) -> None:
    for part in PARTS:
        part.attach()
