"""Says what an audit's `kv_mismatch` means, and what to try."""

from tokensan.tracer.places import describe_mismatch
from tokensan.tracer.report.facts import Diagnosis, Facts

_BY_KIND = {
    "foreign": "the reply may show another user's text: look for a block that was reused while "
    "something still held it or wrote to it",
    "shifted": "look at the request's block table and positions, above all after a preemption",
    "wrong_token": "look at what wrote this position's input id, and for a block of a request "
    "that differs only in this token",
    "stale_weights": "after each weight update, clear the prefix cache and every copy of it",
}
_BY_SOURCE = {
    "prefix_cache": "prefix caching",
    "offload": "KV offloading",
    "connector": "the KV connector",
}


def diagnose_mismatch(facts: Facts) -> Diagnosis:
    mismatch = facts.incident.detail("kv_mismatch") or {}
    if mismatch.get("unchecked"):
        return Diagnosis(describe_mismatch(mismatch), ["read the mismatch that came before it"])
    kind, source = str(mismatch.get("kind")), str(mismatch.get("source"))
    steps = [_BY_KIND[kind]] if kind in _BY_KIND else []
    if kind == "wrong_token" and (flag := facts.setup.sync_flag):
        steps.append(f"run with {flag}, to see whether a late write of an id does it")
    if kind != "stale_weights":
        if source in _BY_SOURCE:
            steps.append(f"run without {_BY_SOURCE[source]}, to see whether the fault lies there")
        steps.append("report it with `explain --markdown`")
    return Diagnosis(describe_mismatch(mismatch), steps)
