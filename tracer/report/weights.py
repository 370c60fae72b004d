"""Says what a broken weight means, and what to try."""

from tokensan.tracer.places import describe_weight
from tokensan.tracer.records import Record
from tokensan.tracer.report.facts import Diagnosis, Facts

_BY_OCCASION = {
    "reload": "look at what the update sent: a trainer that diverged, or a transfer cut short",
    "wake_up": "load the weights again, and look at how they are kept while the engine sleeps",
}


def diagnose_weight(facts: Facts) -> Diagnosis:
    weight = facts.incident.detail("weight") or {}
    sentence = describe_weight(weight)
    if weight.get("affects_everyone"):
        sentence += ". Every request passes it, so this is not the requests' fault"
    if (weight.get("defect"), weight.get("after")) == ("all_zero", "wake_up"):
        step = (
            "load the weights again before sending requests: waking up does not bring back "
            "weights that the sleep discarded, as vLLM's sleep level 2 does"
        )
        return Diagnosis(sentence, [step])
    return Diagnosis(sentence, [step_for_a_weight(weight)])


def step_for_a_weight(found: Record) -> str:
    """Return where to look for the source of a `weight`, or of a `nan_origin` that is one."""
    if found.get("adapter") is not None:
        return (
            "look at the LoRA adapter's file or training: the base model does not use this weight"
        )
    return _BY_OCCASION.get(
        str(found.get("after")),
        "look at the checkpoint, its conversion or its training: no input can repair this",
    )
