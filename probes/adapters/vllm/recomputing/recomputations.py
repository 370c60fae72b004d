"""Queues hidden requests, keeps them out of vLLM's statistics, and ends them when it must."""

from collections.abc import Callable
from typing import Any

from tokensan.probes import STOP_REASON_PREFIX, Call, Probe, Verdict, contained
from tokensan.probes.adapters.vllm.failing import Failures
from tokensan.probes.adapters.vllm.kv.quarantine import Quarantine
from tokensan.tracer.policies import HARMLESS
from tokensan.tracer.records import Action

_ATTRIBUTE = "tokensan_recomputations"
_ENDED = "vLLM ended the request that was to compute the same tokens again"
_INTERRUPTED = "the engine got a call of {} first, after which its weights may be others"
_LAST_STEPS = 4096  # that an in-process engine takes for recomputations alone


class Recomputations:
    def __init__(self, scheduler: Any, quarantine: Quarantine, failures: Failures) -> None:
        # For each that has not ended, what is told why it has.
        self.running: dict[str, Callable[[str], None]] = {}
        self._scheduler, self._quarantine, self._failures = scheduler, quarantine, failures
        self.has_held_outputs = False  # so that an in-process engine's caller steps on by itself
        self._unqueued: list[Any] = []
        self._preemptions: dict[Any, int] = {}  # of each queued request, as of the last statistics
        setattr(scheduler, _ATTRIBUTE, self)

    def add(self, request: Any, on_end: Callable[[str], None]) -> None:
        """Have a hidden request queued, once vLLM has finished with the step's output."""
        self.running[request.request_id] = on_end
        self._quarantine.offloads.note_recomputation(request)
        self._unqueued.append(request)

    def before_delivery(self, verdicts: list[Verdict]) -> list[Verdict]:
        """Make the verdicts on recomputations fatal: under every policy we clean up our own NaN."""
        for request_id in self.running:
            self._quarantine.evict(self._quarantine.in_flight.blocks(request_id))
        own = [each for each in verdicts if each.request_id in self.running and each.saw_nan]
        for verdict in own:
            if verdict.stake not in HARMLESS and verdict.request_id is not None:
                self._failures.due[verdict.request_id] = (
                    f"{STOP_REASON_PREFIX}a recomputation's NaN"
                )
        others = [each for each in verdicts if each.request_id not in self.running]
        return [*others, *(each._replace(action=Action.FAILED) for each in own)]

    def after_delivery(self, outputs: dict[int, Any]) -> None:
        for stats in filter(None, (each.scheduler_stats for each in outputs.values())):
            self._leave_out_of(stats)
        self.queue()
        self._forget_ended(_ENDED)

    def queue(self) -> None:
        waiting = self._scheduler.waiting
        while self._unqueued:
            self._scheduler.add_request(hidden := self._unqueued.pop())
            self._preemptions[hidden] = hidden.num_preemptions
            if hidden in waiting:  # first, so that it ends before a second try can fail
                waiting.remove_request(hidden)
                waiting.prepend_request(hidden)

    def cancel(self, why: str) -> None:
        self._unqueued = []
        for request_id in list(self.running):
            if (request := self._scheduler.requests.get(request_id)) is not None:
                self._scheduler.finish_requests(request_id, type(request.status).FINISHED_ABORTED)
        self._forget_ended(why)

    def is_all_that_runs(self) -> bool:
        requests = self._scheduler.requests.items()
        is_alone = all(name in self.running or each.is_finished() for name, each in requests)
        return is_alone and not self.has_held_outputs

    def _leave_out_of(self, stats: Any) -> None:
        deferred = getattr(self._scheduler, "deferred_waiting", ())
        for hidden, before in self._preemptions.items():
            if hasattr(stats, "num_preempted_reqs"):  # older releases count in the front end
                stats.num_preempted_reqs -= hidden.num_preemptions - before
                self._preemptions[hidden] = hidden.num_preemptions
            if hidden.status.name == "RUNNING":
                stats.num_running_reqs = max(stats.num_running_reqs - 1, 0)
            elif hidden in deferred:
                stats.num_skipped_waiting_reqs = max(stats.num_skipped_waiting_reqs - 1, 0)
            elif not hidden.is_finished():
                stats.num_waiting_reqs = max(stats.num_waiting_reqs - 1, 0)

    def _forget_ended(self, why: str) -> None:
        self._preemptions = {
            hidden: count for hidden, count in self._preemptions.items() if not hidden.is_finished()
        }
        for request_id in list(self.running):
            request = self._scheduler.requests.get(request_id)
            if request is None or request.is_finished():
                self.running.pop(request_id)(why)


def _recomputations_of(core: Any) -> Recomputations | None:
    return getattr(getattr(core, "scheduler", None), _ATTRIBUTE, None)


def _cancelling(method: str) -> Callable[[Call], None]:
    def cancel(call: Call) -> None:
        if (ours := _recomputations_of(call["self"])) is not None:
            ours.cancel(_INTERRUPTED.format(method))

    return cancel


def _finish(client: Any, ours: Recomputations) -> None:
    """An in-process engine steps only while its caller waits, who may then change the weights."""
    # Replicas step together, and the others would not join these steps.
    if client.engine_core.vllm_config.parallel_config.data_parallel_size > 1:
        ours.cancel("the engine's last request ended first, and its replicas step together")
    for _ in range(_LAST_STEPS):
        if ours.running:
            client.get_output()


def _after_each_step(abort_requests: Callable[..., None]) -> Callable[..., None]:
    is_due = contained("the end of recomputations", Recomputations.is_all_that_runs)

    def probed(self: Any, *args: Any, **kwargs: Any) -> None:
        abort_requests(self, *args, **kwargs)
        ours = _recomputations_of(self.engine_core)
        if ours is not None and ours.running and is_due(ours):
            _finish(self, ours)

    return probed


_CORE = "vllm.v1.engine.core"
PROBES = [
    *(
        Probe(
            "interruptions", _CORE, path, before=_cancelling(path.partition(".")[2]), optional=True
        )
        for path in (
            "EngineCore.collective_rpc",
            "EngineCore.pause_scheduler",
            "EngineCoreProc.pause_scheduler",
            "EngineCore.reset_prefix_cache",
            "EngineCore.remove_lora",
        )
    ),
    Probe(
        "in-process recomputations",
        "vllm.v1.engine.core_client",
        "InprocClient.abort_requests",
        wrap=_after_each_step,
        optional=True,
    ),
]
