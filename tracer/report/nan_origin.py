"""Says what a `nan_origin` means and what to try, or why an incident has none."""

from tokensan.tracer.places import describe_parameter
from tokensan.tracer.policies import Policy
from tokensan.tracer.read.incidents import Incident
from tokensan.tracer.records import Cause, Outcome, Record
from tokensan.tracer.report.facts import Diagnosis, Facts
from tokensan.tracer.report.setup import Setup
from tokensan.tracer.report.weights import step_for_a_weight
from tokensan.tracer.text import printable

_NOTHING = dict.fromkeys(("layer", "position", "module", "parameter", "kind", "dtype"))


def origin_of(incident: Incident) -> Record | None:
    """Return the recorded `nan_origin`. For a request's NaN with none, return one that says so."""
    if origin := incident.detail("nan_origin"):
        return dict(origin)
    if incident.cause != Cause.NAN_LOGITS or incident.request_id is None or incident.is_notice:
        return None
    if Setup(incident.setup).is_off("nan_origin"):
        missing = "the search for it was turned off (TOKENSAN_NAN_ORIGIN=0)"
    elif incident.stop:
        missing = "the engine stopped, and this trace has no record of the origin"
    else:
        missing = "this trace has no record of the origin"
    return _NOTHING | {"missing": missing}


def diagnose_origin(facts: Facts, origin: Record) -> Diagnosis:
    held = f"{facts.what_was_broken} held NaN or +inf{facts.at_position}"
    module, dtype, kind = (printable(origin.get(name)) for name in ("module", "dtype", "kind"))
    if kind == "weight":
        weight = f"{held}; the parameter {describe_parameter(origin)} is not finite"
        if origin.get("affects_everyone"):
            weight += ". Every request passes it, so this is not the requests' fault"
        return Diagnosis(weight, [step_for_a_weight(origin)])
    if kind == "overflow":
        step = f"look at the size of the weights and inputs of {module}"
        if dtype == "float16":
            step = _out_of_float16(facts, "use bfloat16 or float32: float16 ends at 65504")
        what = f" {dtype}" if origin.get("dtype") else ""
        return Diagnosis(f"{held}; {module} overflowed{what}, from finite inputs", [step])
    if kind == "stale_cache":
        step = "look for an earlier NaN on this server"
        if not facts.incident.setup or facts.first.get("policy") not in (Policy.DROP, Policy.CLAMP):
            step += "; policies drop and clamp zero such blocks"
        return Diagnosis(
            f"{held}; its KV blocks held a NaN that it had not written, and its own token is sound",
            [step],
        )
    if kind == "transient" or not origin.get("module"):
        return _without_a_module(facts, origin, held)
    steps = [
        f"look in {module} for 0/0, the log or root of a negative number, or a fully masked row"
    ]
    if dtype == "float16":
        steps += [
            _out_of_float16(facts, "try bfloat16 or float32: an overflow inside it could do this")
        ]
    return Diagnosis(f"{held}; {module} made a NaN from finite inputs", steps)


def steps_without_an_origin(facts: Facts, *, has_repeated: bool = False) -> list[str]:
    """Return what to try for a NaN. One that `has_repeated` came back in an uncompiled pass."""
    setup, steps = facts.setup, []
    if facts.request.get("lora"):
        steps.append(f"send the request without its LoRA, {printable(facts.request['lora'])}")
    if "logit_bias" in facts.constraints:
        steps.append("send the request without logit_bias, which is added to the logits")
    if setup.is_off("nan_origin"):
        steps.append("run without TOKENSAN_NAN_ORIGIN=0, to learn which module makes the NaN")
    if setup.more_range:
        condition = "" if has_repeated else "if the same request always does this, "
        steps.append(f"{condition}suspect overflow: {setup.more_range}")
    if has_repeated:
        return [*steps, "run the prompt in transformers under tokensan, which names the module"]
    eager = f"turn CUDA graphs off ({setup.eager_flag}) and " if setup.eager_flag else ""
    step = f"if unrelated requests do it, suspect a kernel or the device: {eager}try another GPU"
    if not setup.is_on("breaker"):
        step += ". TOKENSAN_BREAKER stops a server that fails every request"
    return [*steps, step]


def _without_a_module(facts: Facts, origin: Record, held: str) -> Diagnosis:
    repeated, recover = origin.get("repeated"), _recover(facts)
    # Drafts are not computed again, so a pass without them does not clear the model.
    if origin.get("had_drafts") and origin.get("kind") != "transient" and not repeated:
        return Diagnosis(
            f"{held}; it may have spread from a draft's row, and drafts are not computed again",
            ["for a closer origin, run without speculative decoding", *recover],
        )
    if origin.get("kind") == "transient" or repeated is False:
        how = (
            "it was computed again, eagerly and alone"
            if repeated is None
            else "the engine computed the same tokens again, uncompiled"
        )
        kernel = "a kernel" if facts.setup.is_on("eager") else "a compiled or fused kernel"
        suspects = f"suspect the KV cache, {kernel}, or the device"
        return Diagnosis(f"{held}, but not when {how}", [suspects, *recover])
    if repeated:
        return Diagnosis(
            f"{held}, and again when the engine computed the same tokens, uncompiled",
            steps_without_an_origin(facts, has_repeated=True),
        )
    if origin.get("missing"):
        return Diagnosis(held, [*steps_without_an_origin(facts), *recover])
    may_overflow = origin.get("dtype") == "float16" and not facts.setup.wide_dtype
    return Diagnosis(
        f"{held}; no weight near its origin is broken, and it could not be computed again",
        ["run the prompt in transformers under tokensan, which names the module"]
        + ["try bfloat16: an overflow could do this"] * may_overflow,
    )


def _recover(facts: Facts) -> list[str]:
    has_failed = not facts.is_call and facts.incident.outcome == Outcome.REQUEST_FAILED
    may_heal = has_failed and not (facts.incident.was_retried or facts.setup.is_on("recover"))
    return ["with --recover, such a request is computed once more before it fails"] * may_heal


def _out_of_float16(facts: Facts, step: str) -> str:
    """Return `step`, unless the server has a wider dtype already and only this module lacks it."""
    if wide := facts.setup.wide_dtype:
        return f"find out why this module computes in float16, as the server's dtype is {wide}"
    return step
