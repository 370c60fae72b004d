"""Follows the calls that change a rank's weights, and has the weights checked after each."""

import functools
import os
from collections.abc import Callable
from typing import Any

from tokensan.probes import Call, Event, Probe, Site
from tokensan.probes.adapters.kit.weight_changes import WeightChanges, needed_modules, note_adapter
from tokensan.probes.adapters.sglang.kv import srt
from tokensan.probes.adapters.sglang.weights import ModelWeights, broken_in_adapter
from tokensan.probes.diagnosis.weight_check import WeightCheck

_SITE = Site(Event.WEIGHT, "Scheduler.run_batch")
_ATTRIBUTE = "tokensan_weights"


def follow(scheduler: Any) -> WeightChanges:
    changes = WeightChanges(_SITE, functools.partial(_new_check, scheduler.tp_worker.model_runner))
    setattr(scheduler, _ATTRIBUTE, changes)
    return changes


def _new_check(runner: Any) -> WeightCheck:
    config, needed = runner.model_config, []
    if not srt("managers.scheduler").get_parallel().tp_rank:  # another's may hold only unused ids
        needed = needed_modules(runner.model, config, head=runner.is_generation, embedding=True)
    # The ranks of one server have one parent.
    return WeightCheck(ModelWeights(runner), needed, str(os.getppid()))


def _note(scheduler: Any, change: str, is_whole: bool) -> None:
    if (changes := getattr(scheduler, _ATTRIBUTE, None)) is not None:
        is_released = "weights" in scheduler.weight_updater.offload_tags
        changes.note(change, is_whole=is_whole and not is_released)


def _loaded(call: Call) -> None:
    _note(call["self"], "load", True)


def _noting(change: str, is_whole: bool) -> Callable[[Call], None]:
    return lambda call: _note(call["self"].scheduler, change, is_whole)


def _loaded_adapter(call: Call) -> None:
    adapter = call["lora_ref"]
    broken = broken_in_adapter(call["self"].loras[adapter.lora_id])
    note_adapter(adapter.lora_name, adapter.lora_path, adapter.lora_id, broken)


_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater"
# Each call, the change that it makes, and whether that is whole when it returns.
_CHANGES = (
    ("update_weights_from_disk", "reload", True),
    ("update_weights_from_tensor", "reload", False),
    ("update_weights_from_distributed", "reload", False),
    ("update_weights_from_ipc", "reload", False),
    ("plugin_weight_update", "reload", False),
    ("end_weight_update", "reload", True),
    ("resume_memory_occupation", "wake_up", False),  # a trainer then sends the weights
)

# fmt: off
PROBES = [
    Probe("loaded weights", "sglang.srt.managers.scheduler", "Scheduler.run_event_loop",
          before=_loaded),
    *(Probe(f"weights: {method}", _UPDATER, f"SchedulerWeightUpdaterManager.{method}",
            after=_noting(change, is_whole), optional=True, if_present=True)
      for method, change, is_whole in _CHANGES),
    *(Probe(f"weights: {method}", "sglang.srt.lora.lora_manager", f"LoRAManager.{method}",
            ("lora_ref",), after=_loaded_adapter, optional=True)
      for method in ("load_lora_weights", "load_lora_weights_from_tensors")),
]
# fmt: on
