"""Decides what is done about a sighting. It calls no adapter and writes nothing."""

import zlib

from tokensan.kernels.guard.board import Health
from tokensan.probes.guard.sites import Index, Role
from tokensan.probes.guard.verdict import Label, Verdict
from tokensan.probes.guard.workers.sighting import Sighting
from tokensan.tracer.parameters import extreme_parameters
from tokensan.tracer.policies import HARMLESS, Stake, action_for
from tokensan.tracer.records import Action

_FEED_THE_MODEL = (Role.PROMPT, Role.INPUT, Role.NEXT_TOKEN)


def decide(seen: Sighting, id_reuse: int = 0) -> Verdict:
    finding, site, stake = seen.finding, seen.site, _stake(seen)
    action, saw_nan = action_for(seen.step.policy, stake), _may_be_the_models_nan(seen)
    feeds_model = site.role in _FEED_THE_MODEL and stake not in HARMLESS
    return Verdict(
        step=seen.step.number,
        request_id=seen.request_id,
        client_id=seen.client_id,
        id_reuse=id_reuse,
        action=action,
        stake=stake,
        site=site.event,
        column=finding.column if stake is Stake.LATER_TOKEN else 0,
        position=_position(seen),
        value=None if 0 <= finding.value < finding.bound else finding.value,
        bound=finding.bound,
        saw_nan=saw_nan,
        taints_cache=feeds_model or saw_nan or stake is Stake.STATE,
        replaced_input=feeds_model and site.role is Role.INPUT and action is not Action.OBSERVED,
        had_drafts=seen.drafts > 0,
        prompt_key=_prompt_key(seen),
        is_internal=seen.request is not None and seen.request.is_internal,
        label=Label(site.event, site.event),
    )


def _may_be_the_models_nan(seen: Sighting) -> bool:
    """Any client can overflow a sound row by its parameters, which must not trip the breaker."""
    is_nan = seen.finding.health in (Health.NAN, Health.INFINITE)
    return is_nan and (seen.from_model or not extreme_parameters(seen.parameters))


def _prompt_key(seen: Sighting) -> int:
    if lora := seen.details.get("lora"):  # one broken adapter is not a broken server
        return zlib.crc32(ascii(lora).encode())
    # A request whose prompt is not known counts as one of its own.
    return hash(seen.prompt) if seen.request else zlib.crc32(ascii(seen.request_id).encode())


def _stake(seen: Sighting) -> Stake:
    finding, site = seen.finding, seen.site
    is_token = site.index is Index.TOKEN
    if seen.step.is_call:
        return Stake.CALL if is_token else Stake.CALL_POSITION
    if site.role is Role.HIDDEN:
        return Stake.CACHE
    if site.role is Role.RESULT:
        return Stake.RESULT
    if site.role is Role.STATE:
        return Stake.STATE
    if site.drafter or site.role is Role.DRAFT:
        return Stake.DRAFT
    if seen.request_id is None:
        return Stake.UNOWNED
    if not is_token:
        return Stake.POSITION
    if site.role is Role.PENALTY:
        return Stake.PENALTY
    if site.role is Role.SAMPLED and finding.row >= 0 and finding.column > 0:
        return Stake.LATER_TOKEN
    if site.role is Role.INPUT and finding.column >= finding.length - seen.drafts:
        return Stake.DRAFT
    if site.role is Role.NEXT_TOKEN and seen.is_discarded:
        return Stake.DRAFT  # only the drafter reads an unfinished prefill's next token
    return Stake.ONLY_TOKEN


def _position(seen: Sighting) -> int | None:
    finding = seen.finding
    if seen.request_id is None:
        return finding.start + finding.column
    if finding.sequence_length < 0 or seen.prompt_length is None:
        return None
    before = seen.drafts if seen.site.role is Role.SAMPLED else finding.length
    return finding.sequence_length - before + finding.column - seen.prompt_length
