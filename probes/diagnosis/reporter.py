"""Labels each verdict and writes its records, joining the hops of one fault into a chain."""

import itertools
import os
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from tokensan.kernels.guard.board import Finding, window_start
from tokensan.probes.diagnosis.hop_records import hop_records
from tokensan.probes.diagnosis.labels import BROKEN_LOGITS, label_for
from tokensan.probes.diagnosis.listeners import tell_listeners
from tokensan.probes.guard.sites import Role, Site
from tokensan.probes.guard.verdict import Label, Verdict
from tokensan.probes.guard.workers.sighting import Sighting
from tokensan.probes.guard.workers.step_state import StepState
from tokensan.tracer.records import Action, Cause, Event, Severity
from tokensan.tracer.text import shortened
from tokensan.tracer.write.writer import emit

_REMEMBERED_REQUESTS = 4096
_CHAIN_STEPS = 2  # a bad id this soon after another of the same request is its consequence

_calls = itertools.count(1)


@dataclass
class _Chain:
    """The latest fault of one request, whose cause and origin its later hops inherit."""

    cause: Cause
    origin: str
    serial: int | None = None  # of the step of its latest hop
    number: int | None = None
    hops: set[tuple[object, ...]] = field(default_factory=set)  # those of that step
    failed: bool = False


class Reporter:
    def __init__(self, vocab_size: int = 0) -> None:
        self._vocab_size = vocab_size
        self._chains: LRUCache[tuple[str, int], _Chain] = LRUCache(_REMEMBERED_REQUESTS)
        self._told_of_no_text: LRUCache[str, bool] = LRUCache(_REMEMBERED_REQUESTS)
        self._told_of_padding: set[Site] = set()

    def explain(self, verdict: Verdict, seen: Sighting) -> Label:
        """Write a verdict's records, and return its label."""
        label, site = label_for(verdict, seen, self._vocab_size), seen.site
        if verdict.is_internal or site.role is Role.HIDDEN:
            return label  # the ledger records the latter, once it knows that no token used it
        if site.role is Role.SAMPLED:
            seen.step.sampled[seen.finding.row] = seen.finding
            if (candidate := _used_candidate(seen.step, seen.finding)) is not None:
                site, origin = candidate, label.origin if verdict.value is None else candidate.event
                label = label._replace(site=site.event, origin=origin)
        if verdict.request_id is not None:
            return self._add_hop(verdict, seen, site, label)
        call_id = f"{os.getpid()}-{next(_calls)}"
        self._write(verdict, seen, site, Severity.FAULT, cause=label.cause, call_id=call_id)
        return label

    def notice_padding(self, verdict: Verdict, seen: Sighting) -> None:
        """Record a site's first stale id in padding. They recur on every padded step."""
        if seen.site not in self._told_of_padding:
            self._told_of_padding.add(seen.site)
            shown = verdict._replace(
                action=Action.SUBSTITUTED if seen.step.repair else Action.OBSERVED
            )
            self._write(shown, seen, seen.site, Severity.NOTICE, padding=True)

    def notice_no_text(self, seen: Sighting, tokenizer_size: int) -> None:
        """Record, once for each request, an id that is in the vocabulary but not the tokenizer."""
        if (key := shortened(seen.request_id or "")) not in self._told_of_no_text:
            self._told_of_no_text[key] = True
            emit(
                Event.STEP_OUTPUT,
                request_id=seen.client_id,
                engine_request_id=seen.request_id,
                step=seen.step.number,
                value=seen.finding.value,
                text_bound=seen.finding.value + 1,
                cause=Cause.BEYOND_TOKENIZER,
                function=seen.site.function,
                tokenizer_size=tokenizer_size,
            )

    def policy_of(self, step: StepState) -> str:
        return step.policy

    def _add_hop(self, verdict: Verdict, seen: Sighting, site: Site, label: Label) -> Label:
        """Record a request's hop, and return its label with the cause and origin of its chain."""
        step, chain = seen.step, self._chain_of(verdict, seen.step, label)
        is_first, is_new_row = chain.serial is None, seen.finding.health in BROKEN_LOGITS
        if chain.serial != step.serial:
            chain.serial, chain.number, chain.hops = step.serial, step.number, set()
        cause = label.cause if is_new_row else chain.cause
        hop = (site.event, site.drafter, seen.finding.value, verdict.action)
        if is_new_row or hop not in chain.hops:  # an unrepaired id can pass the same site again
            chain.hops.add(hop)
            # Steps that were in flight when a request was failed add nothing to its fault.
            severity = Severity.NOTICE if chain.failed else Severity.FAULT
            chain.failed |= verdict.action is Action.FAILED
            if is_first and seen.request is not None:
                self._describe_request(verdict, seen, cause)
            self._write(verdict, seen, site, severity, cause=cause)
        return label._replace(cause=cause, origin=chain.origin)

    def _chain_of(self, verdict: Verdict, step: StepState, label: Label) -> _Chain:
        key = shortened(verdict.request_id or ""), verdict.id_reuse
        if (chain := self._chains.get(key)) is None:
            chain = self._chains[key] = _Chain(label.cause, label.origin)
        elif not _follows_soon(step, chain) or (
            # A -1 that follows a bad draft is the guard's own substitute, and no leak.
            chain.cause is Cause.UNKNOWN and not (verdict.is_of_a_draft and verdict.value == -1)
        ):
            chain.cause = label.cause
        return chain

    def _describe_request(self, verdict: Verdict, seen: Sighting, cause: Cause) -> None:
        prompt = {"prompt_length": seen.prompt_length, "prompt_token_ids": seen.prompt}
        identity = {**verdict.identity(), "cause": cause, "policy": seen.step.policy}
        emit(Event.REQUEST, **{"constraint_values": None, **seen.details, **prompt, **identity})

    def _write(
        self, verdict: Verdict, seen: Sighting, site: Site, severity: Severity, **extra: Any
    ) -> None:
        step = seen.step
        common = {**verdict.identity(), "policy": self.policy_of(step), **extra}
        if site.drafter:  # past its smaller table lie ids that are valid for the target
            common["text_bound"] = self._vocab_size
        for event, fields in hop_records(verdict, site, seen.finding, step, seen.fields):
            record = emit(event, severity, **{**common, **fields})
            if not step.verdicts:
                step.first_record = record
            tell_listeners(record)


def _used_candidate(step: StepState, sampled: Finding) -> Site | None:
    """Return the site of the bad candidate that became this sampled id, if one did."""
    site, candidate = step.candidates.get(sampled.row, (None, sampled))
    offset = sampled.column - window_start(candidate.column)
    return site if offset >= 0 and candidate.window[offset:][:1] == (sampled.value,) else None


def _follows_soon(step: StepState, chain: _Chain) -> bool:
    if step.number is None or chain.number is None:
        return step.serial == chain.serial
    return step.number - chain.number <= _CHAIN_STEPS
