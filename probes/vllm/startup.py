"""Starts guarding a model runner, and tells the operator what that covers."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tokensan.probes import patching
from tokensan.probes.patching import Call, Probe
from tokensan.probes.sites import Site
from tokensan.probes.vllm import embedding
from tokensan.probes.vllm.worker import Worker
from tokensan.tracer.settings import settings

# Given a loaded runner: further probes that it calls for, and sentences on what stays unguarded.
Inspection = Callable[[Any], tuple[list[Probe], list[str]]]


def startup_probe(
    adapter: str,
    module: str,
    probes: Sequence[Probe],
    output_site: Site,
    inspect: Inspection = lambda runner: ([], []),
) -> Probe:
    def start(call: Call) -> None:
        runner = call["self"]
        further, unguarded = inspect(runner)
        found = patching.coverage([*probes, *further])
        for name, reason in embedding.attached().items():
            if reason is None:
                found.attached.append(name)
            else:
                found.missing[name] = reason
        worker = Worker(runner, output_site, found.can_repair)
        patching.announce(
            adapter,
            found,
            [*unguarded, *_overridden(runner, probes), *_limits(runner.vllm_config)],
            model=worker.model,
            versions={
                name: str(sys.modules[name].__version__)
                for name in ("vllm", "torch", "triton")
                if hasattr(sys.modules.get(name), "__version__")
            },
        )

    return Probe("start-up", module, "GPUModelRunner.load_model", after=start, essential=True)


def _overridden(runner: Any, probes: Sequence[Probe]) -> Iterator[str]:
    """A platform's subclass may or may not call the method that holds the probe."""
    for owner in (runner, getattr(runner, "sampler", None)):
        bases = {base.__name__: base for base in reversed(type(owner).__mro__)}
        for probe in probes:
            class_name, _, method = probe.path.partition(".")
            probed = getattr(getattr(sys.modules.get(probe.module), class_name, None), method, None)
            if class_name in bases and probed and getattr(type(owner), method, None) is not probed:
                yield (
                    f"{type(owner).__name__} overrides {method}: {probe.name} is probed only "
                    "if it calls vLLM's"
                )


def _limits(config: Any) -> Iterator[str]:
    parallel = config.parallel_config
    spans_hosts = getattr(parallel, "nnodes", 1) > 1 or parallel.use_ray
    if parallel.world_size > 1 and spans_hosts:
        yield (
            "a bad id seen only by a rank on another host than the scheduler's is repaired and "
            "recorded, but does not fail its request"
        )
    if not settings().logits:
        yield "logits are not checked (TOKENSAN_LOGITS is off): a broken row can give a legal id"
