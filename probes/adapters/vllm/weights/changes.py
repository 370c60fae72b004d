"""Follows the calls that change a worker's weights, and has the weights checked after each."""

from collections.abc import Callable
from typing import Any

from tokensan.probes import Call, Event, Probe, Site, Step, dispensable
from tokensan.probes.adapters.vllm import ranks
from tokensan.probes.adapters.vllm.weights import names
from tokensan.probes.diagnosis.weight_check import NON_FINITE, WeightCheck, record_weight
from tokensan.probes.diagnosis.weights import layer_of

_SITE = Site(Event.WEIGHT, "GPUModelRunner.execute_model")
_ATTRIBUTE = "tokensan_weights"
_WHAT = "the check of the weights"

_reported_adapters: set[tuple[str, str]] = set()  # vLLM loads one again after it was evicted


class WeightChanges:
    def __init__(self, runner: Any) -> None:
        self.are_in_doubt = False  # so that the next step has to look
        self._unchecked: str | None = None  # the change since the last check
        self._is_refilling = False  # since sleep level 2, which may take several calls to undo
        self._changes = 0
        setattr(runner, _ATTRIBUTE, self)
        with dispensable(_WHAT):
            weights = names.ModelWeights(runner)
            self._check = WeightCheck(weights, _needed(runner), runner.vllm_config.instance_id)
            self.note("load")

    def note_sleep(self, level: int) -> None:
        self._is_refilling |= level > 1

    def note(self, change: str, *, is_whole: bool = True) -> None:
        """Check now or, if further calls may yet complete the change, before the next step."""
        self._changes += 1
        self._unchecked, self.are_in_doubt = change, True
        if is_whole and not self._is_refilling:
            self._check_now(change)

    def before_step(self, step: Step, scheduler_output: Any) -> None:
        """Fail the step's requests if the weights can only give junk, which no NaN would show."""
        with dispensable(_WHAT):
            if self._unchecked is not None:
                self._check_now(self._unchecked)
            elif not self._check.is_still_fatal():
                self._changes += 1
                self._check_now("reload")
            if (weight := self._check.fatal) is not None:
                new = [each.req_id for each in scheduler_output.scheduled_new_reqs]
                for request_id in scheduler_output.num_scheduled_tokens if step.repair else new:
                    step.condemn(_SITE, request_id, weight=weight)

    def _check_now(self, change: str) -> None:
        self._unchecked, self._is_refilling, self.are_in_doubt = None, False, False
        self._check.check(change, self._changes)
        self.are_in_doubt = self._check.fatal is not None


def _needed(runner: Any) -> list[str]:
    """Return the input embedding and the head. A later rank's shard may hold only unused ids."""
    config = runner.model_config
    ends = ["lm_head"] * (config.runner_type == "generate")
    ends += ["embed_tokens"] * (not config.enable_prompt_embeds)
    paths = dict(runner.get_model().named_modules()) if ranks.is_first_shard() else {}
    own = {each.removesuffix(".base_layer").rpartition(".")[2]: each for each in paths}
    return [own[each] for each in ends if each in own]


def _on_worker(hook: Callable[[WeightChanges, Call], None]) -> Callable[[Call], None]:
    def run(call: Call) -> None:
        if (changes := getattr(call["self"].model_runner, _ATTRIBUTE, None)) is not None:
            hook(changes, call)

    return run


@_on_worker
def _slept(changes: WeightChanges, call: Call) -> None:
    changes.note_sleep(call["level"] or 1)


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
    broken, key = names.broken_in_adapter(call.result), (request.lora_name, request.lora_path)
    if not broken:
        _reported_adapters.discard(key)
    elif key not in _reported_adapters:
        _reported_adapters.add(key)
        place = {"parameter": broken[0], "layer": layer_of(broken[0]), "adapter": request.lora_name}
        found = place | {"defect": NON_FINITE, "count": len(broken), "after": "adapter_load"}
        record_weight(found, f"adapter-{request.lora_int_id}")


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
