"""Decides what a finding means. It reads no state, calls no adapter and writes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tokensan.kernels.guard.board import Finding, Health
from tokensan.probes.guard.sites import Index, Role, Site, Verdict
from tokensan.tracer.causes import Evidence, classify, extreme_parameters, masks_at
from tokensan.tracer.policies import HARMLESS, Policy, Stake, action_for
from tokensan.tracer.records import Action, Cause, Event

BROKEN_LOGITS: dict[int, Cause] = {
    Health.ALL_MASKED: Cause.ALL_MASKED_LOGITS,
    Health.INFINITE: Cause.NAN_LOGITS,
    Health.NAN: Cause.NAN_LOGITS,
}
_FEED_THE_MODEL = (Role.PROMPT, Role.INPUT, Role.NEXT_TOKEN)
_READ_THE_PROMPT = (*_FEED_THE_MODEL, Role.PENALTY)


@dataclass
class Context:
    """What is known of a finding's step and request. The defaults claim nothing."""

    step: int | None = None
    is_call: bool = False  # no engine's step is running
    request_id: str | None = None
    client_id: str | None = None
    is_discarded: bool = False  # nobody will read what this row samples
    drafts: int = 0  # scheduled for the request
    prompt_length: int | None = None
    in_prompt: bool = False  # the same value stands in the prompt
    multimodal: bool = False
    supplied_as: str | None = None  # the caller's argument in which the value was seen
    constraints: tuple[str, ...] = ()
    prompt_key: int = 0
    parameters: Mapping[str, object] = field(default_factory=dict)
    from_model: bool = False  # the row was broken before any sampling parameter was applied
    is_internal: bool = False
    logits_width: int = 0
    vocab_size: int = 0


def decide(finding: Finding, site: Site, policy: Policy, context: Context) -> Verdict:
    drafts = context.drafts if finding.drafts < 0 else finding.drafts
    stake = _stake(finding, site, drafts, context)
    action = action_for(policy, stake)
    cause = _cause(finding, site, context)
    position = _position(finding, site, drafts, context)
    is_valid = 0 <= finding.value < finding.bound
    feeds_model = site.role in _FEED_THE_MODEL and stake not in HARMLESS
    return Verdict(
        step=context.step,
        request_id=context.request_id,
        client_id=context.client_id,
        action=action,
        stake=stake,
        column=finding.column if stake is Stake.LATER_TOKEN else 0,
        position=position,
        value=None if is_valid else finding.value,
        bound=finding.bound,
        cause=cause,
        site=site.event,
        origin=Event.LOGITS if is_valid else site.event,
        taints_cache=feeds_model or cause is Cause.NAN_LOGITS,
        replaced_input=feeds_model and site.role is Role.INPUT and action is not Action.OBSERVED,
        blames=", ".join(_blamed(cause, position, context)) if context.request_id else "",
        prompt_key=context.prompt_key,
        had_drafts=drafts > 0,
        saw_nan=cause is Cause.NAN_LOGITS,
        is_internal=context.is_internal,
    )


def _blamed(cause: Cause, position: int | None, context: Context) -> list[str]:
    """Return the request's own parameters that made the fault. With none, it is the server's."""
    if cause is Cause.PARAMETER_OVERFLOW:
        return extreme_parameters(context.parameters)
    if cause is Cause.CALLER_SUPPLIED:
        return [context.supplied_as or "prompt"]
    if cause is Cause.ALL_MASKED_LOGITS:
        # One mask alone leaves a token, unless the engine is at fault.
        masks = masks_at(context.constraints, context.parameters, position)
        return masks if len(masks) > 1 else []
    return []


def _stake(finding: Finding, site: Site, drafts: int, context: Context) -> Stake:
    is_token = site.index is Index.TOKEN
    if context.is_call:
        return Stake.CALL if is_token else Stake.CALL_POSITION
    if site.role is Role.HIDDEN:
        return Stake.CACHE
    if site.role is Role.RESULT:
        return Stake.RESULT
    if site.drafter or site.role is Role.DRAFT:
        return Stake.DRAFT
    if context.request_id is None:
        return Stake.UNOWNED
    if not is_token:
        return Stake.POSITION
    if site.role is Role.PENALTY:
        return Stake.PENALTY
    if site.role is Role.SAMPLED and finding.row >= 0 and finding.column > 0:
        return Stake.LATER_TOKEN
    if site.role is Role.INPUT and finding.column >= finding.length - drafts:
        return Stake.DRAFT
    if site.role is Role.NEXT_TOKEN and context.is_discarded:
        return Stake.DRAFT  # only the drafter reads an unfinished prefill's next token
    return Stake.ONLY_TOKEN


def _position(finding: Finding, site: Site, drafts: int, context: Context) -> int | None:
    if context.request_id is None:
        return finding.start + finding.column
    if finding.sequence_length < 0 or context.prompt_length is None:
        return None
    before = drafts if site.role is Role.SAMPLED else finding.length
    return finding.sequence_length - before + finding.column - context.prompt_length


def _cause(finding: Finding, site: Site, context: Context) -> Cause:
    in_prompt = context.in_prompt and site.role in _READ_THE_PROMPT
    is_sampled = site.role is Role.SAMPLED
    table_rows = site.table.stored_rows if site.table else 0
    return classify(
        Evidence(
            value=finding.value,
            bound=finding.bound,
            logits=BROKEN_LOGITS.get(finding.health),
            from_model=context.from_model,
            healthy_logits=finding.health == Health.HEALTHY,
            parameters=context.parameters,
            sampled=is_sampled,
            in_engine=context.step is not None and not context.is_call,
            positional=site.index is Index.POSITION,
            supplied=in_prompt or bool(context.supplied_as),
            multimodal=in_prompt and context.multimodal,
            stored_rows=context.logits_width if is_sampled else table_rows,
            target_vocab=context.vocab_size if site.drafter else 0,
        )
    )
