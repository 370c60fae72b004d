"""Holds a reply back until its audit has ended, and then sends it, fails it or starts it over."""

import weakref
from concurrent.futures import Future
from http import HTTPStatus
from typing import Any

from tokensan.probes.adapters.sglang.kv import srt
from tokensan.probes.diagnosis.audit.audits import REASON, Fate


class Replies:
    def __init__(self, scheduler: Any) -> None:
        # The message that each request was made from, if it can be made again.
        self.arrivals: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._scheduler = scheduler
        self._held: dict[Any, Future[None]] = {}

    def withhold(self, req: Any) -> None:
        req.defer_output = self._scheduler.output_streamer.defer_outputs = True

    def hand_over(self, req: Any) -> None:
        """Have SGLang keep the reply of a request that it has released. It sees to aborts too."""
        completion: Future[None] = Future()
        self._scheduler.defer_response(req, completion)
        self._held[req] = completion

    def send_now(self, req: Any) -> None:
        req.defer_output = False
        self._scheduler.output_streamer.stream_output([req], req.return_logprob)

    def is_awaited(self, req: Any) -> bool:
        return req in self._held and not self._held[req].cancelled()

    def can_start_over(self, req: Any) -> bool:
        return req in self.arrivals and not req.send_token_offset

    def let_go(self, req: Any, fate: Fate) -> None:
        scheduler, completion = self._scheduler, self._held.pop(req, None)
        if completion is None or completion.cancelled():
            return
        if fate is Fate.SENT:
            completion.set_result(None)
            return
        scheduler.request_retirer.settle_output(req)
        if fate is Fate.COMPUTED_AGAIN:
            scheduler.handle_generate_request(self.arrivals.pop(req))
        else:  # SGLang's own way gives the status as a plain int, which a stream would not show
            end = srt("managers.scheduler").FINISH_ABORT(REASON, HTTPStatus.INTERNAL_SERVER_ERROR)
            scheduler.deferred_responses._abort_response(req, end.to_json())
