"""The kinds and the look-alikes that the built-in engine can show. Each function sets a scene."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tests.faults import mistakes, models
from tests.faults.models import ADDED_TOKENS, OVERFLOWED_TOKEN, VOCAB_SIZE
from tests.faults.score import FAILS, GOES_ON, Kind
from tests.support.engine import TRIGGER
from tokensan.engine.parts import Parts
from tokensan.kernels.sampling.torch_kernels import PLACEHOLDER
from tokensan.tracer.records import Cause, Event

GREEDY = {"prompt": "A victim speaks", "temperature": 0, "max_tokens": 12, "ignore_eos": True}
RANDOM = GREEDY | {"temperature": 1, "seed": 0, "max_tokens": 48}
FLAT = RANDOM | {"temperature": 100}  # hardly any draft is accepted
NAN_AFTER_ONE_TOKEN = RANDOM | {"allowed_token_ids": [OVERFLOWED_TOKEN]}
FEW_TOKENS = GREEDY | {"allowed_token_ids": list(range(100, 400))}
GRAMMAR = GREEDY | {"structured_outputs": {"regex": "[a-m]{40}"}}
STEP_TOKENS = 64


@dataclass
class Scene:
    victim: dict
    parts: Parts | None = None
    patches: Sequence = ()
    model: Callable = models.target
    drafter: Callable | None = models.drafter
    # For a look-alike: a hook point, and how many of them its arguments hold.
    count: dict[str, Callable] = field(default_factory=dict)


KINDS: dict[Kind, Callable[[], Scene]] = {}
LOOK_ALIKES: dict[str, Callable[[], Scene]] = {}


def kind(*fields):
    return lambda scene: KINDS.setdefault(Kind(*fields), scene)


def look_alike(name):
    return lambda scene: LOOK_ALIKES.setdefault(name, scene)


@kind(1, "Padding lane wins, masked row", Event.RECOVERED, Cause.ALL_MASKED_LOGITS, FAILS)
def padding_lane():
    return Scene(TRIGGER, mistakes.parts("recovered-tail"))


@kind(1, "Padding lane wins, NaN row", Event.RECOVERED, Cause.NAN_LOGITS, FAILS)
def padding_lane_after_nan():
    return Scene(NAN_AFTER_ONE_TOKEN, mistakes.parts("recovered-tail"))


@kind(2, "Reduction finds no winner", Event.RECOVERED, Cause.ALL_MASKED_LOGITS, FAILS)
def no_winner():
    recover = mistakes.recover_by_running_best
    return Scene(TRIGGER, mistakes.parts("recovered-tail", sample_recovered_tokens=recover))


@kind(3, "Broken row gives a legal id", Event.LOGITS, Cause.ALL_MASKED_LOGITS, FAILS)
def legal_id():
    only_stop_ids = GREEDY | {"allowed_token_ids": [3], "stop_token_ids": [3], "min_tokens": 12}
    return Scene(only_stop_ids, mistakes.blind_to_logits(), drafter=None)


@kind(4, "Placeholder never filled", Event.EMBEDDING, Cause.PLACEHOLDER_LEAK, GOES_ON)
def unfilled_placeholder():
    """A request sits a step out whenever the one in flight may be its last."""
    patches = [mistakes.promise_drafts_after_a_skipped_step(), mistakes.embed_empty_draft_slots()]
    return Scene(GREEDY, patches=patches)


@kind(5, "Optimistic length", Event.NEXT_TOKEN, Cause.PLACEHOLDER_LEAK, GOES_ON)
def optimistic_length():
    """The bystanders take ten tokens a step, so the first chunk ends two short of the prompt."""
    victim = GREEDY | {"prompt": list(range(100, 100 + STEP_TOKENS - 10 + 2))}
    return Scene(victim, mistakes.parts(backup_token=mistakes.optimistic_backup))


@kind(6, "Intended -1 draft is embedded", Event.EMBEDDING, Cause.PLACEHOLDER_LEAK, GOES_ON)
def embedded_empty_draft():
    patches = [mistakes.blank_forbidden_drafts(), mistakes.embed_empty_draft_slots()]
    return Scene(FEW_TOKENS, patches=patches)


@kind(7, "Readers disagree", Event.RECOVERED, Cause.ALL_MASKED_LOGITS, FAILS)
def readers_disagree():
    return Scene(TRIGGER, mistakes.parts("async-output"))


@kind(8, "Filtering empties the row", Event.RECOVERED, Cause.ALL_MASKED_LOGITS, FAILS)
def emptied_row():
    return Scene(TRIGGER, mistakes.padding_lane_wins(), [mistakes.wait_out_an_empty_row()])


@kind(9, "Bad id at a side consumer", Event.RECOVERED, Cause.ALL_MASKED_LOGITS, FAILS)
def side_consumer():
    return Scene(TRIGGER | {"logprobs": 1}, mistakes.padding_lane_wins())


@kind(10, "Id in a table's padding", Event.SAMPLER_OUTPUT, Cause.PADDED_VOCAB, FAILS)
def padded_table():
    rows = 1280
    patches = [mistakes.bound_ids_by(rows)]
    return Scene(FLAT, None, patches, lambda folder: models.padded(folder, rows), drafter=None)


@kind(11, "Drafter's table is smaller", Event.EMBEDDING, Cause.DRAFT_VOCAB_MISMATCH, GOES_ON)
def smaller_drafter():
    return Scene(
        GREEDY | {"prompt": [100, ADDED_TOKENS[1], 200]},
        patches=[mistakes.accept_any_drafter()],
        drafter=lambda folder: models.drafter(folder, ADDED_TOKENS.start),
    )


@kind(13, "Unwritten memory", Event.RECOVERED, Cause.GARBAGE_VALUE, GOES_ON)
def unwritten_memory():
    recover = mistakes.recover_two_drafts_a_request
    parts = mistakes.parts("async-output", sample_recovered_tokens=recover)
    return Scene(RANDOM | {"temperature": 0.3}, parts, drafter=models.target)


@kind(14, "Integer wrap", Event.RECOVERED, Cause.INTEGER_WRAP, FAILS)
def integer_wrap():
    recover = mistakes.recover_by_packed_key
    return Scene(FLAT, mistakes.parts("async-output", sample_recovered_tokens=recover))


@kind(15, "Running sum falls short", Event.RECOVERED, Cause.SAMPLER_OUT_OF_RANGE, FAILS)
def short_sum():
    recover = mistakes.recover_by_running_sum
    parts = mistakes.parts("recovered-tail", sample_recovered_tokens=recover)
    return Scene(FLAT | {"top_p": 0.95}, parts)


@kind(17, "Supplied in a prompt", Event.MODEL_INPUTS, Cause.CALLER_SUPPLIED, FAILS)
def supplied_in_a_prompt():
    return Scene(GREEDY | {"prompt": [1, VOCAB_SIZE]}, patches=[mistakes.accept_any_prompt()])


@look_alike("Trailing -1 in a sampled row")
def trailing_padding():
    return Scene(RANDOM, count={"sampled": lambda ids, batch: (ids == PLACEHOLDER).sum()})


@look_alike("A row with no token: unfinished prefill")
def unfinished_prefill():
    victim = GREEDY | {"prompt": list(range(100, 100 + 3 * STEP_TOKENS))}
    return Scene(victim, count={"sampled": lambda ids, batch: batch.discarded.sum()})


@look_alike("-1 in host history, while a step is in flight")
def placeholders_in_history():
    def count(batch):
        return sum(row.sequence.token_ids.count(PLACEHOLDER) for row in batch.rows)

    return Scene(GREEDY | {"presence_penalty": 0.5}, count={"model_inputs": count})


@look_alike("-1 drafts that only the verifier reads")
def empty_drafts():
    count = {"model_inputs": lambda batch: (batch.input_ids == PLACEHOLDER).sum()}
    return Scene(FEW_TOKENS, patches=[mistakes.blank_forbidden_drafts()], count=count)


@look_alike("Garbage in recovered candidates that go unused")
def unused_candidates():
    parts = mistakes.parts(sample_recovered_tokens=mistakes.recover_two_drafts_a_request)
    return Scene(FLAT, parts, count={"recovered": lambda ids, batch: (ids >= VOCAB_SIZE).sum()})


@look_alike("Rows with some -inf logits")
def masked_logits():
    def count(logits, last):
        return (logits.isneginf().any(dim=1) & logits.isfinite().any(dim=1)).sum()

    return Scene(GRAMMAR, count={"logits": count})


@look_alike("Broken rows after the first rejection")
def broken_rows_past_a_rejection():
    """The drafter knows no grammar, and nothing may follow a draft that violates it."""
    count = {"logits": lambda logits, last: logits.isneginf().all(dim=1).sum()}
    return Scene(GRAMMAR | {"temperature": 1, "seed": 0}, count=count)
