"""Puts each cause into words, with what to try next. Nothing is claimed beyond the records."""

from collections.abc import Callable

from tokensan.tracer.parameters import extreme_parameters
from tokensan.tracer.read.incidents import Incident
from tokensan.tracer.records import Cause, Event
from tokensan.tracer.report.facts import Diagnosis, Facts
from tokensan.tracer.report.kv_mismatch import diagnose_mismatch
from tokensan.tracer.report.nan_origin import diagnose_origin, steps_without_an_origin
from tokensan.tracer.report.program_diagnosis import diagnose_index, diagnose_row
from tokensan.tracer.report.training import diagnose_training, is_training
from tokensan.tracer.report.weights import diagnose_weight
from tokensan.tracer.text import printable

_OF_THE_DEVICE = ("device-side assert", "illegal memory access", "illegal address")
_NO_LOOKUP = {Event.PROMPT: "prompt_logprobs", Event.PENALTIES: "penalties"}


def diagnose(incident: Incident) -> Diagnosis:
    """Return the incident's cause in words and what to try, safe to print."""
    facts = Facts(incident)
    if is_training(incident):
        return diagnose_training(incident)
    if facts.is_crash:
        return _crash(facts)
    if facts.witness.get("prompt_embeds") is True:
        return _stale_prompt(facts)
    if incident.detail("weight"):  # it was seen in the parameter itself, so it explains a NaN too
        return diagnose_weight(facts)
    if origin := incident.detail("nan_origin"):
        return diagnose_origin(facts, origin)
    if facts.is_call and facts.first["event"] == Event.LOGITS and "site" in facts.first:
        return diagnose_row(facts)
    if facts.is_call and facts.first.get("length"):
        return diagnose_index(facts)
    if facts.is_call and incident.hops and incident.cause in (Cause.CALLER_SUPPLIED, Cause.UNKNOWN):
        return diagnose_index(facts)
    return _BY_CAUSE.get(incident.cause, _named_elsewhere)(facts)


def describe_cause(incident: Incident) -> str:
    return diagnose(incident).sentence


def advice(incident: Incident) -> list[str]:
    return diagnose(incident).advice


def _crash(facts: Facts) -> Diagnosis:
    if facts.first.get("in_program"):
        is_on_a_gpu = facts.first.get("wording") in _OF_THE_DEVICE
        if is_on_a_gpu and facts.setup.is_on("check_indices"):
            return Diagnosis(
                "the index was not seen, though indices were being checked",
                ["if the call is compiled, run it with no torch.compile, which hides its indices"],
            )
        return Diagnosis(
            "the index was not seen: "
            + (
                "only embeddings and losses are checked on a GPU by default"
                if is_on_a_gpu
                else "the call is compiled, or its index came from the program's own code"
            ),
            [
                "run again with TOKENSAN_CHECK_INDICES=1 and no torch.compile: that checks every "
                "gather, scatter and index before its kernel runs"
                if is_on_a_gpu
                else "run with no torch.compile, and give the index a variable on a line of its own"
            ],
        )
    steps = []
    blocking = None if facts.setup.is_on("launch_blocking") else "CUDA_LAUNCH_BLOCKING=1"
    flags = " and ".join(filter(None, (blocking, facts.setup.eager_flag)))
    if flags and facts.first.get("wording") in _OF_THE_DEVICE:
        steps.append(
            f"run with {flags}: a GPU reports an error at some "
            "later call, so the line above need not be the one at fault"
        )
    if facts.first.get("request_ids"):
        steps.append("send those requests again one by one; the trace cannot tell which, if any")
    steps.append("report it with `explain --markdown`")
    return Diagnosis("the index need not be a token id, or it was used where no probe sits", steps)


def _stale_prompt(facts: Facts) -> Diagnosis:
    return Diagnosis(
        "a prompt of embeddings has no ids, so the penalties read what was left in its row",
        ["keep penalties off a server that takes prompt_embeds: valid leftovers are penalised too"],
    )


def _all_masked(facts: Facts) -> Diagnosis:
    sentence = f"every logit was masked{facts.at_position}"
    masks = facts.masks
    if not masks:
        known = facts.incident.request is not None
        return Diagnosis(
            sentence + (", though the request has no constraint" if known else ""),
            ["look at the server's logits processors, and at the model's own output for this row"]
            if known
            else ["read the trace folder, which lists the request's constraints; a log does not"],
        )
    *others, last = masks
    listed = f"{', '.join(others)} with {last}" if others else last
    if others and last.startswith("min_tokens="):
        end = "a stop token" if "stop_token_ids" in facts.constraints else "the end of the text"
        step = (
            f"lower or remove min_tokens: it forbids {end}, which may be the only "
            f"token that {' and '.join(others)} still allow{'s' * (len(others) == 1)}"
        )
    elif others:
        step = f"relax one of {' and '.join(masks)}: together they can leave no token to sample"
    else:
        step = f"check that {last} leaves at least one token to sample"
    return Diagnosis(f"{sentence} ({listed})", [step])


def _nan_logits(facts: Facts) -> Diagnosis:
    held = f"{facts.what_was_broken} held {facts.not_a_number}{facts.at_position}"
    return Diagnosis(held, steps_without_an_origin(facts))


def _parameter_overflow(facts: Facts) -> Diagnosis:
    names = extreme_parameters(facts.parameters)
    given = " and ".join(printable(f"{name}={facts.parameters[name]}") for name in names)
    culprit = given or "an extreme sampling parameter"
    return Diagnosis(
        f"the logits held NaN or +inf{facts.at_position}, which {culprit} can cause",
        ["send the request with an ordinary value; only if it fails again is the server at fault"],
    )


def _sampler_out_of_range(facts: Facts) -> Diagnosis:
    steps = ["the sampling kernel is at fault, not the model: report it with `explain --markdown`"]
    top_p = facts.number("top_p")
    if top_p is not None and top_p < 1:
        steps.append(
            f"send the request without top_p={printable(top_p)}: rounding can leave the running "
            "sum of probabilities short of its threshold, so that the search runs off the end"
        )
    elif facts.number("temperature"):
        steps.append("send the request with temperature=0, to tell random sampling from argmax")
    what = "no token" if facts.value == -1 else "this id"
    return Diagnosis(f"the sampler returned {what} from healthy logits{facts.at_position}", steps)


def _placeholder_leak(facts: Facts) -> Diagnosis:
    flag = facts.setup.sync_flag
    no_async = (f"run with {flag}; if that ends it, " if flag else "") + (
        "look at requests that were preempted or skipped a step, whose placeholders are the ones "
        "left unfilled"
    )
    if facts.witness["event"] == Event.NEXT_TOKEN:
        return Diagnosis(
            "the next token was read from a placeholder, not from a sampled token",
            ["check that the length used to read it counts no token still in flight", no_async],
        )
    if facts.is_only_a_draft:
        return Diagnosis(
            f"a draft slot still held its placeholder{facts.at_position}",
            ["if -1 is meant as no draft, replace it in the model's inputs only", no_async],
        )
    return Diagnosis(
        f"the placeholder for a token in flight was never filled{facts.at_position}", [no_async]
    )


def _position_overflow(facts: Facts) -> Diagnosis:
    rows = "" if facts.bound is None else f" of {printable(facts.bound)} rows"
    if "token_type" in (facts.module or ""):
        return Diagnosis(
            f"a segment number was looked up in a token type table{rows}; this is no token id",
            ["pass no token_type_ids, or only those below the model's type_vocab_size"],
        )
    if facts.value is not None and facts.value < 0:
        return Diagnosis(
            f"a negative position was looked up in a position table{rows}",
            ["check how position ids are computed for padding: a mask's cumsum - 1 gives -1"],
        )
    limit = "the table" if facts.bound is None else f"{printable(facts.bound)} positions"
    step = (
        f"keep the input and the new tokens within {limit}: truncate, or lower max_new_tokens"
        if facts.is_call
        else f"set --max-model-len so that requests, and their drafts, stay within {limit}"
    )
    return Diagnosis(f"the sequence ran past a position table{rows}; this is no token id", [step])


def _padded_vocab(facts: Facts) -> Diagnosis:
    steps = ["cut or mask the logits at the vocabulary's size before sampling, in the drafter too"]
    if facts.witness["event"] in (Event.RECOVERED, Event.SAMPLER_OUTPUT):
        return Diagnosis("the logits are wider than the vocabulary, and their padding won", steps)
    stored = facts.witness.get("stored_rows")
    table = f"the {printable(stored)} stored rows" if isinstance(stored, int) else "the stored rows"
    return Diagnosis(
        f"the id is in the padding of {table}, so using it yields junk and no crash", steps
    )


def _beyond_tokenizer(facts: Facts) -> Diagnosis:
    return Diagnosis(
        "the model has a row for this id, but the tokenizer has no text for it",
        ["check that the tokenizer is this model's; if so, top_p or top_k keeps such ids out"],
    )


def _draft_vocab_mismatch(facts: Facts) -> Diagnosis:
    rows = "" if facts.bound is None else f" of {printable(facts.bound)} rows"
    return Diagnosis(
        f"an id that is valid for the target model reached the drafter's smaller table{rows}",
        ["use a drafter with the target's vocabulary, or map ids between the two before it runs"],
    )


def _multimodal_marker(facts: Facts) -> Diagnosis:
    if reader := _NO_LOOKUP.get(facts.witness["event"]):
        return Diagnosis(
            f"an id from a multimodal prompt, likely a marker, reached {reader}, "
            "and has no logit there",
            [f"send multimodal requests without {reader}"],
        )
    reader = "the drafter" if facts.is_only_a_draft else "a lookup"
    return Diagnosis(
        f"an id from a multimodal prompt, likely a marker, reached {reader} as if it were text",
        ["apply the multimodal mask at that lookup, and leave the markers in the history"]
        + ["serve multimodal requests without speculation"] * facts.is_only_a_draft,
    )


def _garbage_value(facts: Facts) -> Diagnosis:
    eager = f"with {flag}, or " if (flag := facts.setup.eager_flag) else ""
    return Diagnosis(
        "the value is far from any token id, as unwritten, freed or overwritten memory would be",
        [
            "look for a buffer from torch.empty that is read past what was written, or one that "
            "another stream or a CUDA graph reuses",
            f"run {eager}under compute-sanitizer --tool initcheck",
        ],
    )


def _integer_wrap(facts: Facts) -> Diagnosis:
    return Diagnosis(
        "the value is off by a multiple of 2^32, and would pass for a valid id in 32 bits",
        [
            "look for an int32 written into an int64 buffer, an offset computed in int32, or a "
            "key that packs a score above the id"
        ],
    )


def _caller_supplied(facts: Facts) -> Diagnosis:
    if facts.witness["event"] == Event.PARAMETERS:
        name = printable(facts.witness.get("supplied_as") or "sampling parameters")
        return Diagnosis(
            f"the id came in {name}, and the model has no logit for it",
            [f"take it out of {name}; a tokenizer can have more ids than its model"],
        )
    step = (
        "look for a negative pad id in the client or the model's configuration"
        if facts.value is not None and facts.value < 0
        else "check that the client's tokenizer, added tokens included, is this model's"
    )
    return Diagnosis("the id came with the request or the configuration, not from sampling", [step])


def _unknown(facts: Facts) -> Diagnosis:
    if not facts.incident.hops:
        return Diagnosis("not recorded", ["read the whole trace folder, rotated files included"])
    if facts.incident.origin in (Event.RECOVERED, Event.SAMPLER_OUTPUT):
        return Diagnosis(
            f"the sampler returned this id{facts.at_position}; its logits were not seen",
            ["run `tokensan doctor` to see whether the probe of the logits is missing"]
            if facts.setup.is_on("logits")
            else ["run with TOKENSAN_LOGITS=1, to tell broken logits from a faulty sampler"],
        )
    if facts.incident.origin in (Event.DRAFT_OUTPUT, Event.ASYNC_DRAFTS):
        return Diagnosis(
            "the id stood among the drafts; the drafter's logits are not checked",
            ["compare the drafter's vocabulary with the target's, and look for NaN in its logits"],
        )
    return Diagnosis(
        f"the id{facts.at_position} was already bad when a probe first saw it",
        [
            "run `tokensan doctor` to see whether an earlier probe is missing",
            "check the tensor earlier, at a site of your own, with the hook API",
        ],
    )


def _named_elsewhere(facts: Facts) -> Diagnosis:
    """Describe a cause from the hook API or a later release."""
    return Diagnosis("as named by the probe that saw it", [])


_BY_CAUSE: dict[str, Callable[[Facts], Diagnosis]] = {
    Cause.ALL_MASKED_LOGITS: _all_masked,
    Cause.NAN_LOGITS: _nan_logits,
    Cause.PARAMETER_OVERFLOW: _parameter_overflow,
    Cause.SAMPLER_OUT_OF_RANGE: _sampler_out_of_range,
    Cause.PLACEHOLDER_LEAK: _placeholder_leak,
    Cause.POSITION_OVERFLOW: _position_overflow,
    Cause.PADDED_VOCAB: _padded_vocab,
    Cause.BEYOND_TOKENIZER: _beyond_tokenizer,
    Cause.DRAFT_VOCAB_MISMATCH: _draft_vocab_mismatch,
    Cause.MULTIMODAL_MARKER: _multimodal_marker,
    Cause.GARBAGE_VALUE: _garbage_value,
    Cause.INTEGER_WRAP: _integer_wrap,
    Cause.CALLER_SUPPLIED: _caller_supplied,
    Cause.BROKEN_WEIGHT: diagnose_weight,
    Cause.KV_MISMATCH: diagnose_mismatch,
    Cause.UNKNOWN: _unknown,
}
