"""The scheduler's half: queues each recomputation, and concludes from its ranks' reports."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from tokensan.probes import STOP_REASON_PREFIX, Call, Probe, Verdict, contained
from tokensan.probes.adapters.vllm import ranks
from tokensan.probes.adapters.vllm.failing import Failures
from tokensan.probes.adapters.vllm.kv.orders import Watch
from tokensan.probes.adapters.vllm.kv.quarantine import Quarantine
from tokensan.probes.adapters.vllm.messages import Answer
from tokensan.probes.adapters.vllm.nans import hidden_requests
from tokensan.probes.diagnosis.nan.conclusion import RankReport, Suspect
from tokensan.probes.diagnosis.nan.searches import OriginSearches
from tokensan.tracer.policies import Stake
from tokensan.tracer.records import Action

_ATTRIBUTE = "tokensan_origins"
_UNKNOWN_EXECUTOR = "tokensan does not know this executor, so it hears from only one rank"
_ENDED = "vLLM ended the request that was to compute the same tokens again"
_INTERRUPTED = "the engine got a call of {} first, after which its weights may be others"
_LAST_STEPS = 4096  # that an in-process engine takes for recomputations alone


class Origins:
    def __init__(
        self, scheduler: Any, quarantine: Quarantine, failures: Failures, route: str
    ) -> None:
        self.running: dict[str, int] = {}  # the search of each recomputation that has not ended
        self._scheduler, self._quarantine, self._failures = scheduler, quarantine, failures
        self._route = route
        self._searches = OriginSearches()
        self._suspects: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unqueued: list[Any] = []
        self._reports: dict[int, list[RankReport]] = {}
        setattr(scheduler, _ATTRIBUTE, self)

    @property
    def is_searching(self) -> bool:
        return bool(self._searches.open)

    def begin(self, request: Any, verdict: Verdict) -> bool:
        """Begin the search for the origin of a request's NaN, and return whether it has begun."""
        scheduler, orders = self._scheduler, self._quarantine.orders
        length = min(request.num_prompt_tokens + max(verdict.position or 0, 0), request.num_tokens)
        self._suspects.add(request)
        is_alone = self._route != ranks.Route.SOCKET
        if (
            why := hidden_requests.obstacle(scheduler, request, length)
            if is_alone
            else _UNKNOWN_EXECUTOR
        ):
            self._searches.refuse(verdict, why)
            return False
        hidden = hidden_requests.recomputation_of(scheduler, request, length)
        suspect = Suspect(verdict, length, orders.inherited_tokens(request.request_id))
        number = self._searches.begin(suspect, has_bystanders=self._has_bystanders())
        if number is None:
            return False
        blocks = scheduler.kv_cache_manager.get_block_ids(request.request_id)
        adapter_id = request.lora_request and request.lora_request.lora_int_id
        orders.watch(
            Watch(number, hidden.request_id, request.request_id, length, blocks, adapter_id)
        )
        self.running[hidden.request_id] = number
        self._unqueued.append(hidden)
        return True

    def before_delivery(self, answers: Iterable[Answer], verdicts: list[Verdict]) -> list[Verdict]:
        """Conclude what a step has finished, and return the verdicts with those on recomputations
        made fatal: under every policy, a NaN that we caused is cleaned up."""
        own = [each for each in verdicts if each.request_id in self.running]
        own = [each for each in own if each.saw_nan or each.action is not Action.OBSERVED]
        had_nan = {
            each.request_id for each in own if each.saw_nan and each.stake is not Stake.CACHE
        }
        for number, report in (each for answer in answers for each in answer.reports):
            self._reports.setdefault(number, []).append(report)
        expected = sum(map(len, ranks.by_stage([], self._scheduler.vllm_config)))
        for request_id, number in self.running.items():
            if number in self._searches.open and len(self._reports.get(number, ())) >= expected:
                reports = self._reports.pop(number)
                self._searches.finish(number, reports, had_nan_logits=request_id in had_nan)
            if number not in self._searches.open and request_id in had_nan:
                self._failures.due[request_id] = f"{STOP_REASON_PREFIX}a recomputation's NaN"
            self._quarantine.evict(self._quarantine.in_flight.blocks(request_id))
        others = [each for each in verdicts if each.request_id not in self.running]
        return [*others, *(each._replace(action=Action.FAILED) for each in own)]

    def after_delivery(self, outputs: dict[int, Any]) -> None:
        scheduler = self._scheduler
        for stats in filter(None, (each.scheduler_stats for each in outputs.values())):
            ours = [scheduler.requests.get(each) for each in self.running]
            states = [each.status.name for each in ours if each and not each.is_finished()]
            stats.num_running_reqs -= (running := states.count("RUNNING"))
            stats.num_waiting_reqs = max(stats.num_waiting_reqs - len(states) + running, 0)
        while self._unqueued:
            scheduler.add_request(hidden := self._unqueued.pop())
            if hidden in scheduler.waiting:  # first, so that it ends before the second try fails
                scheduler.waiting.remove_request(hidden)
                scheduler.waiting.prepend_request(hidden)
        self._forget_ended(_ENDED)

    def cancel(self, why: str) -> None:
        for request_id in self.running:
            if (request := self._scheduler.requests.get(request_id)) is not None:
                self._scheduler.finish_requests(request_id, type(request.status).FINISHED_ABORTED)
        self._forget_ended(why)

    def is_all_that_runs(self) -> bool:
        requests = self._scheduler.requests.items()
        return all(name in self.running or each.is_finished() for name, each in requests)

    def _has_bystanders(self) -> bool:
        return any(
            name not in self.running and each not in self._suspects and not each.is_finished()
            for name, each in self._scheduler.requests.items()
        )

    def _forget_ended(self, why: str) -> None:
        for request_id, number in list(self.running.items()):
            request = self._scheduler.requests.get(request_id)
            if request is None or request.is_finished():
                del self.running[request_id]
                self._reports.pop(number, None)
                if number in self._searches.open:
                    self._searches.give_up(number, why)


def _origins_of(core: Any) -> Origins | None:
    return getattr(getattr(core, "scheduler", None), _ATTRIBUTE, None)


def _cancelling(method: str) -> Callable[[Call], None]:
    def cancel(call: Call) -> None:
        if (origins := _origins_of(call["self"])) is not None:
            origins.cancel(_INTERRUPTED.format(method))

    return cancel


def _finish_searches(client: Any, origins: Origins) -> None:
    """An in-process engine steps only while its caller waits, who may then change the weights."""
    # Replicas step together, and the others would not join these steps.
    if client.engine_core.vllm_config.parallel_config.data_parallel_size > 1:
        origins.cancel("the engine's last request ended first, and its replicas step together")
    for _ in range(_LAST_STEPS):
        if origins.running:
            client.get_output()


def _after_each_step(abort_requests: Callable[..., None]) -> Callable[..., None]:
    is_due = contained("the search for a NaN's origin", Origins.is_all_that_runs)

    def probed(self: Any, *args: Any, **kwargs: Any) -> None:
        abort_requests(self, *args, **kwargs)
        origins = _origins_of(self.engine_core)
        if origins is not None and origins.running and is_due(origins):
            _finish_searches(self, origins)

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
