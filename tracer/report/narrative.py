"""One incident in words: its headline, its chain of hops, and how it ended. All safe to print."""

from collections.abc import Iterable

from tokensan.tracer.places import defect_of
from tokensan.tracer.policies import Policy
from tokensan.tracer.read.history import Stop
from tokensan.tracer.read.incidents import Incident, is_out_of_range
from tokensan.tracer.records import OF_LOGITS, Action, Cause, Event, Outcome, Record
from tokensan.tracer.report import training
from tokensan.tracer.report.facts import Facts
from tokensan.tracer.text import counted, printable

_MAX_CHAIN_LINES = 12
_SAME_HOP = ("event", "step", "position", "value", "model_role", "action")
_WRITES = (Event.ROTATION, Event.ASYNC_OUTPUT, Event.ASYNC_DRAFTS, Event.MODEL_INPUTS)
_BROUGHT = (Event.PARAMETERS, Event.PROMPT, Event.PENALTIES)
_ALWAYS_THE_DRAFTERS = (Event.NEXT_TOKEN, Event.ROTATION, Event.DRAFT_OUTPUT, Event.ASYNC_DRAFTS)
_CONTAINED = (Outcome.REQUEST_FAILED, Outcome.CONTINUED, Outcome.RECOVERED)
_OF_A_NAN = (Cause.NAN_LOGITS, Cause.PARAMETER_OVERFLOW)
_LOGITS_ROWS = {"-inf": "all -inf", "inf": "+inf", "nan": "NaN"}
_ACTIONS: dict[str | None, str] = {
    Action.CLAMPED: "clamped",
    Action.DROPPED: "row cut here",
    Action.SUBSTITUTED: "made safe",
    Action.FAILED: "stopped here",
    Action.RAISED: "stopped here",
}
_OUTCOMES: dict[str, tuple[str, str]] = {  # for a request, and for a call
    Outcome.REQUEST_FAILED: ("only this request failed", "the call failed"),
    Outcome.CONTINUED: ("the request went on, with no delivered token affected", "made safe"),
    Outcome.RECOVERED: ("the request was computed again from its valid tokens, and went on",) * 2,
    Outcome.CLAMPED: (
        "the request went on with a substitute, so its text may be wrong",
        "the id was clamped, so the result may be wrong",
    ),
    Outcome.OBSERVED: ("the request went on unrepaired", "the id was passed on unrepaired"),
    Outcome.RAISED: ("InvalidTokenError was raised",) * 2,
    Outcome.PAST_END: ("the request had already ended, so no harm was done", "no harm was done"),
    Outcome.RECOMPUTED: ("it had read another request's faulty KV, and was computed again",) * 2,
    Outcome.ENGINE_STOPPED: ("the engine stopped",) * 2,
    Outcome.UNKNOWN: ("not recorded",) * 2,
}
_OF_A_SHARED_FAULT: dict[str, tuple[str, str]] = {  # other requests may have met it too
    Outcome.REQUEST_FAILED: ("the request failed", "the call failed"),
    Outcome.OBSERVED: (
        "the request went on unrepaired",
        "it was recorded; a request that fails for it is an incident of its own",
    ),
}
_STOP_REASONS: dict[str | None, str] = {
    "invalid_id": "after an invalid id",
    "index_error": "on an index error that no probe explained",
    "nan": "on NaN logits, as VLLM_RAISE_ON_LOGIT_NANS asks",
    "assert": "with InvalidTokenError",
    "breaker": "by the breaker, after sustained NaN logits",
    "strict": "by strict mode",
}


def subject(incident: Incident, *, to_share: bool = False) -> str:
    if training.is_training(incident):
        return training.subject(incident)
    if incident.request_id is not None:
        return "a request" if to_share else f"request {printable(incident.request_id)}"
    if incident.origin == Event.CRASH:
        return "the program" if incident.first.get("in_program") else "the engine"
    if incident.origin == Event.WEIGHT:
        return "the model"
    if incident.first.get("padding"):
        return "batch padding"
    facts = Facts(incident)
    module = facts.module
    if incident.origin in (Event.INDEX, Event.DECODE, Event.LOGITS):
        module = facts.text("site") or facts.text("function")
    return f"call to {module}" if module else "a call"


def what_happened(incident: Incident) -> str:
    if training.is_training(incident):
        return training.what_happened(incident)
    facts = Facts(incident)
    if not incident.hops:
        return "a fault whose hops are not in this trace"
    if incident.cause == Cause.BROKEN_WEIGHT:
        return f"a weight {defect_of(incident.detail('weight') or {})}"
    if incident.cause == Cause.KV_MISMATCH:
        if (incident.detail("kv_mismatch") or {}).get("unchecked"):
            return "it may have shared another request's wrong KV"
        return "its KV cache is not what its tokens give"
    if facts.is_crash:
        ended = "it" if incident.first.get("in_program") else "a step"
        return f"an index error ended {ended}, and no probe saw a bad id"
    if incident.origin == Event.HIDDEN_STATES:
        return "a NaN reached none of its tokens, and its KV blocks were marked to be zeroed"
    if incident.first.get("site") == Event.RESULT:
        return "its embedding, score or prompt logprobs were not finite"
    if incident.origin == Event.LOGITS and "site" in incident.first:
        if incident.cause in _OF_A_NAN:
            return f"the logits held {facts.not_a_number}, so no token can be sampled"
        return "no token can be sampled from a broken logits row"
    if incident.cause in _OF_A_NAN:  # a bad id, if there is one, only follows from it
        return f"the logits held {facts.not_a_number}"
    if facts.value is None:
        # A log has the cause and not the row's own record.
        if facts.hop(Event.LOGITS) or incident.cause in OF_LOGITS:
            return "a token was sampled from a broken logits row"
        return "a probe reported a fault and no id"
    value = printable(facts.value)
    if not facts.is_out_of_range:
        return f"token id {value} is in range, but was flagged"
    span = "" if facts.bound is None else f" [0, {printable(facts.bound)})"
    if incident.cause == Cause.POSITION_OVERFLOW:
        return f"position {value} is outside the position table{span}"
    if incident.cause == Cause.BEYOND_TOKENIZER:
        return f"token id {value} is outside the tokenizer{span}"
    noun = {"label": "label", "other": "index"}.get(incident.first.get("index") or "", "id")
    if incident.origin == Event.INDEX:
        return f"{noun} {value} is outside{span}"
    if facts.is_call and incident.origin == Event.EMBEDDING:
        return f"{noun} {value} is outside the embedding table{span}"
    whose = "drafter's " if incident.cause == Cause.DRAFT_VOCAB_MISMATCH else ""
    return f"token id {value} is outside the {whose}vocabulary{span}"


def chain(incident: Incident) -> list[tuple[str, str]]:
    """Return a label and a line for each hop. Ranks that report the same hop share one."""
    same: dict[tuple[object, ...], list[Record]] = {}
    for hop in incident.hops:
        same.setdefault(tuple(map(hop.get, _SAME_HOP)), []).append(hop)
    reports = list(same.values())
    several_ranks = len({hop.get("rank") for hop in incident.hops} - {None}) > 1
    rows = [
        (label, *_cells(hops, several_ranks))
        for label, hops in zip(_labels(incident, reports), reports, strict=True)
    ]
    hidden = max(0, len(rows) - _MAX_CHAIN_LINES)
    if len(rows) > _MAX_CHAIN_LINES:
        rows = rows[: _MAX_CHAIN_LINES - 2] + rows[-2:]
    steps, sites = (max((len(row[column]) for row in rows), default=0) for column in (1, 2))
    lines = [
        (label, f"{step:{steps}}  {site:{sites}}  {rest}"[0 if steps else 2 :].rstrip())
        for label, step, site, rest in rows
    ]
    if hidden:
        lines.insert(-2, ("...", f"{counted(hidden, 'more hop')}, which --json lists"))
    return lines


def _labels(incident: Incident, reports: list[list[Record]]) -> Iterable[str]:
    born, last_value = False, None
    for hops in reports:
        event, value = hops[0]["event"], hops[0].get("value")
        is_origin = any(hop is incident.first for hop in hops)
        if event in (Event.EMBEDDING, Event.INDEX, Event.DECODE):
            yield "used"
        elif event == Event.CRASH:
            yield "failed"
        elif event in (Event.WEIGHT, Event.KV_MISMATCH):
            yield "found"
        elif event in _BROUGHT:
            yield "seen"
        elif is_origin:
            # An id first met among a model's inputs was born somewhere no probe sits.
            yield "seen" if event == Event.MODEL_INPUTS or incident.request_id is None else "born"
        elif event == Event.LOGITS:
            yield "logits"
        elif event in (Event.SAMPLER_OUTPUT, Event.RECOVERED):
            yield "sampled"
        elif born and value != last_value:
            yield "became"
        else:
            yield "written" if event in _WRITES else "passed"
        born, last_value = born or is_origin, value


def _cells(hops: list[Record], several_ranks: bool) -> tuple[str, str, str]:
    hop = hops[0]
    remarks = []
    if hop["event"] == Event.LOGITS:
        value = _LOGITS_ROWS.get(hop.get("logits_max") or "", "broken")
    elif hop["event"] == Event.WEIGHT:
        value = printable((hop.get("weight") or {}).get("parameter") or "")
    elif hop["event"] == Event.KV_MISMATCH:
        value = printable((hop.get("kv_mismatch") or {}).get("kind") or "")
    elif hop["event"] == Event.CRASH:
        value = printable(": ".join(filter(None, (hop.get("error"), hop.get("wording")))))
    else:
        unnamed = "another bad id" if hop.get("withheld") else "a valid id"
        value = printable(hop["value"]) if is_out_of_range(hop) else unnamed
        if (hop.get("bad_count") or 0) > 1:
            remarks.append(_all_bad_ids(hop))
        if hop.get("model_role") == "drafter" and hop["event"] not in _ALWAYS_THE_DRAFTERS:
            remarks.append("drafter")
        if hop.get("suspects"):
            remarks.append(f"in one of {printable(hop['suspects'])} requests, which is not known")
        if hop.get("slot") in ("prompt", "draft"):
            remarks.append(f"in {'the prompt' if hop['slot'] == 'prompt' else 'a draft slot'}")
        if hop.get("replacement") is not None:
            remarks.append(f"clamped to {printable(hop['replacement'])}")
        elif hop.get("action") in _ACTIONS:
            remarks.append(_ACTIONS[hop["action"]])
    ranks = sorted({each["rank"] for each in hops if each.get("rank") is not None})
    if several_ranks and ranks:
        remarks.append(_ranks(ranks))
    step = "" if hop.get("step") is None else f"step {printable(hop['step'])}"
    return step, printable(hop["event"]), f"{value}  ({'; '.join(remarks)})" if remarks else value


def _all_bad_ids(hop: Record) -> str:
    ends = " and ".join(map(printable, (hop.get("bad_range") or ())[:2]))
    return f"first of {hop['bad_count']:,} bad ids" + (f" between {ends}" if ends else "")


def _ranks(ranks: list[int]) -> str:
    if len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1:
        return printable(f"ranks {ranks[0]}-{ranks[-1]}")
    return printable(f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}")


def ending(incident: Incident) -> str:
    if training.is_training(incident):
        return training.ending(incident)
    facts = Facts(incident)
    sentences = _OUTCOMES.get(incident.outcome)
    sentence = sentences[facts.is_call] if sentences else printable(incident.outcome)
    if facts.is_shared and incident.outcome in _OF_A_SHARED_FAULT:
        sentence = _OF_A_SHARED_FAULT[incident.outcome][facts.is_call]
    if incident.outcome == Outcome.REQUEST_FAILED and incident.first.get("suspects"):
        sentence = "every request of the step failed"
    elif incident.outcome == Outcome.REQUEST_FAILED and incident.was_retried:
        sentence += ", after a second try"
    if facts.is_call and facts.first.get("error") and not incident.stop:
        sentence = f"{facts.text('error')} was raised"
    stop = incident.stop
    if stop and stop.reason != "invalid_id":
        sentence = f"the engine stopped {_STOP_REASONS.get(stop.reason, '')}".rstrip()
    policy = incident.first.get("policy")
    if policy:
        sentence += f" (policy {printable(policy)})"
    contained = incident.is_notice or incident.outcome in _CONTAINED
    drop_differs = policy in (Policy.TRACE, Policy.ASSERT, Policy.CLAMP) and not contained
    is_the_cause = stop is None or stop.reason in ("invalid_id", "nan", "assert")
    if drop_differs and is_the_cause and incident.hops and not (facts.is_call or facts.is_shared):
        goes_on = facts.is_only_a_draft or facts.is_later_in_row or facts.is_only_a_penalty
        sentence += "; with policy drop "
        sentence += "the request goes on" if goes_on else "only this request fails"
    elif drop_differs and incident.cause == Cause.KV_MISMATCH:
        sentence += "; with policy drop its blocks are evicted, and it fails or is computed again"
    return sentence


def describe_stop(stop: Stop) -> str:
    error = f" ({printable(stop.error)})" if stop.error and stop.reason != "assert" else ""
    return f"the engine stopped {_STOP_REASONS.get(stop.reason, '')}".rstrip() + error


def whereabouts(incident: Incident) -> str:
    """Return when and where, for finding the incident in the server's own log."""
    first = incident.first
    parts = [first.get("time")]
    parts += [f"{name} {first[name]}" for name in ("host", "pid") if first.get(name) is not None]
    return ", ".join(printable(part) for part in parts if part)
