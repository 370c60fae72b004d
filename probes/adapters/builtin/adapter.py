"""The adapter of the built-in engine: one site for each of its hook points."""

import contextlib
import functools
from collections import deque
from types import ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakSet

from torch import Tensor

from tokensan.probes import (
    PLACEHOLDER,
    Adapter,
    Batch,
    Event,
    Request,
    Rows,
    Sampled,
    Site,
    Stamp,
    Step,
    Verdict,
    blamed_parameters,
    contained,
    current_policy,
)
from tokensan.probes.adapters.builtin import health, weights
from tokensan.probes.adapters.builtin.audits import Auditor
from tokensan.probes.adapters.builtin.origins import Origins
from tokensan.probes.attaching.patching import Coverage
from tokensan.tracer.parameters import extreme_parameters
from tokensan.tracer.settings import settings

OUTPUT_IDS = Site(Event.ASYNC_OUTPUT, "Runner._update_async_output_token_ids")
DRAFT_IDS = Site(Event.ASYNC_DRAFTS, "Runner._update_async_spec_token_ids", drafter=True)
INPUTS = Site(Event.MODEL_INPUTS, "Runner._prepare_inputs")
RECOVERED = Site(Event.RECOVERED, "sample_recovered_tokens")
SAMPLED = Site(Event.SAMPLER_OUTPUT, "Sampler.sample")
NEXT_TOKEN = Site(Event.NEXT_TOKEN, "prepare_next_token_ids_padded")
ROTATION = Site(Event.ROTATION, "rotate_inputs", drafter=True)
DRAFTS = Site(Event.DRAFT_OUTPUT, "ModelDrafter.propose", drafter=True)

# The hook points that check something. The others only carry a step along.
_PROBES = (
    *("async_output", "async_drafts", "model_inputs", "logits", "recovered"),
    *("sampled", "next_tokens", "rotation", "drafts"),
)
_LINGER_STEPS = 4  # findings may be read some steps after their request has ended


class BuiltinAdapter(Adapter):
    """It has no probes: the engine calls its hook points itself."""

    hooks: ModuleType

    def __call__(self, module: ModuleType | None = None) -> None:
        self.hooks = module or self.hooks
        self.attach()
        self.hooks.register(self.new_listener)

    def detach(self) -> None:
        """Leave new engines alone. One that is guarded already stays so."""
        super().detach()
        self.hooks.unregister(self.new_listener)

    def new_listener(self, engine: Any) -> object:
        listeners = [Listener(engine), *([Auditor(engine)] if settings().audit else [])]
        hooks = {
            point: contained(point, getattr(listener, point))
            for listener in listeners
            for point in self.hooks.POINTS
            if hasattr(listener, point)
        }
        return SimpleNamespace(**hooks)


class _Scheduler:
    """The engine's scheduler, which has the ledger's other methods itself."""

    def __init__(self, engine: Any) -> None:
        self.origins = Origins(engine)
        self._scheduler = engine.scheduler
        self._suspects: WeakSet[Any] = WeakSet()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheduler, name)

    def is_running(self, request_id: str) -> bool:
        return request_id in self.requests and not self.requests[request_id].is_hidden

    def fail(self, request_id: str, reason: str) -> None:
        self.requests[request_id].is_at_fault |= bool(blamed_parameters(reason))
        self._scheduler.fail(request_id, reason)

    def examine(self, request_id: str, verdict: Verdict) -> bool:
        if (request := self.requests.get(request_id)) is None:
            return False
        self._suspects.add(request)
        others = (each for each in self.requests.values() if each not in self._suspects)
        has_bystanders = not all(each.is_hidden for each in others)
        return self.origins.begin(request, verdict, has_bystanders=has_bystanders)

    def is_examining(self) -> bool:
        return bool(self.origins.running)


ADAPTER = BuiltinAdapter("the built-in engine", [], scheduler=lambda scheduler: scheduler)


class Listener:
    def __init__(self, engine: Any) -> None:
        self._bound: int = engine.vocab_size
        self._model: str = engine.config.name
        scheduler = _Scheduler(engine)
        self._origins = scheduler.origins
        self._session = ADAPTER.session(
            scheduler,
            engine.device,
            found=Coverage([point.replace("_", " ") for point in _PROBES], {}, can_repair=True),
            model=self._model,
            audits=True,
            max_requests=engine.config.max_num_seqs,
            vocab_size=engine.vocab_size,
            find_request=self._find,
            max_sampled_width=engine.config.num_drafts + 1,
        )
        self._weights = weights.check(engine)
        self._requests = engine.scheduler.requests
        self._steps: deque[tuple[Step, dict[str, Any]]] = deque(maxlen=_LINGER_STEPS)
        self._step = self._session.dummy
        self._may_overflow = False
        self._ready = self._step  # whose output the host has last waited for
        # A step begins and ends at two hook points, and so does a delivery.
        self._inside, self._delivering = contextlib.ExitStack(), contextlib.ExitStack()

    def step_begin(self, number: int, request_ids: list[str]) -> None:
        step = self._session.step(request_ids, stamp=Stamp(number, current_policy()))
        self._step = self._inside.enter_context(step)
        self._steps.append((step, {each: self._requests[each] for each in request_ids}))
        if self._weights.are_in_doubt:
            self._weights.before_step(step, request_ids)

    def async_output(self, request_id: str, ids: list[int], fields: dict[str, Any]) -> None:
        position = fields["first_placeholder"]
        self._step.check_host_ids(
            OUTPUT_IDS, request_id, ids, self._bound, position=position, **fields
        )

    def async_drafts(self, request_id: str, ids: list[int]) -> None:
        self._step.check_host_ids(DRAFT_IDS, request_id, ids, self._bound)

    def model_inputs(self, batch: Any) -> None:
        drafts = {row.request.id: row.drafts for row in batch.rows}
        self._step.batch = Batch(list(drafts), drafts, [not row.samples for row in batch.rows])
        rows = Rows(
            ends=batch.ends,
            logit_ends=batch.logit_ends,
            no_draft=PLACEHOLDER,
            sequence_lengths=batch.sequence_lengths,
        )
        self._may_overflow = any(_may_overflow(row.request.params) for row in batch.rows)
        self._step.check_inputs(INPUTS, batch.input_ids, self._bound, rows)
        if self._origins.running:
            self._origins.watch(batch)

    def logits(self, logits: Tensor, last: bool) -> None:
        self._step.scan_logits(logits, last=last)

    def model_logits(self, logits: Tensor) -> None:
        if self._may_overflow:  # a NaN that is already here is not the parameters' fault
            self._step.scan_model_logits(logits)
        if self._origins.running:
            self._origins.see_logits(logits)

    def recovered(self, ids: Tensor, batch: Any) -> None:
        self._step.observe_ids(RECOVERED, ids, self._bound, Rows(batch.draft_ends))

    def sampled(self, ids: Tensor, batch: Any) -> None:
        live = Sampled(
            discarded=batch.discarded,
            logit_ends=batch.draft_ends,
            sequence_lengths=batch.sequence_lengths,
        )
        self._step.check_sampled(SAMPLED, ids, self._bound, live)

    def next_tokens(self, ids: Tensor, batch: Any) -> None:
        self._step.check_ids(NEXT_TOKEN, ids, self._bound)

    def rotation(self, ids: Tensor, ends: Tensor) -> None:
        self._step.check_inputs(ROTATION, ids, self._bound, Rows(ends))

    def drafts(self, ids: Tensor) -> None:
        self._step.check_ids(DRAFTS, ids, self._bound, Rows(all_drafts=True, no_draft=PLACEHOLDER))

    def step_end(self) -> None:
        self._inside.close()

    def output_ready(self, number: int) -> None:
        self._ready = next(step for step, _ in reversed(self._steps) if step.number == number)
        self._session.read(self._ready)

    def before_delivery(self, scheduler: Any) -> None:
        self._delivering.enter_context(self._session.delivery(self._ready))

    def after_delivery(self, scheduler: Any) -> None:
        self._delivering.close()
        self._origins.queue()

    def request_end(self, request: Any, finish_reason: str | None) -> None:
        if finish_reason == "error":
            self._session.ledger.note_failed(request.id)

    def crash(self, error: BaseException) -> None:
        self._inside.close()
        self._session.crashed(error)

    def _find(self, request_id: str) -> Request | None:
        for _, requests in self._steps:
            if (request := requests.get(request_id)) is not None:
                details = functools.partial(_details, request, self._model)
                client_id, prompt = request.origin.client_id, request.prompt
                is_ours = request.is_hidden or request.origin.endpoint == health.ENDPOINT
                return Request(client_id, prompt, len(prompt), details=details, is_internal=is_ours)
        return None


def _may_overflow(params: Any) -> bool:
    """Return whether the temperature is extreme. The engine bounds the other parameters."""
    return bool(params.temperature and extreme_parameters({"temperature": params.temperature}))


def _details(request: Any, model: str) -> dict[str, Any]:
    params = request.params
    given = params.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    constraints = {name: value for name, value in given.items() if isinstance(value, list | dict)}
    numbers = {name: value for name, value in given.items() if name not in constraints}
    max_tokens = request.max_length - len(request.prompt)
    return {
        "model": model,
        "endpoint": request.origin.endpoint,
        "parameters": numbers | {"temperature": params.temperature, "max_tokens": max_tokens},
        "constraints": list(constraints),
        "constraint_values": constraints,
        "lora": None,
        "traceparent": request.origin.traceparent,
    }
