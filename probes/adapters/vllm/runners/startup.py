"""Starts guarding a model runner, and tells the operator what that covers."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tokensan.probes import Adapter, Call, Probe, Site, Stage
from tokensan.probes.adapters.vllm.layers import direct_lookups, embedding
from tokensan.probes.adapters.vllm.ranks import is_first_stage, is_last_stage
from tokensan.probes.adapters.vllm.runners.worker import Worker


class Inspection(NamedTuple):
    """What a loaded runner shows."""

    probes: Sequence[Probe] = ()  # further ones that it calls for
    unguarded: Sequence[str] = ()  # sentences for the operator
    idle_stages: Sequence[str] = ()  # which those sentences account for
    further_stages: Sequence[str] = ()  # that each of its steps passes


def startup_probe(
    name: str,
    module: str,
    probes: Sequence[Probe],
    output_site: Site,
    carry_out_later: Callable[[Worker], None],
    inspect: Callable[[Any], Inspection] = lambda runner: Inspection(),
) -> Probe:
    def start(call: Call) -> None:
        runner = call["self"]
        seen = inspect(runner)
        adapter = Adapter(name, [*probes, *seen.probes, *embedding.LAYERS.probes])
        missing = adapter.coverage().missing
        stages = _stages_of_a_step(runner.vllm_config, seen) - missing.keys()
        unguarded = [*seen.unguarded, *_overridden(runner, probes), *_notes()]
        if any(each.startswith("compile_cache") for each in missing):
            unguarded.append("a cached graph may be unguarded: set VLLM_DISABLE_COMPILE_CACHE=1")
        Worker(adapter, runner, output_site, stages, unguarded, carry_out_later)
        drafter = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
        for model in (runner.model, getattr(drafter, "model", None)):
            if model is not None and hasattr(model, "named_modules"):
                direct_lookups.probe_short_position_tables(model, runner.max_model_len)

    return Probe("start-up", module, "GPUModelRunner.load_model", after=start, essential=True)


def _stages_of_a_step(config: Any, seen: Inspection) -> set[str]:
    encodes_only = getattr(config.ec_transfer_config, "is_ec_producer", False)
    if encodes_only or getattr(config, "is_mm_encoder_only", False):
        return set()
    stages = {Stage.INPUTS, *seen.further_stages}
    if is_first_stage():
        stages.add(Stage.EMBEDDING)
    if is_last_stage() and config.model_config.runner_type != "pooling":
        stages |= {Stage.SAMPLED, Stage.LOGITS}
    return stages.difference(seen.idle_stages)


def _overridden(runner: Any, probes: Sequence[Probe]) -> Iterator[str]:
    """Yield a warning for each probed method that a platform's subclass overrides."""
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


def _notes() -> Iterator[str]:
    if os.environ.get("VLLM_RAISE_ON_LOGIT_NANS", "0") != "0":
        yield "under the policy drop a NaN costs one request, despite VLLM_RAISE_ON_LOGIT_NANS"
