"""Says in words where a fault lies in the model, for the log and the reports. Safe to print."""

from tokensan.tracer.records import Record
from tokensan.tracer.text import printable

_LIMIT = 400
_PARTS = {"expert": "expert", "adapter": "LoRA adapter", "encoder": "encoder", "rank": "rank"}
_DEFECTS = {"non_finite": "is not finite", "all_zero": "is all zero"}
_OCCASIONS = {
    "load": "the model was loaded",
    "reload": "the weights were updated",
    "wake_up": "the engine woke up",
    "adapter_load": "the adapter was loaded",
}
_SOURCES = {
    "computed": "which the request computed itself",
    "prefix_cache": "which came from the prefix cache",
    "offload": "which came back from an offload",
    "connector": "which came through a KV connector",
}
_MISMATCHES = {
    "foreign": "the values are another request's",
    "shifted": "the values are this request's, from other positions",
    "wrong_token": "the values are those of another token at this position",
    "stale_weights": "the values were made before a weight update",
}


def describe_origin(origin: Record) -> str:
    """Return where the first non-finite value was made, as far as that was seen."""
    details = _parts(origin)
    details += [f"position {printable(origin.get('position'))}"] * (
        origin.get("position") is not None
    )
    details += [printable(origin.get("dtype"))] * bool(origin.get("dtype"))
    text = printable(_place(origin)) + _in_brackets(details)
    missing = origin.get("missing")
    return f"{text}: {printable(missing, _LIMIT)}" if missing else text


def describe_parameter(found: Record) -> str:
    """Return the name of a broken parameter, with its name in the checkpoint if that differs."""
    name, stored = found.get("parameter"), found.get("checkpoint_name")
    details = [f"{printable(stored)} in the checkpoint"] * (stored not in (None, name))
    return printable(name or "with no recorded name") + _in_brackets(details + _parts(found))


def describe_weight(weight: Record) -> str:
    """Return which parameter a check of the weights found broken, how, and when."""
    sentence = f"the parameter {describe_parameter(weight)} {defect_of(weight)}"
    if occasion := _OCCASIONS.get(str(weight.get("after"))):
        sentence = f"after {occasion}, {sentence}"
    count = weight.get("count")
    if isinstance(count, int) and count > 1:
        sentence += f"; {count:,} parameters are broken in all"
    return sentence


def describe_mismatch(mismatch: Record) -> str:
    """Return where a request's KV differs from what its tokens give, and what it holds instead."""
    if mismatch.get("unchecked"):
        return "it held cached KV that an earlier audit put in doubt, and its own audit was skipped"
    shown = {name: printable(value) for name, value in mismatch.items() if value is not None}
    if isinstance(error := mismatch.get("error"), float):
        shown["error"] = f"{error:.2f}"
    sentence = "the KV cache differs from what the tokens give"
    if "position" in shown:
        sentence += f", from position {shown['position']}"
    names = ("length", "layer", "block", "error")
    sentence += _in_brackets([f"{name} {shown[name]}" for name in names if name in shown])
    if source := _SOURCES.get(shown.get("source", "")):
        sentence += f", in KV {source}"
    if kind := _MISMATCHES.get(shown.get("kind", "")):
        sentence += f"; {kind}"
    return sentence + (f" (request {shown['owner']})" if "owner" in shown else "")


def defect_of(weight: Record) -> str:
    return _DEFECTS.get(str(weight.get("defect")), "is broken")


def _place(origin: Record) -> str:
    between = origin.get("between")
    if origin.get("module"):
        return str(origin["module"])
    if isinstance(between, list):
        return f"somewhere between {' and '.join(map(str, between))}"
    if origin.get("from_prefix_cache"):
        return "a block from the prefix cache"
    if origin.get("kind") == "stale_cache":
        return f"a reused KV block of layer {origin.get('layer')}"
    if origin.get("kind") == "transient" and not origin.get("missing"):
        return "it did not come back when the sequence was computed again"
    return "no module is named"


def _parts(found: Record) -> list[str]:
    return [
        f"{noun} {printable(found[name])}"
        for name, noun in _PARTS.items()
        if found.get(name) is not None
    ]


def _in_brackets(details: list[str]) -> str:
    return f" ({', '.join(details)})" if details else ""
