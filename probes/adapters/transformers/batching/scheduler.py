"""Fails and recomputes single requests of a `ContinuousBatchProcessor`, by its own methods."""

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tokensan.probes import Call, Request, Scheduler, Step
from tokensan.probes.adapters.transformers.batching import kv


class Launched(NamedTuple):
    """A step whose tokens have not been handed out yet."""

    step: Step
    host_io: Any  # the engine's inputs and outputs for it
    futures: list[Any]  # its `FutureRequestState`s
    lengths: list[int]  # of the sequences that it samples a token for


class Requests(Scheduler):
    def __init__(self, processor: Any) -> None:
        self._processor, self._scheduler = processor, processor.scheduler
        self.launched: deque[Launched] = deque()  # two with async batching
        self.served: list[Any] = []  # the states that took a token from the latest step
        self.second_tries: set[str] = set()

    def find(self, request_id: str) -> Any:
        """Return the state of an active or waiting request, or None."""
        active, waiting = self._scheduler.active_requests, self._scheduler.waiting_requests
        return active.get(request_id) or waiting.get(request_id)

    def is_running(self, request_id: str) -> bool:
        return self.find(request_id) is not None

    def fail(self, request_id: str, reason: str) -> None:
        self._processor._handle_request_error(RuntimeError(reason), state := self.find(request_id))
        self._withdraw(state)

    def delivered(self, request_id: str) -> int:
        return sum(state.request_id == request_id for state in self.served)

    def progress(self) -> list[tuple[str, int, bool]]:
        outputs = (state.to_generation_output() for state in self.served)
        return [
            (each.request_id, len(each.generated_tokens), each.is_finished()) for each in outputs
        ]

    def evict(self, request_id: str) -> None:
        kv.evict(self._processor.cache, request_id)
        for future in (future for each in self.launched for future in each.futures):
            if future.state.request_id == request_id:
                future.complete_blocks = {}

    def scrub(self, request_id: str) -> None:
        for holder in sorted(kv.zero_broken_blocks(self._processor.cache, request_id)):
            self.recompute(holder)

    def shares_poison(self, request_id: str) -> bool:
        """Return whether its NaN may be another request's, which only a step alone can tell."""
        return self.spreads_nan(self.launched[0])

    def retry(self, request_id: str) -> int | None:
        self.recompute(request_id)
        if self.launched[0].host_io.attention_mask is not None:
            self.second_tries.add(request_id)
        return self.launched[-1].step.number

    @staticmethod
    def spreads_nan(launched: Launched) -> bool:
        """Return whether one request's NaN could have reached another in this step.

        Without flash attention, a step's requests are one sequence with a mask between them. The
        mask is added to the scores, so a NaN in one request's keys or values reaches every row.
        """
        return launched.host_io.attention_mask is not None and len(launched.futures) > 1

    def recompute(self, request_id: str) -> None:
        """Put a request back in the queue with the tokens that it has, as a full cache would."""
        state = self.find(request_id)
        fresh = state.create_equivalent_initial_request()
        state._status = type(state.status).FINISHED  # the engine then skips its rows in flight
        self._withdraw(state)
        self._scheduler.add_waiting_request(fresh)

    @contextlib.contextmanager
    def second_tries_alone(self, call: Call) -> Iterator[None]:
        """Have the scheduler pick one request for this step, and a second try if one fits."""
        scheduler, tries = self._scheduler, self.second_tries
        tries -= {each for each in tries if not self.is_running(each) or self.delivered(each)}
        limit = scheduler.max_requests_per_batch
        if any(state.request_id in tries for state in call["candidates"]):
            ordered = sorted(call["candidates"], key=lambda state: state.request_id not in tries)
            call["candidates"], scheduler.max_requests_per_batch = ordered, 1
        try:
            yield
        finally:
            scheduler.max_requests_per_batch = limit

    def _withdraw(self, state: Any) -> None:
        scheduler, request_id = self._scheduler, state.request_id
        scheduler.set_request_cancellation(request_id)
        for each in scheduler.clear_cancelled_requests():
            self._processor.offloading_manager.free_request_cpu_cache(each)
        to_fork = scheduler._requests_to_fork
        to_fork[:] = [each for each in to_fork if each is not state]
        scheduler.block_new_requests = False
        # Async batching would feed it the token that is in flight. The keys' order gives the rows.
        for host_io in (each.host_io for each in self.launched):
            places = host_io.req_id_to_new_token_position.items()
            host_io.req_id_to_new_token_position = {
                object() if each == request_id else each: place for each, place in places
            }


def describe(state: Any, client_ids: Mapping[str, str], model: str | None) -> Request:
    def details() -> dict[str, Any]:
        given = state.logit_processor_kwargs.items()
        parameters = {name: value for name, value in given if isinstance(value, int | float)}
        if state.max_new_tokens is not None:
            parameters["max_tokens"] = state.max_new_tokens + len(state.initial_tokens) - length
        return {"model": model, "endpoint": "generate", "parameters": parameters, "constraints": []}

    length = state._true_initial_tokens or len(state.initial_tokens)  # it may have been preempted
    parent, is_fork, number = state.request_id.partition("__child#")
    client_id = client_ids.get(parent, parent) + is_fork + number
    return Request(client_id, state.initial_tokens[:length], length, details=details)
