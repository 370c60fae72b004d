"""What one finding means: what is at stake, its cause, its records and its verdict."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from tokensan.kernels.guard.board import Finding, Health, window_start
from tokensan.probes.errors import dispensable
from tokensan.probes.guard.sites import Request, Site, Table, Verdict
from tokensan.tracer.causes import Evidence, classify
from tokensan.tracer.policies import HARMLESS, Stake, decide
from tokensan.tracer.records import Action, Cause, Event
from tokensan.tracer.settings import settings

if TYPE_CHECKING:
    from tokensan.probes.guard.step import Step

_IDS_FIELD: dict[str, str] = {
    Event.RECOVERED: "recovered_token_ids",
    Event.SAMPLER_OUTPUT: "sampled_token_ids",
    Event.STEP_OUTPUT: "sampled_token_ids",
    Event.NEXT_TOKEN: "next_token_ids",
    Event.ROTATION: "input_ids_after",
    Event.DRAFT_OUTPUT: "draft_token_ids",
    Event.ASYNC_OUTPUT: "sampled_token_ids",
    Event.ASYNC_DRAFTS: "draft_token_ids",
}
_OTHER_PROMPT_READERS = (Event.NEXT_TOKEN, Event.PROMPT, Event.PENALTIES)
_BROKEN_LOGITS: dict[int, tuple[Cause, str]] = {
    Health.ALL_MASKED: (Cause.ALL_MASKED_LOGITS, "-inf"),
    Health.INFINITE: (Cause.NAN_LOGITS, "inf"),
    Health.NAN: (Cause.NAN_LOGITS, "nan"),
}


class Hop:
    """One finding, read in the light of its site and its request."""

    def __init__(
        self,
        step: Step,
        site: Site,
        finding: Finding,
        request_id: str | None,
        request: Request | None,
        is_call: bool,
    ) -> None:
        self.step, self.site, self.finding = step, site, finding
        self.request_id, self.request, self.is_call = request_id, request, is_call
        self.table = site.table or Table()
        self.is_sampled = site.event == Event.SAMPLER_OUTPUT
        self.is_input = site.event in (Event.MODEL_INPUTS, Event.EMBEDDING, Event.ROTATION)
        self.broken_logits = _BROKEN_LOGITS.get(finding.health)
        self.drafts = finding.drafts
        if self.drafts < 0:
            self.drafts = len(step.batch.drafts.get(request_id or "", ()))
        self.stake = self._stake()
        self.action = decide(step.policy, self.stake)
        self.value = _shown(finding.value, finding.bound)
        self.position: int | None = None
        with dispensable("the position of a finding"):
            self.position = self._position()
        self.own_fields = dict(step.own_fields.get(site._replace(drafter=False), {}))
        self.identity: dict[str, Any] = {
            "request_id": request.client_id if request else request_id,
            "engine_request_id": request_id,
            "step": step.number,
            "policy": step.policy,
        }
        self.window = finding.window
        if self.is_sampled:
            step.sampled[finding.row] = finding
            self._credit_recovery()
        is_valid = 0 <= finding.value < finding.bound
        self.origin = Event.LOGITS if is_valid else self.site.event

    @functools.cached_property
    def details(self) -> dict[str, Any]:
        with dispensable("the description of a request"):
            return self.request.details() if self.request else {}
        return {}

    def _stake(self) -> Stake:
        finding = self.finding
        if self.is_call:
            return Stake.CALL_POSITION if self.table.positional else Stake.CALL
        if self.site.drafter:
            return Stake.DRAFT
        if self.request_id is None:
            return Stake.UNOWNED
        if self.site.stake is not None:
            return self.site.stake
        if self.table.positional:
            return Stake.POSITION
        if self.is_sampled and finding.row >= 0 and finding.column > 0:
            return Stake.LATER_TOKEN
        if self.is_input and finding.column >= finding.length - self.drafts:
            return Stake.DRAFT
        if self.site.event == Event.NEXT_TOKEN and self.step.batch.is_discarded(finding.row):
            return Stake.DRAFT
        return Stake.ONLY_TOKEN

    def _position(self) -> int | None:
        """In the request's output; negative inside its prompt."""
        finding = self.finding
        if self.request_id is None:
            return finding.start + finding.column
        if finding.sequence_length < 0 or self.request is None:
            return None
        before = self.drafts if self.is_sampled else finding.length
        return finding.sequence_length - before + finding.column - self.request.prompt_length

    def _credit_recovery(self) -> None:
        site, candidate = self.step.recovered.get(self.finding.row, (None, None))
        if site is not None and candidate is not None:
            offset = self.finding.column - window_start(candidate.column)
            if offset >= 0 and candidate.window[offset : offset + 1] == (self.finding.value,):
                self.site, self.window = site, candidate.window

    def cause(self, vocab_size: int) -> Cause:
        finding, request = self.finding, self.request
        could_be_prompt = self.is_input or self.site.event in _OTHER_PROMPT_READERS
        prompt = request.prompt if request and request.prompt is not None else ()
        in_prompt = could_be_prompt and finding.value in prompt
        return classify(
            Evidence(
                value=finding.value,
                bound=finding.bound,
                logits=self.broken_logits and self.broken_logits[0],
                healthy_logits=finding.health == Health.HEALTHY,
                parameters=self.details.get("parameters", {}) if self.broken_logits else {},
                sampled=self.is_sampled,
                in_engine=self.step.number is not None and not self.is_call,
                positional=self.table.positional,
                supplied=in_prompt or bool(self.own_fields.get("supplied_as")),
                multimodal=in_prompt and request is not None and request.multimodal,
                stored_rows=self.step.logits_width if self.is_sampled else self.table.stored_rows,
                target_vocab=vocab_size if self.site.drafter else 0,
            )
        )

    def records(self, vocab_size: int) -> list[tuple[str, dict[str, Any]]]:
        finding, site = self.finding, self.site
        in_prompt = self.position is not None and self.position < 0
        # Of an unfinished prefill's next token, too, the drafter is the only reader.
        is_drafters = site.drafter or (site.event == Event.NEXT_TOKEN and self.stake is Stake.DRAFT)
        common = {
            "position": None if in_prompt else self.position,
            "bound": finding.bound,
            "action": self.action,
            "function": site.function,
            "model_role": None if self.is_call else "drafter" if is_drafters else "target",
        }
        fields = {**common, "value": self.value, **self._ids_fields(vocab_size), **self.own_fields}
        if self.action is Action.CLAMPED and self.origin != Event.LOGITS:
            fields["replacement"] = self.step.replacement(finding.value, finding.bound)
        if site.event == Event.MODEL_INPUTS:
            slot = "draft" if self.stake is Stake.DRAFT else "sampled"
            fields["slot"] = None if self.position is None else "prompt" if in_prompt else slot
        elif site.event == Event.EMBEDDING and self.stake is Stake.DRAFT and not site.drafter:
            fields["slot"] = "draft"
        if self.broken_logits is None:
            return [(site.event, fields)]
        return [
            (Event.LOGITS, {**common, "logits_max": self.broken_logits[1]}),
            (site.event, fields),
        ]

    def _ids_fields(self, vocab_size: int) -> dict[str, Any]:
        finding, event, bound = self.finding, self.site.event, self.finding.bound
        # Past a drafter's smaller table lie ids that are valid for the target, and so users' text.
        text_bound = max(bound, vocab_size) if self.site.drafter else bound

        def shown(value: int) -> int | None:
            return _shown(value, bound if value == finding.value else text_bound)

        fields: dict[str, Any] = {_IDS_FIELD.get(event, "input_ids"): [*map(shown, self.window)]}
        if event == Event.RECOVERED:  # its place in the row tells whether the request can go on
            fields["sampled_token_ids"] = [*map(shown, finding.window)]
        if event == Event.NEXT_TOKEN:
            row = self.step.sampled.get(finding.row)
            fields["sampled_token_ids_head"] = row and [*map(shown, row.window)]
        elif self.site.table is not None:
            fields.update(
                rows=bound,
                stored_rows=self.table.stored_rows or bound,
                module=self.table.name,
                shape=None,
                dtype=None,
                min=shown(finding.low),
                max=shown(finding.high),
            )
        elif not self.is_input:
            fields["vocab_size"] = bound
        return fields

    def verdict(self, cause: Cause, origin: str) -> Verdict:
        feeds_target = self.is_input or self.site.event in (Event.NEXT_TOKEN, Event.PROMPT)
        return Verdict(
            step=self.step.number,
            request_id=self.request_id,
            client_id=self.identity["request_id"],
            action=self.action,
            stake=self.stake,
            column=self.finding.column if self.stake is Stake.LATER_TOKEN else 0,
            position=self.position,
            value=self.value,
            bound=self.finding.bound,
            cause=cause,
            site=self.site.event,
            origin=origin,
            taints_cache=cause is Cause.NAN_LOGITS or (feeds_target and self.stake not in HARMLESS),
        )


def _shown(value: int, bound: int) -> int | None:
    """Valid ids are users' text."""
    return None if 0 <= value < bound and not settings().record_ids else value
