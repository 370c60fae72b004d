"""Follows the calls that change a rank's weights, and has the weights checked after each."""

import os
from collections.abc import Callable
from typing import Any

from tokensan.probes import Call, Event, Probe, Site, Step, dispensable
from tokensan.probes.adapters.sglang.kv import srt
from tokensan.probes.adapters.sglang.weights import ModelWeights, broken_in_adapter
from tokensan.probes.diagnosis.weight_check import NON_FINITE, WeightCheck, record_weight
from tokensan.probes.diagnosis.weights import layer_of

_SITE = Site(Event.WEIGHT, "Scheduler.run_batch")
_ATTRIBUTE = "tokensan_weights"
_WHAT = "the check of the weights"

_reported_adapters: set[tuple[str, str]] = set()  # SGLang loads one again after it was evicted


class WeightChanges:
    def __init__(self, scheduler: Any) -> None:
        self.are_in_doubt = False  # so that the next step has to look
        self._scheduler = scheduler
        self._check: WeightCheck | None = None
        self._unchecked: str | None = None  # the change since the last check
        self._changes = 0
        setattr(scheduler, _ATTRIBUTE, self)

    def note(self, change: str, *, is_whole: bool) -> None:
        """Check now or, if further calls may yet complete the change, before the next step."""
        self._changes += 1
        self._unchecked, self.are_in_doubt = change, True
        if is_whole and "weights" not in self._scheduler.weight_updater.offload_tags:
            with dispensable(_WHAT):
                self._check_now(change)

    def before_step(self, step: Step, is_decode: bool) -> None:
        """Fail the step's requests if the weights can only give junk, which no NaN would show."""
        with dispensable(_WHAT):
            if self._unchecked is not None:
                self._check_now(self._unchecked)
            elif self._check and not self._check.is_still_fatal():
                self._changes += 1
                self._check_now("reload")
            if (weight := self._check and self._check.fatal) and (step.repair or not is_decode):
                for request_id in step.memo.reqs:
                    step.condemn(_SITE, request_id, weight=weight)

    def _check_now(self, change: str) -> None:
        self._unchecked, self.are_in_doubt = None, False
        if self._check is None:
            runner = self._scheduler.tp_worker.model_runner
            # The ranks of one server have one parent.
            self._check = WeightCheck(ModelWeights(runner), _needed(runner), str(os.getppid()))
        self._check.check(change, self._changes)
        self.are_in_doubt = self._check.fatal is not None


def _needed(runner: Any) -> list[str]:
    """Return the input embedding and the head. A later rank's shard may hold only unused ids."""
    if srt("managers.scheduler").get_parallel().tp_rank:
        return []
    # A model with tied weights may keep a head that it never loads or uses.
    is_tied = getattr(runner.model_config.hf_text_config, "tie_word_embeddings", False)
    ends = ["lm_head"] * (runner.is_generation and not is_tied) + ["embed_tokens"]
    paths = dict(runner.model.named_modules())
    own = {each.removesuffix(".base_layer").rpartition(".")[2]: each for each in paths}
    return [own[each] for each in ends if each in own]


def _loaded(call: Call) -> None:
    if (changes := getattr(call["self"], _ATTRIBUTE, None)) is not None:
        changes.note("load", is_whole=True)


def _noting(change: str, is_whole: bool) -> Callable[[Call], None]:
    def hook(call: Call) -> None:
        if (changes := getattr(call["self"].scheduler, _ATTRIBUTE, None)) is not None:
            changes.note(change, is_whole=is_whole)

    return hook


def _loaded_adapter(call: Call) -> None:
    adapter = call["lora_ref"]
    broken = broken_in_adapter(call["self"].loras[adapter.lora_id])
    if not broken:
        _reported_adapters.discard((adapter.lora_name, adapter.lora_path))
    elif (key := (adapter.lora_name, adapter.lora_path)) not in _reported_adapters:
        _reported_adapters.add(key)
        place = {"parameter": broken[0], "layer": layer_of(broken[0]), "adapter": adapter.lora_name}
        found = place | {"defect": NON_FINITE, "count": len(broken), "after": "adapter_load"}
        record_weight(found, f"adapter-{adapter.lora_id}")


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
