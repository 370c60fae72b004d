"""The scheduler's half of the search for a NaN's origin: begins it, and concludes it."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from tokensan.probes import Verdict
from tokensan.probes.adapters.vllm import ranks
from tokensan.probes.adapters.vllm.kv.orders import OrderBook, Watch
from tokensan.probes.adapters.vllm.messages import Answer
from tokensan.probes.adapters.vllm.recomputing import hidden_requests
from tokensan.probes.adapters.vllm.recomputing.recomputations import Recomputations
from tokensan.probes.diagnosis.nan.conclusion import RankReport, Suspect
from tokensan.probes.diagnosis.nan.searches import OriginSearches
from tokensan.tracer.policies import Stake

_UNKNOWN_EXECUTOR = "tokensan does not know this executor, so it hears from only one rank"


class Origins:
    def __init__(
        self, scheduler: Any, orders: OrderBook, recomputations: Recomputations, route: str
    ) -> None:
        self.open: dict[int, str] = {}  # the recomputation of each search, by its number
        self._scheduler, self._orders, self._recomputations = scheduler, orders, recomputations
        self._hears_every_rank = route != ranks.Route.SOCKET
        self._searches = OriginSearches()
        self._suspects: weakref.WeakSet[Any] = weakref.WeakSet()
        self._reports: dict[int, list[RankReport]] = {}

    def begin(self, request: Any, verdict: Verdict) -> bool:
        """Begin the search for the origin of a request's NaN, and return whether it has begun."""
        scheduler, request_id = self._scheduler, request.request_id
        length = min(request.num_prompt_tokens + max(verdict.position or 0, 0), request.num_tokens)
        self._suspects.add(request)
        why = hidden_requests.obstacle(scheduler, request, length)
        if why or not self._hears_every_rank:
            self._searches.refuse(verdict, why or _UNKNOWN_EXECUTOR)
            return False
        hidden = hidden_requests.recomputation_of(scheduler, request, length)
        suspect = Suspect(verdict, length, self._orders.inherited_tokens(request_id))
        number = self._searches.begin(suspect, has_bystanders=self._has_bystanders())
        if number is None:
            return False
        blocks = scheduler.kv_cache_manager.get_block_ids(request_id)
        adapter_id = request.lora_request and request.lora_request.lora_int_id
        self._orders.watch(Watch(number, hidden.request_id, request_id, length, blocks, adapter_id))
        self.open[number] = hidden.request_id
        self._recomputations.add(hidden, functools.partial(self._give_up, number))
        return True

    def conclude(self, answers: Iterable[Answer], verdicts: list[Verdict]) -> None:
        """Record the origins of the searches on which every rank has now reported."""
        for number, report in (each for answer in answers for each in answer.reports):
            if number in self.open:
                self._reports.setdefault(number, []).append(report)
        had_nan = {
            each.request_id for each in verdicts if each.saw_nan and each.stake is not Stake.CACHE
        }
        for number, reports in list(self._reports.items()):
            if len(reports) >= ranks.count(self._scheduler.vllm_config):
                del self._reports[number]
                self._searches.finish(
                    number, reports, had_nan_logits=self.open.pop(number) in had_nan
                )

    def _give_up(self, number: int, why: str) -> None:
        self._reports.pop(number, None)
        if self.open.pop(number, None) is not None:
            self._searches.give_up(number, why)

    def _has_bystanders(self) -> bool:
        ours = self._recomputations.running
        return any(
            name not in ours and each not in self._suspects and not each.is_finished()
            for name, each in self._scheduler.requests.items()
        )
