"""Puts a plain program's fault into words, with advice that follows from the recorded evidence."""

from tokensan.tracer.records import Cause, Event
from tokensan.tracer.report.facts import Diagnosis, Facts
from tokensan.tracer.text import printable

_IGNORE_INDEX = -100
_NO_VOCABULARY_IS_THIS_LARGE = 2**24


def diagnose_index(facts: Facts) -> Diagnosis:
    """Diagnose an index that is out of range, or a sequence that is too long."""
    return _with_whereabouts(facts, _index(facts))


def diagnose_row(facts: Facts) -> Diagnosis:
    """Diagnose a broken row of logits or probabilities, for which no origin was recorded."""
    return _with_whereabouts(facts, _row(facts))


def _with_whereabouts(facts: Facts, diagnosis: Diagnosis) -> Diagnosis:
    sentence = diagnosis.sentence
    if len(packed := facts.first.get("packed") or ()) == 3:
        sequence, sequences, token = map(printable, packed)
        sentence += (
            f"; its row packs {sequences} sequences, and it is token {token} of sequence "
            f"{sequence}, counting from 0"
        )
    if facts.text("rank"):
        sentence += f"; on rank {facts.text('rank')}"
    return diagnosis._replace(sentence=sentence)


def _index(facts: Facts) -> Diagnosis:
    value, kind = facts.value or 0, facts.first.get("index") or "token"
    if facts.first.get("length"):
        return _too_long(facts)
    if facts.first["event"] == Event.DECODE:
        return _decode(facts, value)
    if facts.first.get("logits_processor"):
        return _in_a_processor(facts, value)
    if value >= 0 and (known := _own_table(facts, value) or _known_token(facts, value)):
        return known._replace(sentence=known.sentence + _count_of_labels(facts))
    if kind == "label":
        return _label(facts, value)
    if kind == "token":
        return _token(facts, value)
    return _other(facts)


def _origin(facts: Facts, noun: str) -> str:
    if facts.incident.cause != Cause.CALLER_SUPPLIED:
        return f"the {noun} was already bad when it reached this call"
    name = facts.text("supplied_as")
    return f"the caller supplied this {noun}" + (f" as {name}" if name not in ("", "input") else "")


def _too_long(facts: Facts) -> Diagnosis:
    limit = facts.text("limit")
    return Diagnosis(
        f"the sequence has {facts.text('length')} tokens, and the model has {limit} positions",
        [
            f"truncate the input: tokenizer(..., truncation=True, max_length={limit})"
            if facts.first.get("argument")
            else f"keep the input and the new tokens within {limit}: lower max_new_tokens"
        ],
    )


def _own_table(facts: Facts, value: int) -> Diagnosis | None:
    """Diagnose an id that a tokenizer has, and that a table of the program's own has no row for."""
    size = facts.first.get("tokenizer_size")
    if not facts.first.get("own_table") or not isinstance(size, int) or value >= size:
        return None
    sizes = f"{size} ids, and {facts.module or 'the table'} has {facts.text('bound')} rows"
    step = f"give the table {size} rows: len(tokenizer) counts added tokens, unlike vocab_size"
    if facts.first.get("added_token"):
        added = f"id {value} is the added token {facts.text('added_token')}"
        return Diagnosis(f"{added}; the tokenizer has {sizes}", [step])
    return Diagnosis(
        f"{_origin(facts, 'id')}; a tokenizer in this process has {sizes}",
        [f"if the ids come from that tokenizer and the table is meant for it, {step}"],
    )


def _known_token(facts: Facts, value: int) -> Diagnosis | None:
    table = facts.module or "the model"
    rows = f"{table} has {facts.text('bound')} {'rows' if facts.module else 'ids'}"
    if facts.first.get("added_token"):
        return Diagnosis(
            f"id {value} is the added token {facts.text('added_token')}; the tokenizer has "
            f"{facts.text('tokenizer_size')} ids, and {rows}",
            ["call model.resize_token_embeddings(len(tokenizer)) after adding tokens"],
        )
    retokenize = (
        "decode the ids with their own tokenizer, and tokenize the text again for this model"
    )
    if facts.first.get("generated_by"):
        return Diagnosis(
            f"generate() of another model made this id: {facts.text('generated_by')}, with a "
            f"vocabulary of {facts.text('vocab_size')}, where {rows}",
            [f"these are two vocabularies: {retokenize}"],
        )
    if others := facts.first.get("other_vocabularies"):
        return Diagnosis(
            f"{_origin(facts, 'id')}; {rows}, and the id fits another vocabulary in this "
            f"process: {printable(', '.join(map(str, others)))}",
            [f"if the ids come from there, {retokenize}"],
        )
    if facts.first.get("tokenizer_size"):
        where = "this sample" if isinstance(facts.first.get("sample"), int) else "the data"
        return Diagnosis(
            f"{_origin(facts, 'id')}; no tokenizer in this process has it (the largest has "
            f"{facts.text('tokenizer_size')} ids)",
            [f"look at {where}: it is corrupt, or was tokenized for another model"],
        )
    return None


def _token(facts: Facts, value: int) -> Diagnosis:
    name = facts.text("supplied_as")
    if name.endswith("_token_id"):
        step = f"set {name} to an id that the table has, such as the eos token's"
    elif value < 0:
        step = (
            "look for a negative pad_token_id, or for labels with their ignore index used as "
            "input_ids: pad with a real token and hide it with the attention mask"
        )
    elif value >= _NO_VOCABULARY_IS_THIS_LARGE:
        step = "check the dtype with which the data was read, and that its buffer was written"
    else:
        step = "check that the ids, the pad, bos and eos ids too, come from this model's tokenizer"
    return Diagnosis(_origin(facts, "id"), [step])


def _label(facts: Facts, value: int) -> Diagnosis:
    size = "num_labels" if facts.first.get("num_labels") else "the number of classes"
    sentence = f"{_origin(facts, 'label')}; {size} is {facts.text('bound')}"
    count, bad = facts.first.get("label_count") or 0, facts.first.get("bad_labels") or 0
    # Labels that count from 1 never are 0, and their last class is then about as common as any.
    may_start_at_1 = (
        value == facts.bound
        and not facts.first.get("has_label_0")
        and facts.first.get("bad_labels_equal") is not False
        and 4 * bad * value >= count
    )
    ignored = facts.first.get("ignore_index")
    if value < 0 and ignored is None:
        step = f"replace {value} before this call, which ignores no label, and mask its result"
    elif value in (-1, _IGNORE_INDEX) or (value < 0 and bad != 1):
        step = f"only {printable(ignored)} is ignored: pad with it, or pass ignore_index={value}"
    elif may_start_at_1:
        step = (
            f"count the labels from 0 if they start at 1. Raise {size} to {value + 1} only if the "
            "dataset has that many classes: otherwise that hides a corrupt row"
        )
    elif bad == 1:
        step = (
            "look at that sample: a single bad label may be a corrupt row, which more classes "
            f"would hide. Count the dataset's labels before you change {size}"
        )
    elif facts.first.get("bad_labels_equal") and ignored is not None:
        step = (
            f"they are all {value}: pass ignore_index={value} if that marks no label, and "
            f"otherwise check that {size} counts this class"
        )
    else:
        step = f"map the labels to 0, 1, 2..., and check that {size} counts them all"
    return Diagnosis(sentence + _count_of_labels(facts), [step])


def _count_of_labels(facts: Facts) -> str:
    if not (bad := facts.first.get("bad_labels")):
        return ""
    verb = "is" if bad == 1 else "are"
    return f"; {facts.text('bad_labels')} of {facts.text('label_count')} labels {verb} out of range"


def _decode(facts: Facts, value: int) -> Diagnosis:
    if value != _IGNORE_INDEX:
        return Diagnosis(
            f"the tokenizer was asked to decode an id that is not among its {facts.text('bound')}",
            ["remove padding and markers first, and check that the ids are this tokenizer's"],
        )
    return Diagnosis(
        "-100 is no token: it is the loss's ignore_index, with which trainers also pad predictions",
        ["replace it before decoding: np.where(ids == -100, tokenizer.pad_token_id, ids)"],
    )


def _in_a_processor(facts: Facts, value: int) -> Diagnosis:
    processor = facts.text("logits_processor")
    used = f"{processor} used it as an index into logits {facts.text('logits_width')} wide"
    if not facts.first.get("supplied_as") or facts.text("supplied_as").endswith("_token_id"):
        return Diagnosis(
            used,
            [f"check the token ids that {processor} was configured with"],
        )
    return Diagnosis(
        f"{value} stands in the prompt, and the model ran on it, so it is likely a marker, such "
        f"as an image's; {used}",
        [f"generate without {processor}, or give it the ids with their markers replaced"],
    )


def _other(facts: Facts) -> Diagnosis:
    argument = facts.text("argument")
    sentence = _origin(facts, "index")
    step = f"keep {argument or 'the index'} inside [0, {facts.text('bound')})"
    if facts.first.get("computed_by"):
        sentence = f"the index was computed from {argument}: {facts.text('computed_by')}"
        step = f"check the values of {argument} at that place"
    if argument == "bbox":
        step = (
            f"fix the boxes: each needs 0 <= x0 <= x1 < {facts.text('bound')}, and the same of "
            "y0 and y1. The length of the input does not matter"
        )
    elif facts.value == _IGNORE_INDEX:
        step = "-100 is the usual mark of an ignored label: replace it first, and mask the result"
    return Diagnosis(sentence, [step])


def _row(facts: Facts) -> Diagnosis:
    processor, is_masked = (
        facts.text("logits_processor"),
        facts.incident.cause == Cause.ALL_MASKED_LOGITS,
    )
    if facts.first.get("probabilities"):
        return Diagnosis(
            "multinomial got probabilities that "
            + ("are all 0" if is_masked else "hold NaN or inf"),
            [
                "check the logits before the softmax, with tokensan.probes.check_logits: a row "
                "that is all -inf gives NaN too"
            ],
        )
    if processor and is_masked:
        earlier = ", ".join(map(printable, facts.first.get("earlier_processors") or ()))
        return Diagnosis(
            f"every logit was masked{facts.at_position}; {processor} masked the last token left",
            [
                f"relax the setting behind {processor}"
                + (f", or one before it: {earlier}" if earlier else "")
            ],
        )
    if processor:
        return Diagnosis(
            f"the logits were sound until {processor} made a NaN or +inf{facts.at_position}",
            [f"check the setting behind {processor}"],
        )
    if is_masked:
        return Diagnosis(
            f"every logit was masked{facts.at_position}",
            ["look at the masks that were applied to this row: together they leave no token"],
        )
    return Diagnosis(
        f"the logits held NaN or +inf{facts.at_position}",
        ["run the same input in float32, and check that the weights are finite"],
    )
