"""Has SGLang prefill requests of our own, which no client sees or pays for."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from tokensan.probes import Adapter, Call, Probe
from tokensan.probes.adapters.sglang.kv import srt
from tokensan.probes.adapters.sglang.requests import has_plain_prompt, tokens_of

ALL: weakref.WeakSet[Any] = weakref.WeakSet()
_OTHER_INPUTS = """positional_embed_overrides multi_item_delimiter_indices token_indices_to_pool
    decision_layout"""


def obstacle(scheduler: Any, req: Any, length: int) -> str | None:
    """Return why a request's first `length` tokens cannot be computed again, if they cannot."""
    tokens, vocab_size = tokens_of(req), scheduler.model_config.vocab_size
    has_more = any(getattr(req, name) is not None for name in _OTHER_INPUTS.split())
    if req.beam_group is not None:
        return "on SGLang, a beam search is not computed again"
    if has_more or req.bidir_prefix_len >= 0 or not has_plain_prompt(req):
        return "on SGLang, only a prompt of plain tokens is computed again, and this one has more"
    if not (0 < length <= len(tokens) and all(0 <= each < vocab_size for each in tokens[:length])):
        return "the tokens that led to the NaN are not all known and valid"
    if scheduler.pause_state.paused:
        return "generation was paused before the request could be computed again"
    return None


def queue(scheduler: Any, suspect: Any, length: int, name: str) -> Any:
    """Queue and return a request with the suspect's tokens. `name` has never been used."""
    module = srt("managers.scheduler")
    params = type(suspect.sampling_params)(
        max_new_tokens=int(scheduler.is_generation), temperature=0.0
    )
    params.normalize(None)
    req = module.Req(
        name,
        "",
        tokens_of(suspect)[:length],
        params,
        lora_id=suspect.lora_id,
        token_type_ids=suspect.token_type_ids,
        vocab_size=suspect.vocab_size,
        priority=suspect.priority,
        extra_key=name,  # under which no tier of the cache has a prefix
    )
    req.tokenizer, req.skip_radix_cache_insert = scheduler.tokenizer, True
    req.defer_output = scheduler.output_streamer.defer_outputs = True  # and never released
    req.logprob_start_len = -1  # none, as SGLang sets it for a request that arrives
    req.retracted_stain = True  # so that its tokens count in no cache hit rate
    req.time_stats.set_wait_queue_entry_time()
    req.arrival_processed_tokens = scheduler.processed_tokens_counter
    ALL.add(req)
    _GAUGES.attach()  # not before, so that a server with no fault pays nothing for it
    module.move([req], scheduler.waiting_queue, at=0)
    return req


def end(scheduler: Any, req: Any) -> None:
    if req.owner_list is not None and not req.finished():
        req.finish_outside_step(srt("managers.scheduler").FINISH_ABORT())
        scheduler.request_retirer.release(req, checkpoint=False)


def waiting(scheduler: Any) -> list[Any]:
    """Return those in the queue, in the same order on every rank."""
    queued = [req for req in ALL if req.owner_list is scheduler.waiting_queue] if ALL else []
    return sorted(queued, key=lambda req: req.rid)


def are_in_a_batch(scheduler: Any) -> bool:
    """Return whether SGLang takes itself for busy because of one, which may have ended."""
    batches = [*filter(None, (scheduler.running_batch, scheduler.last_batch))]
    return any(req.inflight_steps or any(req in each.reqs for each in batches) for req in ALL)


def _silent_for_ours(send: Callable[..., None]) -> Callable[..., None]:
    def probed(self: Any, abort_req: Any, req: Any, *args: Any, **kwargs: Any) -> None:
        if req not in ALL:
            send(self, abort_req, req, *args, **kwargs)

    return probed


def _without_ours(count: Callable[..., Any]) -> Callable[..., Any]:
    def probed(cls: type, reqs: Any, *args: Any, **kwargs: Any) -> Any:
        return count(cls, [req for req in reqs if req not in ALL] if ALL else reqs, *args, **kwargs)

    return probed


def _uncounted(call: Call) -> AbstractContextManager[Any] | None:
    scheduler = call["self"]
    if not ALL or (limit := scheduler.max_queued_requests) is None:
        return None
    return mock.patch.object(scheduler, "max_queued_requests", limit + len(waiting(scheduler)))


_SCHEDULER = "sglang.srt.managers.scheduler"

# fmt: off
PROBES = [
    Probe("recomputations: aborts", _SCHEDULER, "Scheduler.send_abort_output", ("abort_req", "req"),
          wrap=_silent_for_ours, needs=("Req", "move")),
    Probe("recomputations: queue limit", _SCHEDULER, "Scheduler._abort_on_queued_limit",
          around=_uncounted),
]
_GAUGES = Adapter("SGLang's gauges", [
    Probe("recomputations: gauges", "sglang.srt.observability.metrics_collector",
          "QueueCount.from_reqs", ("reqs",), wrap=_without_ours),
])
# fmt: on
