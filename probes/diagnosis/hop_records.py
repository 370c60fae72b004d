"""Makes the trace's records of one verdict."""

from collections.abc import Iterator
from typing import Any

from tokensan.kernels.guard.board import Finding, Health
from tokensan.probes.guard.sites import Role, Site
from tokensan.probes.guard.verdict import Verdict
from tokensan.probes.guard.workers.step_state import StepState
from tokensan.tracer.policies import Stake
from tokensan.tracer.records import IDS_FIELD, Action, Event

_LOGITS_MAX: dict[int, str] = {Health.ALL_MASKED: "-inf", Health.INFINITE: "inf", Health.NAN: "nan"}
_FIRST_ID_ONLY = (Event.INDEX, Event.DECODE)  # their findings say nothing of the other ids


def hop_records(
    verdict: Verdict, site: Site, finding: Finding, step: StepState, own_fields: dict[str, Any]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each record's event and fields: the broken logits row if there is one, then the id."""
    in_prompt = verdict.position is not None and verdict.position < 0
    is_draft = verdict.stake is Stake.DRAFT
    is_drafters = site.drafter or (is_draft and site.role is not Role.INPUT)
    common = {
        "position": None if in_prompt else verdict.position,
        "bound": verdict.bound,
        "action": verdict.action,
        "function": site.function,
        "model_role": None if step.is_call else "drafter" if is_drafters else "target",
    }
    if site.role is Role.STATE:
        yield site.event, {**common, "bound": None, **own_fields}
        return
    if not finding.length:  # the logits alone were checked
        fields = {"bound": None, "position": None, "site": site.event, **own_fields}
        yield Event.LOGITS, {**common, "logits_max": _LOGITS_MAX[finding.health], **fields}
        return
    if finding.health in _LOGITS_MAX:
        yield Event.LOGITS, {**common, "logits_max": _LOGITS_MAX[finding.health]}
    fields = {**common, "value": finding.value, **_ids_fields(site, finding, step), **own_fields}
    if verdict.action is Action.CLAMPED and verdict.value is not None:
        fields["replacement"] = step.replacement(finding.value, finding.bound)
    if site.role is Role.INPUT and not site.drafter:
        if site.table is None:
            slot = "prompt" if in_prompt else "draft" if is_draft else "sampled"
            fields["slot"] = None if verdict.position is None else slot
        elif is_draft:
            fields["slot"] = "draft"
    yield site.event, fields


def _ids_fields(site: Site, finding: Finding, step: StepState) -> dict[str, Any]:
    fields: dict[str, Any] = {IDS_FIELD.get(site.event, "input_ids"): list(finding.window)}
    if site.event not in _FIRST_ID_ONLY and not 0 <= finding.value < finding.bound:
        fields.update(bad_count=finding.bad_ids, bad_range=_bad_range(finding))
    if site.role is Role.CANDIDATE:  # its place in the sampled row tells if the request can go on
        fields["sampled_token_ids"] = list(finding.window)
        fields[IDS_FIELD.get(site.event, "input_ids")] = list(
            step.candidates[finding.row][1].window
        )
    if site.event == Event.NEXT_TOKEN:
        row = step.sampled.get(finding.row)
        fields["sampled_token_ids_head"] = row and list(row.window)
    elif site.table is not None:
        fields.update(
            rows=finding.bound,
            stored_rows=site.table.stored_rows or finding.bound,
            module=site.table.name,
            shape=None,
            dtype=None,
            min=finding.low,
            max=finding.high,
        )
    elif site.role is not Role.INPUT:
        fields["vocab_size"] = finding.bound
    return fields


def _bad_range(finding: Finding) -> list[int]:
    """Return the ends of an interval that holds all the bad ids, as tight as the finding allows."""
    seen = [each for each in finding.window if not 0 <= each < finding.bound]
    if finding.bad_ids == 1:
        return [finding.value, finding.value]
    if len(seen) == finding.bad_ids and len(finding.window) >= finding.length:
        return [min(seen), max(seen)]
    # The kernel's extremes are those of the whole row, and may be valid ids.
    low = finding.bound if 0 <= finding.low < finding.bound else finding.low
    return [low, finding.high if finding.high >= finding.bound else -1]
