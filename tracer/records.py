"""The trace's vocabulary: what a record holds, and the names that its fields take."""

import re
from enum import Enum
from typing import Any

FORMAT_VERSION = 1
TRACE_FILE_NAME = "recovered_chain_trace.jsonl"
DELETED_FILE_NAME = "recovered_chain_trace.deleted.jsonl"
# A W3C trace context. Later versions may add a short tail.
TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}(-[!-~]{0,64})?"
)

Record = dict[str, Any]

# Present in every record, null where unknown. An event's own fields follow them.
COMMON_FIELDS = (
    "v",
    "time",  # ISO 8601 in UTC, with microseconds
    "event",
    "severity",
    "run_id",
    "request_id",  # as the client sees it
    "engine_request_id",
    "step",
    "position",  # in the request's output; for a call with no adapter, in the flattened tensor
    "value",  # the bad id; null for a valid id that came from a broken logits row
    "bound",
    "cause",
    "policy",
    "action",
    "host",
    "pid",
    "rank",
    "stack",  # "file:line in function" strings, innermost last
)


class Name(str, Enum):
    """A string constant that formats as its value on every Python version."""

    def __str__(self) -> str:
        return str(self.value)


class Severity(Name):
    FAULT = "fault"
    NOTICE = "notice"


class Event(Name):
    """Sites added through the hook API bring further names.

    A hop is any fault record that is not in `ABOUT_A_REQUEST` or `ABOUT_THE_RUN`. Every hop also
    has `function` (where the probe sits), `model_role` ("target", "drafter" or null) and
    `call_id` (set where no request owns the ids: one call is then one incident).
    """

    # Hops, in the order in which an id passes them.
    PARAMETERS = "request_parameters"  # input_ids, supplied_as: the parameter's name
    PROMPT = "request_prompt"  # input_ids
    PENALTIES = "penalty_prompt_ids"  # input_ids, prompt_embeds
    LOGITS = "logits_row_broken"  # logits_max: "nan", "inf" or "-inf"
    # Only ever a notice: a NaN that reached no token, in a request whose blocks were then zeroed.
    HIDDEN_STATES = "hidden_states_broken"
    RECOVERED = "sample_recovered_tokens_return"
    SAMPLER_OUTPUT = "sampler_output"  # sampled_token_ids, vocab_size
    STEP_OUTPUT = "model_runner_output"  # sampled_token_ids, vocab_size; on the host
    RESULT = "request_result"  # only a `site`: an embedding, a score or prompt logprobs
    NEXT_TOKEN = "prepare_next_token_ids_padded"
    ROTATION = "set_inputs_first_pass"
    DRAFT_OUTPUT = "draft_output"  # draft_token_ids, vocab_size
    ASYNC_OUTPUT = "update_async_output_token_ids"
    ASYNC_DRAFTS = "update_async_spec_token_ids"
    MODEL_INPUTS = "model_inputs"  # input_ids, slot: "prompt", "sampled" or "draft"
    EMBEDDING = "embed_input_ids_out_of_range"  # also module (its name or class), caller
    INDEX = "index_out_of_range"  # in a program, at a loss, gather, scatter or the like
    DECODE = "tokenizer_decode"
    # weight: parameter, checkpoint_name, layer, expert, adapter, defect, count, after,
    # affects_everyone. It has a `call_id`, or else names a request that was failed for it.
    WEIGHT = "weight_broken"
    # kv_mismatch: position, length, layer, error, block, source, kind, owner, unchecked
    KV_MISMATCH = "kv_mismatch"
    TRAINING = "training_step_broken"  # nan_origin, sample, spread_at; `step` counts from 1
    # An index error that no probe explained: error (the exception's type), wording, request_ids.
    CRASH = "engine_crash"

    # model, endpoint, parameters (numbers and booleans), constraints (names), lora, prompt_length,
    # traceparent; with TOKENSAN_RECORD_IDS also prompt_token_ids and constraint_values.
    REQUEST = "faulty_request"
    NAN_ORIGIN = "nan_origin"  # nan_origin, first_layer: of the pipeline stage that looked
    RETRY = "request_retried"  # it is being computed again, after a NaN
    OUTCOME = "request_outcome"  # outcome; written once, when the request ends

    RUN_START = "run_start"  # versions, program, settings
    SERVER = "server_facts"  # server (see `write.server_facts.ServerFacts`), settings
    # adapter, mode ("guard" or "observe"), attached (names), missing (name to reason),
    # unguarded (sentences), versions, untested (engines and their versions), model
    PROBES = "probes_attached"
    HEALTH = "server_health"  # healthy: whether /health answers 200 from now on
    AUDITS = "kv_audits"  # passed, skipped, largest_error: since the last such record
    POLICY_SWITCH = "policy_switch"  # previous
    PROBE_ERROR = "probe_error"  # probe, error (the exception's type)
    # site, site_severity, count: records counted and not written; calls: the incidents among them
    REPEATS = "repeats_counted"
    # reason ("invalid_id", "index_error", "nan", "assert", "breaker" or "strict"), error.
    # Makes `run` exit 70, not 0.
    ENGINE_STOPPED = "engine_stopped"
    RUN_END = "run_end"  # exit_status, which only a supervisor knows
    DELETED = "records_deleted"  # count, incidents, causes: all that rotation has deleted


# The field in which a hop shows the ids around the bad one, where that is not `input_ids`.
IDS_FIELD: dict[str, str] = {
    Event.RECOVERED: "recovered_token_ids",
    Event.SAMPLER_OUTPUT: "sampled_token_ids",
    Event.STEP_OUTPUT: "sampled_token_ids",
    Event.NEXT_TOKEN: "next_token_ids",
    Event.ROTATION: "input_ids_after",
    Event.DRAFT_OUTPUT: "draft_token_ids",
    Event.ASYNC_OUTPUT: "sampled_token_ids",
    Event.ASYNC_DRAFTS: "draft_token_ids",
}
ABOUT_A_REQUEST = frozenset({Event.REQUEST, Event.NAN_ORIGIN, Event.RETRY, Event.OUTCOME})
ABOUT_THE_RUN = frozenset(
    {
        Event.RUN_START,
        Event.SERVER,
        Event.PROBES,
        Event.HEALTH,
        Event.AUDITS,
        Event.POLICY_SWITCH,
        Event.PROBE_ERROR,
        Event.REPEATS,
        Event.ENGINE_STOPPED,
        Event.RUN_END,
        Event.DELETED,
    }
)


class Cause(Name):
    ALL_MASKED_LOGITS = "all_masked_logits"
    NAN_LOGITS = "nan_logits"  # a NaN or +inf logit
    PARAMETER_OVERFLOW = "parameter_overflow"  # the same, where the request's own numbers can do it
    SAMPLER_OUT_OF_RANGE = "sampler_out_of_range"  # a bad id from a row seen to be healthy
    PLACEHOLDER_LEAK = "placeholder_leak"
    POSITION_OVERFLOW = "position_overflow"
    PADDED_VOCAB = "padded_vocab"  # past the vocabulary, inside the table's stored rows
    BEYOND_TOKENIZER = "beyond_tokenizer"  # in the vocabulary but with no text: a notice
    DRAFT_VOCAB_MISMATCH = "draft_vocab_mismatch"
    MULTIMODAL_MARKER = "multimodal_marker"
    GARBAGE_VALUE = "garbage_value"
    INTEGER_WRAP = "integer_wrap"  # would read as a valid id once narrowed to 32 bits
    NAN_LOSS = "nan_loss"  # in training: NaN or inf
    NAN_GRADIENT = "nan_gradient"  # the same, under a finite loss
    CALLER_SUPPLIED = "caller_supplied"
    BROKEN_WEIGHT = "broken_weight"  # not finite, or all zero where the model needs it
    KV_MISMATCH = "kv_mismatch"  # a request's KV is not what its tokens give
    UNKNOWN = "unknown"


OF_LOGITS = (Cause.ALL_MASKED_LOGITS, Cause.NAN_LOGITS, Cause.PARAMETER_OVERFLOW)


class Action(Name):
    """What the guard did at one hop."""

    OBSERVED = "observed"  # nothing was changed
    CLAMPED = "clamped"  # the record's `replacement` took the id's place
    DROPPED = "dropped"  # the row was cut here, and the request goes on from an earlier token
    SUBSTITUTED = "substituted"  # made safe where no delivered token depends on it
    FAILED = "failed"  # made safe, and the request is to fail
    RAISED = "raised"  # InvalidTokenError is to be raised


class Outcome(Name):
    """How an incident ended."""

    REQUEST_FAILED = "request_failed"
    CONTINUED = "continued"  # no delivered token was affected
    RECOVERED = "recovered"  # computed again after a NaN, and went on
    CLAMPED = "clamped"  # went on, and its text may be wrong
    OBSERVED = "observed"  # went on unrepaired
    RAISED = "raised"
    PAST_END = "past_end"  # the request had already ended: the incident is only a notice
    RECOMPUTED = "recomputed"  # it had only met another request's fault: a notice too
    ENGINE_STOPPED = "engine_stopped"
    UNKNOWN = "unknown"


AUDIT_RESULTS = ("passed", "skipped")  # one that fails is an incident
ONLY_A_NOTICE = (Outcome.PAST_END, Outcome.RECOMPUTED)


def is_hop(record: Record) -> bool:
    event = record["event"]
    about_more = event in ABOUT_A_REQUEST or event in ABOUT_THE_RUN
    return record["severity"] == Severity.FAULT and not about_more
