"""Puts a recorded `nan_origin` into words."""

from tokensan.tracer.records import Outcome
from tokensan.tracer.report.facts import Diagnosis, Facts
from tokensan.tracer.text import printable

_SUSPECTS = "suspect the KV cache, a compiled or fused kernel, or the device"


def describe_origin(origin: dict[str, object]) -> str:
    """Return where the first non-finite value was made, as far as that was seen."""
    details = [f"position {origin.get('position')}"] * (origin.get("position") is not None)
    details += [str(origin.get("dtype"))] * bool(origin.get("dtype"))
    return printable(_place(origin) + (f" ({', '.join(details)})" if details else ""))


def _place(origin: dict[str, object]) -> str:
    between = origin.get("between")
    if origin.get("module"):
        return str(origin["module"])
    if isinstance(between, list):
        return f"somewhere between {' and '.join(map(str, between))}"
    if origin.get("from_prefix_cache"):
        return "a block from the prefix cache"
    if origin.get("kind") == "stale_cache":
        return f"a reused KV block of layer {origin.get('layer')}"
    return "it did not come back when the sequence was computed again"


def diagnose_origin(facts: Facts, origin: dict[str, object]) -> Diagnosis:
    held = f"{facts.what_was_broken} held NaN or +inf{facts.at_position}"
    module, dtype, kind = (printable(origin.get(name)) for name in ("module", "dtype", "kind"))
    if kind == "weight":
        weight = f"{held}; the parameter {printable(origin.get('parameter'))} is not finite"
        if origin.get("affects_everyone"):
            weight += ". Every request passes it, so this is not the requests' fault"
        return Diagnosis(
            weight,
            ["look at the checkpoint, its conversion or its training: no input can repair this"],
        )
    if kind == "overflow":
        step = (
            "use bfloat16 or float32: float16 ends at 65504"
            if dtype == "float16"
            else f"look at the size of the weights and inputs of {module}"
        )
        return Diagnosis(f"{held}; {module} overflowed {dtype}, from finite inputs", [step])
    if kind == "stale_cache":
        return Diagnosis(
            f"{held}; its KV blocks held a NaN that it had not written, and its own token is sound",
            ["look for an earlier NaN on this server; policies drop and clamp zero such blocks"],
        )
    has_failed = not facts.is_call and facts.incident.outcome == Outcome.REQUEST_FAILED
    may_heal = has_failed and not facts.incident.was_retried
    recover = ["with --recover, such a request is computed once more before it fails"] * may_heal
    if kind == "transient":
        return Diagnosis(
            f"{held}, but not when it was computed again, eagerly and alone", [_SUSPECTS, *recover]
        )
    if origin.get("had_drafts"):
        return Diagnosis(
            f"{held}; it may have spread from a draft's row, and drafts are not computed again",
            ["for a closer origin, run without speculative decoding", *recover],
        )
    if not origin.get("module"):
        return Diagnosis(
            f"{held}; no weight near its origin is broken, and it could not be computed again",
            ["run the prompt in transformers under tokensan, which names the module"]
            + ["try bfloat16: an overflow could do this"] * (dtype == "float16"),
        )
    return Diagnosis(
        f"{held}; {module} made a NaN from finite inputs",
        [f"look in {module} for 0/0, the log or root of a negative number, or a fully masked row"]
        + ["try bfloat16 or float32: an overflow inside it could do this"] * (dtype == "float16"),
    )
