"""Makes a verdict's label from the one sighting that led to it."""

from tokensan.kernels.guard.board import Health
from tokensan.probes.diagnosis.causes import Evidence, classify
from tokensan.probes.guard.sites import Index, Role
from tokensan.probes.guard.verdict import Label, Verdict
from tokensan.probes.guard.workers.sighting import Sighting
from tokensan.tracer.parameters import extreme_parameters, masks_at
from tokensan.tracer.records import Cause, Event

BROKEN_LOGITS: dict[int, Cause] = {
    Health.ALL_MASKED: Cause.ALL_MASKED_LOGITS,
    Health.INFINITE: Cause.NAN_LOGITS,
    Health.NAN: Cause.NAN_LOGITS,
}
_OF_A_STATE: dict[str, Cause] = {
    Event.WEIGHT: Cause.BROKEN_WEIGHT,
    Event.KV_MISMATCH: Cause.KV_MISMATCH,
}
_READ_THE_PROMPT = (Role.PROMPT, Role.INPUT, Role.NEXT_TOKEN, Role.PENALTY)


def label_for(verdict: Verdict, seen: Sighting, vocab_size: int) -> Label:
    if seen.site.role is Role.STATE:
        return Label(verdict.site, verdict.site, _OF_A_STATE.get(verdict.site, Cause.UNKNOWN))
    cause = classify(_evidence(seen, vocab_size))
    origin = Event.LOGITS if verdict.value is None else verdict.site
    blames = _blamed(cause, verdict.position, seen) if seen.request_id else []
    return Label(verdict.site, origin, cause, ", ".join(blames))


def _evidence(seen: Sighting, vocab_size: int) -> Evidence:
    finding, site, step = seen.finding, seen.site, seen.step
    in_prompt = site.role in _READ_THE_PROMPT and finding.value in seen.prompt
    is_sampled = site.role is Role.SAMPLED
    table_rows = site.table.stored_rows if site.table else 0
    return Evidence(
        value=finding.value,
        bound=finding.bound,
        logits=BROKEN_LOGITS.get(finding.health),
        from_model=seen.from_model,
        healthy_logits=finding.health == Health.HEALTHY,
        parameters=seen.parameters,
        sampled=is_sampled,
        in_engine=step.number is not None and not step.is_call,
        positional=site.index is Index.POSITION,
        supplied=in_prompt or bool(seen.fields.get("supplied_as")),
        multimodal=in_prompt and _is_a_marker(seen),
        stored_rows=step.logits_width if is_sampled else table_rows,
        target_vocab=vocab_size if site.drafter else 0,
    )


def _is_a_marker(seen: Sighting) -> bool:
    request = seen.request
    if request is None or not request.multimodal:
        return False
    return request.without_markers is None or seen.finding.value not in request.without_markers()


def _blamed(cause: Cause, position: int | None, seen: Sighting) -> list[str]:
    """Return the request's own parameters that made the fault. With none, it is the server's."""
    if cause is Cause.PARAMETER_OVERFLOW:
        return extreme_parameters(seen.parameters)
    if cause is Cause.CALLER_SUPPLIED:
        return [seen.fields.get("supplied_as") or "prompt"]
    if cause is Cause.ALL_MASKED_LOGITS:
        # One mask alone leaves a token, unless the engine is at fault.
        constraints = map(str, seen.details.get("constraints", ()))
        masks = masks_at(constraints, seen.parameters, position)
        return masks if len(masks) > 1 else []
    return []
