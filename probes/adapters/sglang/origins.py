"""Has SGLang compute a request again, to find where its NaN was born. All ranks act alike."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from tokensan.probes import Verdict, contained, dispensable
from tokensan.probes.adapters.sglang import hidden_requests, kv
from tokensan.probes.adapters.sglang.quarantine import Quarantine
from tokensan.probes.adapters.sglang.recomputations import INTERRUPTED, NEW_WEIGHTS, Recomputations
from tokensan.probes.adapters.sglang.watcher import Watcher
from tokensan.probes.diagnosis.nan.conclusion import Suspect
from tokensan.probes.diagnosis.nan.searches import OriginSearches

_WHAT = "the search for a NaN's origin"
_NOT_WHOLE = "the request's recomputation could not be watched from its first token to its last"


class _Search(NamedTuple):
    number: int
    watcher: Watcher


class Origins:
    def __init__(
        self,
        scheduler: Any,
        quarantine: Quarantine,
        recomputations: Recomputations,
        on_every_rank: Callable[[Any], list[Any]],
    ) -> None:
        self.open: dict[Any, _Search] = {}  # by the hidden request
        self._scheduler, self._runner = scheduler, scheduler.tp_worker.model_runner
        self._quarantine, self._on_every_rank = quarantine, on_every_rank
        self._searches = OriginSearches()
        self._obstacle: str | None = None
        self._suspects: weakref.WeakSet[Any] = weakref.WeakSet()
        self._recomputations = recomputations

    def set_up(self, *, records: bool, obstacles: Iterable[str]) -> None:
        """`obstacles` are the modes in use in which no request is computed again."""
        self._searches = OriginSearches(records=records)
        if mode := next(iter(obstacles), None):
            self._obstacle = f"on SGLang with {mode}, no request is computed again"

    def begin(
        self, req: Any, verdict: Verdict, live: Iterable[Any], shares_poison: Callable[[], bool]
    ) -> Any:
        """Return the hidden request that now waits ahead of the suspect's second try, if any."""
        length = len(req.origin_input_ids) + max(verdict.position or 0, 0)
        self._suspects.add(req)
        if why := self._why_not(req, verdict, length):
            self._searches.refuse(verdict, why)
            return None
        others = (each for each in live if each not in self._suspects)
        has_bystanders = any(each not in hidden_requests.ALL for each in others)
        suspect = Suspect(verdict, length, req.cached_tokens if shares_poison() else 0)
        if (number := self._searches.begin(suspect, has_bystanders=has_bystanders)) is None:
            return None
        self._scheduler.device_module.synchronize()
        scan = contained("the scan of a request's KV", kv.scan)(self._runner, req, length)
        watcher = Watcher(self._runner, req.lora_id, scan)
        hidden = self._recomputations.add(req, length, self._give_up)
        self.open[hidden] = _Search(number, watcher)
        return hidden

    @contextlib.contextmanager
    def launching(self, batch: Any) -> Iterator[None]:
        """Enclose a step's launch, and conclude the searches whose last token it computes."""
        due = [req for req in self.open if req in batch.reqs]
        for req in due:
            self.open[req].watcher.row = batch.reqs.index(req)
            self._quarantine.note_unpublished_nan(req)
        forward = _watched(self._runner.forward, [self.open[req].watcher for req in due])
        with mock.patch.object(self._runner, "forward", forward):
            yield
        for req in due:
            self.open[req].watcher.row = None
            if req is not batch.chunked_req:
                self._conclude(req)

    def _why_not(self, req: Any, verdict: Verdict, length: int) -> str | None:
        if self._obstacle or self._recomputations.held:
            return self._obstacle or INTERRUPTED
        if (verdict.step or 0) <= self._recomputations.last_step_of_old_weights:
            return NEW_WEIGHTS
        return hidden_requests.obstacle(self._scheduler, req, length)

    def _conclude(self, req: Any) -> None:
        """Whatever goes wrong on this rank, it takes its part in the exchange."""
        number, watcher = self.open.pop(req)
        del self._recomputations.running[req]
        seen = self._on_every_rank(contained(_WHAT, watcher.report)(len(req.origin_input_ids)))
        if all(seen):
            reports, had_nans = zip(*seen, strict=True)
            self._searches.finish(number, reports, had_nan_logits=any(had_nans))
        else:
            self._searches.give_up(number, _NOT_WHOLE)

    def _give_up(self, req: Any, why: str) -> None:
        self._searches.give_up(self.open.pop(req).number, why)


def _watched(forward: Callable[..., Any], watchers: list[Watcher]) -> Callable[..., Any]:
    def probed(forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as changes:
            for watcher in watchers:
                with dispensable(_WHAT):
                    changes.enter_context(watcher.watching(forward_batch))
            result = forward(forward_batch, *args, **kwargs)
        for watcher in watchers:
            with dispensable(_WHAT):
                watcher.take_output(result)
        return result

    return probed


def unclear_rows(scheduler: Any) -> list[str]:
    """Return the modes in use in which a rank's tensors do not hold its own batch's tokens."""
    module = kv.srt("managers.scheduler")
    parallel, execution = module.get_parallel(), module.get_exec()
    modes = {
        "data-parallel attention or context parallelism": parallel.attn_tp_size != parallel.tp_size,
        "an all-to-all backend for experts": execution.moe.moe_a2a_backend != "none",
        "two-batch overlap": execution.overlap.enable_two_batch_overlap,
        "scattered attention inputs": parallel.enable_attn_tp_input_scattered,
        "sequence parallelism": parallel.enable_layernorm_sp,
        "dense layers that are not split": parallel.tp_size > 1 and parallel.moe_dense_tp_size == 1,
        "an encoder-decoder model": scheduler.model_config.is_encoder_decoder,
    }
    return [mode for mode, is_on in modes.items() if is_on]
