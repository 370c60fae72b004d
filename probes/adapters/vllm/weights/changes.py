"""Follows the calls that change a worker's weights, and has the weights checked after each."""

import functools
from collections.abc import Callable
from typing import Any

from tokensan.probes import Call, Event, Probe, Site
from tokensan.probes.adapters.kit.weight_changes import WeightChanges, needed_modules, note_adapter
from tokensan.probes.adapters.vllm import ranks
from tokensan.probes.adapters.vllm.weights import names
from tokensan.probes.diagnosis.weight_check import WeightCheck

_SITE = Site(Event.WEIGHT, "GPUModelRunner.execute_model")
_ATTRIBUTE = "tokensan_weights"


def follow(runner: Any) -> WeightChanges:
    """Check the weights that a runner has loaded, and again after each change."""
    changes = WeightChanges(_SITE, functools.partial(_new_check, runner))
    setattr(runner, _ATTRIBUTE, changes)
    changes.note("load")
    return changes


def _new_check(runner: Any) -> WeightCheck:
    config, needed = runner.model_config, []
    if ranks.is_first_shard():  # a later rank's may hold only unused ids
        generates, looks_up = config.runner_type == "generate", not config.enable_prompt_embeds
        needed = needed_modules(runner.get_model(), config, head=generates, embedding=looks_up)
    return WeightCheck(names.ModelWeights(runner), needed, runner.vllm_config.instance_id)


def _on_worker(hook: Callable[[WeightChanges, Call], None]) -> Callable[[Call], None]:
    def run(call: Call) -> None:
        if (changes := getattr(call["self"].model_runner, _ATTRIBUTE, None)) is not None:
            hook(changes, call)

    return run


@_on_worker
def _slept(changes: WeightChanges, call: Call) -> None:
    changes.is_refilling |= (call["level"] or 1) > 1


@_on_worker
def _woke(changes: WeightChanges, call: Call) -> None:
    if call["tags"] is None or "weights" in call["tags"]:
        changes.note("wake_up")


@_on_worker
def _reloaded(changes: WeightChanges, call: Call) -> None:
    changes.note("reload")


@_on_worker
def _updated_in_part(changes: WeightChanges, call: Call) -> None:
    changes.note("reload", is_whole=False)


def _loaded_adapter(call: Call) -> None:
    request = call["lora_request"]
    names.adapter_names[request.lora_int_id] = request.lora_name
    broken = names.broken_in_adapter(call.result)
    note_adapter(request.lora_name, request.lora_path, request.lora_int_id, broken)


_WORKER = "vllm.v1.worker.gpu_worker"
PROBES = [
    *(
        Probe(name, _WORKER, f"Worker.{method}", after=hook, optional=True, if_present=True)
        for name, method, hook in (
            ("sleep", "sleep", _slept),
            ("wake-up", "wake_up", _woke),
            ("weight reload", "reload_weights", _reloaded),
            ("weight updates", "update_weights", _updated_in_part),
            ("finished weight updates", "finish_weight_update", _reloaded),
        )
    ),
    Probe(
        "adapter loading",
        "vllm.lora.worker_manager",
        "WorkerLoRAManager._load_adapter",
        ("lora_request",),
        after=_loaded_adapter,
        optional=True,
    ),
]
