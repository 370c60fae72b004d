"""Turns a finding into its trace records and a verdict."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tokensan.kernels.guard.board import STALE, Finding
from tokensan.probes.errors import dispensable
from tokensan.probes.guard.hop_records import Hop
from tokensan.probes.guard.sites import Request, Site, Verdict
from tokensan.tracer.records import Action, Cause, Event, Record, Severity
from tokensan.tracer.settings import settings
from tokensan.tracer.write.writer import emit

if TYPE_CHECKING:
    from tokensan.probes.guard.step import Step

_UNREAD_IF_DISCARDED = (Event.SAMPLER_OUTPUT, Event.DRAFT_OUTPUT)
_REMEMBERED_REQUESTS = 4096
_CHAIN_STEPS = 2  # a bad id this soon after another of the same request is its consequence

Listener = Callable[[Record], None]
listeners: list[Listener] = []


def add_listener(listener: Listener) -> Listener:
    """Call `listener` with the record of each finding in this process. Usable as a decorator."""
    if not callable(listener):
        raise TypeError(f"a listener must be callable, not {type(listener).__name__}")
    if listener not in listeners:
        listeners.append(listener)
    return listener


def remove_listener(listener: Listener) -> None:
    if listener in listeners:
        listeners.remove(listener)


@dataclass
class _Chain:
    """The latest trouble of one request."""

    cause: Cause
    origin: str
    step: int
    failed: bool = False
    hops: set[tuple[str, bool, int]] = field(default_factory=set)  # those of `step`


class Reporter:
    def __init__(self) -> None:
        self.find_request: Callable[[str], Request | None] = lambda request_id: None
        self.vocab_size = 0
        self._chains: dict[str, _Chain] = {}
        self._noticed_padding: set[Site] = set()
        self._calls = itertools.count(1)

    def forget(self, request_ids: Iterable[str]) -> None:
        """These ids now name new requests."""
        for request_id in request_ids if self._chains else ():
            self._chains.pop(request_id, None)

    def report(
        self,
        step: Step,
        site: Site,
        finding: Finding,
        request_id: str | None,
        own_fields: dict[str, Any] | None,
        *,
        is_call: bool,
    ) -> Verdict | None:
        if site.event == Event.RECOVERED:
            step.recovered[finding.row] = site, finding
            return None
        if request_id is None and not is_call:
            if site.event in _UNREAD_IF_DISCARDED and step.batch.is_discarded(finding.row):
                return None
            request_id = _owner(step, finding)
            is_padding = step.number is None or 0 < finding.owned_rows <= finding.row
            if request_id is None and (is_padding or finding.owned_rows == STALE):
                self._notice_padding(step, site, finding)
                return None

        request = None if request_id is None else self._find(request_id)
        hop = Hop(step, site, finding, request_id, request, is_call)
        hop.own_fields.update(own_fields or {})
        cause, origin, severity = Cause.UNKNOWN, hop.origin, Severity.FAULT
        with dispensable("the search for a cause"):
            cause = hop.cause(self.vocab_size)
        is_first = request_id not in self._chains
        if request_id is not None:
            chain = self._chain(request_id, step.number or 0, cause, origin)
            cause, origin = (cause if hop.broken_logits else chain.cause), chain.origin
            key = (site.event, site.drafter, finding.value)
            if key in chain.hops and not hop.broken_logits:
                return None  # the same id at the same hop, seen again for want of a repair
            chain.hops.add(key)
            if chain.failed:
                severity = Severity.NOTICE  # a step that was already in flight
            chain.failed |= hop.action is Action.FAILED
        else:
            hop.identity["call_id"] = f"{os.getpid()}-{next(self._calls)}"
        verdict = hop.verdict(cause, origin)
        if is_first and request is not None:
            with dispensable("the description of a request"):
                _describe(request, dict(hop.details), cause=cause, **hop.identity)
        with dispensable("the record of a finding"):
            for event, fields in hop.records(self.vocab_size):
                _publish(emit(event, severity, cause=cause, **hop.identity, **fields))
        return verdict

    def client_id(self, request_id: str) -> str:
        request = self._find(request_id)
        return request.client_id if request else request_id

    def _find(self, request_id: str) -> Request | None:
        with dispensable("the look-up of a request"):
            return self.find_request(request_id)
        return None

    def _chain(self, request_id: str, step: int, cause: Cause, origin: str) -> _Chain:
        chain = self._chains.pop(request_id, None) or _Chain(cause, origin, step)
        if step - chain.step > _CHAIN_STEPS or chain.cause is Cause.UNKNOWN:
            chain.cause = cause
        if step != chain.step:
            chain.step, chain.hops = step, set()
        self._chains[request_id] = chain
        if len(self._chains) > _REMEMBERED_REQUESTS:
            del self._chains[next(iter(self._chains))]
        return chain

    def _notice_padding(self, step: Step, site: Site, finding: Finding) -> None:
        """Stale ids recur on every padded step, so each site tells of them once."""
        if site not in self._noticed_padding:
            self._noticed_padding.add(site)
            hop = Hop(step, site, finding, None, None, is_call=False)
            hop.action = Action.SUBSTITUTED if step.repair else Action.OBSERVED
            for event, fields in hop.records(self.vocab_size):
                _publish(emit(event, cause=Cause.UNKNOWN, padding=True, **hop.identity, **fields))


def _owner(step: Step, finding: Finding) -> str | None:
    request_ids = step.batch.request_ids
    if finding.row < min(finding.owned_rows, len(request_ids)):
        return request_ids[finding.row]
    return request_ids[0] if len(request_ids) == 1 and not finding.owned_rows else None


def _describe(request: Request, details: dict[str, Any], **identity: Any) -> None:
    details.update(prompt_length=request.prompt_length, prompt_token_ids=list(request.prompt or ()))
    if not settings().record_ids:
        details.update(prompt_token_ids=None, constraint_values=None)
    emit(Event.REQUEST, **identity, **details)


def _publish(record: Record) -> None:
    for listener in tuple(listeners):
        with dispensable(f"the listener {getattr(listener, '__name__', '')}".strip()):
            listener(dict(record))
