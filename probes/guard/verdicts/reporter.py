"""Finds a finding's request, has it decided, and then writes its records."""

import contextlib
import itertools
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from tokensan.kernels.guard.board import FROM_THE_MODEL, STALE, Finding, Health, window_start
from tokensan.probes.errors import dispensable
from tokensan.probes.guard.sites import Request, Role, Site, Verdict
from tokensan.probes.guard.step_state import StepState, serials
from tokensan.probes.guard.verdicts.decision import BROKEN_LOGITS, Context, decide
from tokensan.probes.guard.verdicts.hop_records import hop_records
from tokensan.tracer.records import Action, Cause, Event, Record, Severity
from tokensan.tracer.text import shortened
from tokensan.tracer.write.writer import emit

_REMEMBERED_REQUESTS = 4096
_CHAIN_STEPS = 2  # a bad id this soon after another of the same request is its consequence

FindRequest = Callable[[str], Request | None]
Listener = Callable[[Record], None]

_listeners: list[Listener] = []
_calls = itertools.count(1)
# One trace holds all of a process's engines, so they count the uses of a request id together.
_id_uses: LRUCache[str, int] = LRUCache(_REMEMBERED_REQUESTS)
_id_uses_lock = threading.RLock()


def add_listener(listener: Listener) -> Listener:
    """Call `listener` with the record of each finding in this process. Usable as a decorator."""
    if not callable(listener):
        raise TypeError(f"a listener must be callable, not {type(listener).__name__}")
    if listener not in _listeners:
        _listeners.append(listener)
    return listener


def remove_listener(listener: Listener) -> None:
    with contextlib.suppress(ValueError):
        _listeners.remove(listener)


@dataclass
class _Chain:
    """The latest fault of one request, whose cause and origin its later hops inherit."""

    cause: Cause
    origin: str
    id_reuse: int
    serial: int | None = None  # of the step of its latest hop
    number: int | None = None
    hops: set[tuple[object, ...]] = field(default_factory=set)  # those of that step
    failed: bool = False
    ended_at: int = sys.maxsize  # in steps from this serial on, the id is another request's


class Reporter:
    def __init__(self, find_request: FindRequest | None = None, vocab_size: int = 0) -> None:
        self._find_request = find_request or (lambda request_id: None)
        self._vocab_size = vocab_size
        self._chains: LRUCache[str, _Chain] = LRUCache(_REMEMBERED_REQUESTS)
        self._told_of_no_text: LRUCache[str, bool] = LRUCache(_REMEMBERED_REQUESTS)
        self._told_of_padding: set[Site] = set()
        self.latest: Record = {}  # the last hop, for the report that an error carries

    def end(self, request_ids: Iterable[str]) -> None:
        """Note that in the steps that begin from now on, these ids name new requests."""
        for request_id in request_ids:
            if (chain := self._chains.get(shortened(request_id))) is not None:
                chain.ended_at = min(chain.ended_at, next(serials))

    def report(
        self,
        step: StepState,
        site: Site,
        finding: Finding,
        request_id: str | None,
        own_fields: dict[str, Any],
    ) -> Verdict | None:
        """Return the verdict on a finding, or None if nobody reads its id. It never raises."""
        if site.role is Role.CANDIDATE:
            step.candidates[finding.row] = site, finding
            return None
        context = Context(step.number, step.is_call, request_id, logits_width=step.logits_width)
        context.vocab_size, context.supplied_as = self._vocab_size, own_fields.get("supplied_as")
        if finding.health >= Health.MODEL_INFINITE:
            finding = finding._replace(health=finding.health - FROM_THE_MODEL)
            context.from_model = True
        with dispensable("the batch of a step"):
            _read_batch(step, site, finding, context)
        if request_id is None and not step.is_call:
            if context.is_discarded and site.role in (Role.SAMPLED, Role.DRAFT):
                return None
            if context.request_id is None and _is_padding(step, finding):
                with dispensable("the record of a finding"):
                    self._notice_padding(step, site, finding, context, own_fields)
                return None
        description = self._read_request(finding, context)
        verdict = decide(finding, site, step.policy, context)
        if verdict.is_internal or site.role is Role.HIDDEN:
            # The ledger records the latter, once it knows that no token came to depend on it.
            chain = self._chains.get(shortened(verdict.request_id or ""))
            return verdict._replace(id_reuse=chain.id_reuse if chain else 0)
        with dispensable("the record of a finding"):
            return self._record(verdict, step, site, finding, description, own_fields)
        return verdict

    def notice_no_text(
        self, step: StepState, site: Site, request_id: str, value: int, tokenizer_size: int
    ) -> None:
        """Record, once for each request, an id that is in the vocabulary but not the tokenizer."""
        if shortened(request_id) not in self._told_of_no_text:
            self._told_of_no_text[shortened(request_id)] = True
            emit(
                Event.STEP_OUTPUT,
                request_id=self.client_id(request_id),
                engine_request_id=request_id,
                step=step.number,
                value=value,
                text_bound=value + 1,
                cause=Cause.BEYOND_TOKENIZER,
                function=site.function,
                tokenizer_size=tokenizer_size,
            )

    def find(self, request_id: str) -> Request | None:
        with dispensable("the look-up of a request"):
            return self._find_request(request_id)
        return None

    def client_id(self, request_id: str) -> str:
        request = self.find(request_id)
        return request.client_id if request else request_id

    def _read_request(self, finding: Finding, context: Context) -> dict[str, Any] | None:
        """Add what the engine knows of the request to `context`, and return its description."""
        context.client_id = context.request_id and shortened(str(context.request_id))
        request = None if context.request_id is None else self.find(context.request_id)
        if not request:
            return None
        description: dict[str, Any] = {}
        with dispensable("the prompt of a request"):
            context.client_id = shortened(str(request.client_id))
            context.multimodal, context.is_internal = bool(request.multimodal), request.is_internal
            context.prompt_length = description["prompt_length"] = int(request.prompt_length)
            prompt = description["prompt_token_ids"] = (
                () if request.prompt is None else request.prompt
            )
            context.in_prompt = finding.value in prompt
            if context.in_prompt and request.without_markers is not None:
                context.multimodal &= finding.value not in request.without_markers()
            context.prompt_key = hash(tuple(map(int, prompt)))
        with dispensable("the description of a request"):
            description = {**request.details(), **description}
            parameters = description.get("parameters", {}).items()
            context.parameters = {k: v for k, v in parameters if isinstance(v, int | float | str)}
            context.constraints = tuple(map(str, description.get("constraints", ())))
            if lora := description.get("lora"):  # one broken adapter is not a broken server
                context.prompt_key = zlib.crc32(ascii(lora).encode())
        return description

    def _record(
        self,
        verdict: Verdict,
        step: StepState,
        site: Site,
        finding: Finding,
        description: dict[str, Any] | None,
        own_fields: dict[str, Any],
    ) -> Verdict:
        """Write a verdict's records, and return it with the cause and origin of its chain."""
        if site.role is Role.SAMPLED:
            step.sampled[finding.row] = finding
            if (candidate := _used_candidate(step, finding)) is not None:
                site, origin = (
                    candidate,
                    verdict.origin if verdict.value is None else candidate.event,
                )
                verdict = verdict._replace(site=site.event, origin=origin)
        if verdict.request_id is None:
            call_id = f"{os.getpid()}-{next(_calls)}"
            self._write(verdict, step, site, finding, own_fields, Severity.FAULT, call_id=call_id)
            return verdict

        chain = self._chain_of(shortened(verdict.request_id), verdict, step)
        is_first, is_new_row = chain.serial is None, finding.health in BROKEN_LOGITS
        if chain.serial != step.serial:
            chain.serial, chain.number, chain.hops = step.serial, step.number, set()
        cause = verdict.cause if is_new_row else chain.cause
        verdict = verdict._replace(cause=cause, origin=chain.origin, id_reuse=chain.id_reuse)
        hop = (verdict.site, site.drafter, finding.value, verdict.action)
        if hop in chain.hops and not is_new_row:
            return verdict  # an unrepaired id can pass the same site again
        chain.hops.add(hop)
        # Steps that were in flight when a request was failed add nothing to its fault.
        severity = Severity.NOTICE if chain.failed else Severity.FAULT
        chain.failed |= verdict.action is Action.FAILED
        if is_first and description is not None:
            emit(
                Event.REQUEST,
                **{"constraint_values": None, **description, **_identity(verdict, step)},
            )
        self._write(verdict, step, site, finding, own_fields, severity)
        return verdict

    def _chain_of(self, request_id: str, verdict: Verdict, step: StepState) -> _Chain:
        chain = self._chains.get(request_id)
        if chain is None or step.serial >= chain.ended_at:
            with _id_uses_lock:
                id_reuse = _id_uses[request_id] = _id_uses.get(request_id, -1) + 1
            chain = self._chains[request_id] = _Chain(verdict.cause, verdict.origin, id_reuse)
        elif not _follows_soon(step, chain) or (
            # A -1 that follows a bad draft is the guard's own substitute, and no leak.
            chain.cause is Cause.UNKNOWN and not (verdict.is_of_a_draft and verdict.value == -1)
        ):
            chain.cause = verdict.cause
        return chain

    def _notice_padding(
        self,
        step: StepState,
        site: Site,
        finding: Finding,
        context: Context,
        own_fields: dict[str, Any],
    ) -> None:
        """Record a site's first stale id in padding. They recur on every padded step."""
        if site not in self._told_of_padding:
            self._told_of_padding.add(site)
            verdict = decide(finding, site, step.policy, context)._replace(
                action=Action.SUBSTITUTED if step.repair else Action.OBSERVED, cause=Cause.UNKNOWN
            )
            self._write(verdict, step, site, finding, own_fields, Severity.NOTICE, padding=True)

    def _write(
        self,
        verdict: Verdict,
        step: StepState,
        site: Site,
        finding: Finding,
        own_fields: dict[str, Any],
        severity: Severity,
        **extra: Any,
    ) -> None:
        if site.drafter:  # past its smaller table lie ids that are valid for the target
            extra["text_bound"] = self._vocab_size
        for event, fields in hop_records(verdict, site, finding, step, own_fields):
            record = self.latest = emit(
                event, severity, **{**_identity(verdict, step), **extra, **fields}
            )
            for listener in tuple(_listeners):
                with dispensable(f"the listener {getattr(listener, '__name__', '')}".strip()):
                    listener(dict(record))


def _read_batch(step: StepState, site: Site, finding: Finding, context: Context) -> None:
    if context.request_id is None and not step.is_call:
        request_ids = list(step.own_rows.get(site[:2], step.batch.request_ids))
        if finding.row < min(finding.owned_rows, len(request_ids)):
            context.request_id = request_ids[finding.row]
        elif len(request_ids) == 1 and not finding.owned_rows:
            context.request_id = request_ids[0]
    context.is_discarded = step.batch.is_discarded(finding.row)
    context.drafts = len(step.batch.drafts.get(context.request_id or "", ()))


def _is_padding(step: StepState, finding: Finding) -> bool:
    owned_rows = finding.owned_rows
    return step.number is None or owned_rows == STALE or 0 < owned_rows <= finding.row


def _used_candidate(step: StepState, sampled: Finding) -> Site | None:
    """Return the site of the bad candidate that became this sampled id, if one did."""
    site, candidate = step.candidates.get(sampled.row, (None, sampled))
    offset = sampled.column - window_start(candidate.column)
    return site if offset >= 0 and candidate.window[offset:][:1] == (sampled.value,) else None


def _follows_soon(step: StepState, chain: _Chain) -> bool:
    if step.number is None or chain.number is None:
        return step.serial == chain.serial
    return step.number - chain.number <= _CHAIN_STEPS


def _identity(verdict: Verdict, step: StepState) -> dict[str, Any]:
    return {**verdict.identity(), "policy": step.policy}
