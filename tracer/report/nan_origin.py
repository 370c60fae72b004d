"""Puts a recorded `nan_origin` into words."""

from tokensan.tracer.report.facts import Diagnosis, Facts
from tokensan.tracer.text import printable


def describe_origin(origin: dict[str, object]) -> str:
    """Return where the first non-finite value was made, as far as that was seen."""
    if not origin.get("module"):
        return "it did not come back when the sequence was computed again"
    details = [f"position {origin['position']}"] * (origin.get("position") is not None)
    details += [str(origin.get("dtype"))] * bool(origin.get("dtype"))
    return printable(f"{origin['module']} ({', '.join(details)})")


def diagnose_origin(facts: Facts, origin: dict[str, object]) -> Diagnosis:
    held = f"the logits held NaN or +inf{facts.at_position}"
    module, dtype, kind = (printable(origin.get(name)) for name in ("module", "dtype", "kind"))
    if kind == "weight":
        return Diagnosis(
            f"{held}; the parameter {printable(origin.get('parameter'))} is not finite",
            ["look at the checkpoint, its conversion or its training: no input can repair this"],
        )
    if kind == "overflow":
        step = (
            "use bfloat16 or float32: float16 ends at 65504"
            if dtype == "float16"
            else f"look at the size of the weights and inputs of {module}"
        )
        return Diagnosis(f"{held}; {module} overflowed {dtype}, from finite inputs", [step])
    if kind == "transient":
        return Diagnosis(
            f"{held}, but not when the sequence was computed again with no cache",
            ["suspect the KV cache, a compiled or fused kernel, or the device"],
        )
    return Diagnosis(
        f"{held}; {module} made a NaN from finite inputs",
        [f"look in {module} for 0/0, the log or root of a negative number, or a fully masked row"]
        + ["try bfloat16 or float32: an overflow inside it could do this"] * (dtype == "float16"),
    )
