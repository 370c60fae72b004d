"""Puts a loss or a gradient that is not finite into words. Nothing is claimed beyond the record."""

from typing import Any

from tokensan.tracer.read.incidents import Incident
from tokensan.tracer.records import Action, Cause, Record
from tokensan.tracer.report.facts import Diagnosis, short_frame
from tokensan.tracer.text import counted, printable

_OVERFLOW = "use bfloat16 or float32: float16 ends at 65504"
_HIDDEN = "torch.where hides a bad value from the loss, but not from the gradient"
_BACKWARD_ADVICE = {
    ("sqrt", "pow", "std", "std_mean", "norm", "linalg_vector_norm", "cdist"): (
        "a root has no finite derivative at 0: add a small epsilon under it, as in sqrt(x + 1e-8)"
    ),
    ("acos", "asin", "acosh", "atanh"): "clamp its input to just inside the function's domain",
    ("div", "reciprocal", "log", "log2", "log10", "log1p", "xlogy", "exp", "logsumexp"): (
        f"make its input safe before the operation: {_HIDDEN}"
    ),
}


def is_training(incident: Incident) -> bool:
    return incident.cause in (Cause.NAN_LOSS, Cause.NAN_GRADIENT)


def _witness(incident: Incident) -> Record:
    """Return the record of the rank that found the origin. The others only got its gradients."""
    hops = sorted(incident.hops, key=lambda hop: hop.get("cause") != Cause.NAN_LOSS)
    return next((hop for hop in hops if hop.get("nan_origin")), next(iter(hops), incident.first))


def subject(incident: Incident) -> str:
    record = _witness(incident)
    step = "" if record.get("step") is None else f" step {printable(record['step'])}"
    rank = "" if record.get("rank") is None else f", rank {printable(record['rank'])}"
    return f"training{step}{rank}"


def what_happened(incident: Incident) -> str:
    is_loss = _witness(incident).get("cause") == Cause.NAN_LOSS
    return f"{'the loss' if is_loss else 'a gradient'} is not finite"


def ending(incident: Incident) -> str:
    record = _witness(incident)
    if record.get("action") == Action.RAISED:
        sentence = "InvalidTokenError was raised"
    elif record.get("spread_at") is not None:
        step = printable(record["spread_at"])
        sentence = f"training went on, and the optimizer used the broken gradients at step {step}"
    else:
        sentence = "training went on unchanged"
    return sentence + (f" (policy {printable(record['policy'])})" if record.get("policy") else "")


def rows(incident: Incident) -> list[tuple[str, str]]:
    """Return the report's labelled lines between the cause and the outcome."""
    record = _witness(incident)
    place = [f"row {printable(record['row'])}"] if record.get("row") is not None else []
    if record.get("argument"):
        place.append(f"the argument {printable(record['argument'])}")
    where = " of ".join(place)
    if type(broken := record.get("broken_rows")) is int and broken > 1:
        where += f"; {broken:,} of {printable(record.get('rows'))} rows are not finite"
    others = sorted(
        {hop.get("rank") for hop in incident.hops} - {record.get("rank"), None}, key=str
    )
    origin = record.get("nan_origin") or {}
    return [
        ("origin", _place(origin)),
        ("used", short_frame(origin["used_at"]) if origin.get("used_at") else ""),
        ("where", where),
        ("sample", _sample(record, origin)),
        ("ranks", f"also seen on {printable(', '.join(map(str, others)))}" if others else ""),
        ("caller", short_frame(record["caller"]) if record.get("caller") else ""),
    ]


def _place(origin: Record) -> str:
    module, kind = origin.get("module"), origin.get("module_class")
    parts = [printable(origin["parameter"])] if origin.get("parameter") else []
    if module:
        parts.append(printable(f"{module} ({kind})" if kind and kind != module else module))
    parts += [short_frame(origin["line"])] if origin.get("line") else []
    return f"{', '.join(parts)}, {printable(origin.get('phase'))}" if parts else ""


def _sample(record: Record, origin: Record) -> str:
    sample = record.get("batch") if record.get("sample") is None else record["sample"]
    if sample is None:
        return ""
    is_one_of = isinstance(sample, list) and origin.get("kind") != "labels_ignored"
    whole = record.get("sample_in_whole")
    note = "" if whole is None else f" (a Subset: {printable(whole)} in the dataset behind it)"
    return f"{'the batch held ' * is_one_of}{printable(sample)} in the dataset{note}"


def diagnose_training(incident: Incident) -> Diagnosis:
    record = _witness(incident)
    origin = record.get("nan_origin") or {}
    text: dict[str, Any] = {name: printable(value) for name, value in origin.items() if value}
    match origin.get("kind"):
        case "labels_ignored":
            return Diagnosis(
                f"every label that the loss got is {printable(origin.get('ignore_index'))}, "
                "which it ignores, so it is a mean over no tokens",
                [
                    "check whether truncation cut off the answers, or the marker at which they "
                    "begin was not found; raise the maximum length, or filter such samples out"
                ],
            )
        case "input":
            return _input(record, text)
        case "weight":
            return _weight(record, text)
        case "masked_row":
            mask = f"; {text.get('mask')} hides that position and all before it" * ("mask" in text)
            return Diagnosis(
                f"{_operation(text)} got a fully masked row, and made NaN of it{mask}",
                [
                    "let every position attend to something, such as itself; with a causal mask, "
                    "padding on the right does that"
                ],
            )
        case "overflow" | "operation":
            return _backward(text) if origin.get("phase") == "backward" else _forward(text)
    return _unknown(record)


def _operation(text: dict[str, str]) -> str:
    return text.get("operation", "an operation") + (
        f" in {text['module']}" if "module" in text else ""
    )


def _input(record: Record, text: dict[str, str]) -> Diagnosis:
    if "divisor" in text:
        return Diagnosis(
            f"{text.get('variable')} holds NaN or inf, and its line divides by {text['divisor']}",
            [
                f"{text['divisor']} is 0 when all values are equal, and NaN for one value: "
                "add an epsilon to it, or skip such groups"
            ],
        )
    if "line" in text and not record.get("argument"):
        return Diagnosis(
            f"{text.get('variable')} holds NaN or inf, and needs no gradient",
            ["look at the line that assigns it, and at the data that it reads"],
        )
    name = printable(record.get("argument") or text.get("variable") or "an input of the loss")
    if "module" in text and not record.get("argument") and "variable" not in text:
        name = f"an input of {text['module']}"
    is_one = type(record.get("sample")) is int
    return Diagnosis(
        f"{name} already held NaN or inf when it was used",
        [f"look at {'this sample' if is_one else 'the data'}, and at the code that prepares it"],
    )


def _weight(record: Record, text: dict[str, str]) -> Diagnosis:
    noun, step = "buffer" if "is_buffer" in text else "parameter", record.get("step")
    sentence = f"the {noun} {text.get('parameter')} is not finite"
    if "is_trained" in text and type(step) is int and step > 1:
        advice = (
            f"look at what wrote it last, such as the update of step {step - 1} or a checkpoint"
        )
        half = ["keep the weights in float32: Adam's default eps is 0 in float16"]
        return Diagnosis(sentence, [advice] + half * (text.get("dtype") == "float16"))
    if noun == "buffer":
        advice = (
            "check how it was initialised: a buffer that the checkpoint lacks stays unset after "
            "to_empty(), or loading on the meta device"
        )
        return Diagnosis(sentence, [advice])
    return Diagnosis(
        sentence, ["look at the checkpoint and how it was loaded: no input can fix it"]
    )


def _forward(text: dict[str, str]) -> Diagnosis:
    operation, dtype = _operation(text), text.get("dtype")
    if "is_exact" not in text:
        return Diagnosis(
            f"the first NaN or inf that autograd saved came out of {operation}; it may be older",
            ["look at that operation and the ones just before it"]
            + [_OVERFLOW] * (dtype == "float16"),
        )
    if text["kind"] == "overflow":
        advice = _OVERFLOW if dtype == "float16" else "look at the size of its inputs and weights"
        return Diagnosis(f"{operation} overflowed {dtype}", [advice])
    return Diagnosis(
        f"{operation} made the first NaN or inf",
        ["look there for a division by 0, the log or root of 0 or less, or 0 times inf"],
    )


def _backward(text: dict[str, str]) -> Diagnosis:
    known = (each for names, each in _BACKWARD_ADVICE.items() if text.get("operation") in names)
    return Diagnosis(
        f"the loss is finite, but the backward of {_operation(text)} made NaN or inf from a "
        "finite gradient",
        [next(known, "look for inputs at which its derivative is not finite")],
    )


def _unknown(record: Record) -> Diagnosis:
    closer = "run with no torch.compile and no activation checkpointing"
    if record.get("cause") == Cause.NAN_LOSS:
        waits = "run with --policy assert, which examines the step before its backward pass"
        return Diagnosis("where the loss stopped being finite was not seen", [waits, closer])
    sentence = "the loss is finite"
    if type(count := record.get("broken_gradients")) is int:
        sentence += f", but the gradient of {counted(count, 'parameter')} is not"
    if record.get("last_gradient"):
        sentence += f"; the last of them is {printable(record['last_gradient'])}"
    if record.get("is_scaled"):
        sentence += "; the GradScaler has lowered its scale below 0.001 to no effect"
    return Diagnosis(
        sentence, ["run this step under torch.autograd.detect_anomaly(), with no torch.compile"]
    )
