"""Where the probes of continuous batching go."""

import sys
from collections.abc import Callable
from typing import Any

from tokensan.probes import Adapter, Call, Probe
from tokensan.probes.adapters.transformers.batching import peaks
from tokensan.probes.adapters.transformers.batching.steps import Steps
from tokensan.probes.attaching.patching import Coverage, announce

_PACKAGE = "transformers.generation.continuous_batching"
_API, _RUNNER = f"{_PACKAGE}.continuous_api", f"{_PACKAGE}.model_runner"
_NAME = "transformers' continuous batching"
_STEPS = "_tokensan_steps"


def start(call: Call) -> None:
    """Guard a manager's batch processor. This runs again each time that its loop starts."""
    processor = call.result
    if (steps := vars(processor).get(_STEPS)) is not None:
        steps.requests.launched.clear()
    elif ADAPTER.coverage().can_repair:
        steps = Steps(ADAPTER, call["self"], processor)
        processor.inputs_and_outputs.clear_graphs()  # if it ran before the guard was turned on
        for part in (processor, processor.scheduler, processor.model_runner):
            vars(part)[_STEPS] = steps


def warn_if_unguarded(call: Call) -> None:
    if not (found := ADAPTER.coverage()).can_repair:
        reason = f"transformers {sys.modules['transformers'].__version__} has no such function"
        absent = {each.name: reason for each in ADAPTER.probes if each.name not in found.attached}
        loss = ["continuous batching is not guarded: a bad request can fail the others"]
        announce(_NAME, Coverage([], absent | found.missing, can_repair=False), loss)


def _with_steps(hook: Callable[[Steps, Call], Any]) -> Callable[[Call], Any]:
    """Return a hook that leaves alone the trial processor with which the engine sizes its cache."""

    def run(call: Call) -> Any:
        steps = vars(call["self"]).get(_STEPS)
        return None if steps is None else hook(steps, call)

    return run


@_with_steps
def warm_up(steps: Steps, call: Call) -> object:
    return steps.warming_up()


@_with_steps
def prompt(steps: Steps, call: Call) -> None:
    steps.check_prompt(call["state"])


@_with_steps
def schedule(steps: Steps, call: Call) -> object:
    return steps.requests.second_tries_alone(call) if steps.requests.second_tries else None


@_with_steps
def begin(steps: Steps, call: Call) -> None:
    steps.begin()


@_with_steps
def compute(steps: Steps, call: Call) -> object:
    return steps.computing(call["batch_data"]) if steps.requests.launched else None


@_with_steps
def deliver(steps: Steps, call: Call) -> object:
    return steps.delivering() if steps.requests.launched else None


def _probe(name: str, module: str, path: str, *arguments: str, **hooks: Any) -> Probe:
    # vLLM and SGLang bring older versions and never batch with them. So a function that is absent
    # is no problem for `tokensan doctor`, and is warned of when a manager starts.
    return Probe(name, module, path, arguments, essential=True, if_present=True, **hooks)


ADAPTER = Adapter(
    _NAME,
    [
        _probe("manager", _API, "ContinuousBatchingManager.start", before=warn_if_unguarded),
        _probe("start-up", _API, "ContinuousBatchingManager._get_batch_processor", after=start),
        _probe("warm-up", _API, "ContinuousBatchProcessor.warmup", around=warm_up),
        _probe("prompts", _API, "Scheduler.add_waiting_request", "state", after=prompt),
        _probe("schedule", _API, "Scheduler._process_candidates", "candidates", around=schedule),
        _probe("step", _API, "ContinuousBatchProcessor._generation_step", before=begin),
        _probe("model inputs", _RUNNER, "ModelRunner.compute_batch", "batch_data", around=compute),
        _probe(
            "model logits",
            _API,
            "ContinuousBatchingLogitsProcessorList.__call__",
            *("input_ids", "scores"),
            wrap=peaks.note_model_logits,
        ),
        _probe("sampler", _RUNNER, "ModelRunner._sample", "scores", wrap=peaks.note_sampled_logits),
        _probe("delivery", _API, "ContinuousBatchProcessor.update_batch", around=deliver),
    ],
    scheduler=lambda requests: requests,
)
