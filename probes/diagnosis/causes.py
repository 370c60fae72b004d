"""Names a bad id's cause from what was seen at its site, and claims no more than that."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tokensan.tracer.parameters import extreme_parameters
from tokensan.tracer.records import Cause

# Sentinels (-1, -100) and ids of added tokens lie this close to the vocabulary; stray bits do not.
_NEAR = 4096


@dataclass(frozen=True)
class Evidence:
    value: int
    bound: int
    logits: Cause | None = None  # what was wrong with the row it was sampled from
    from_model: bool = False  # that was so before any sampling parameter was applied
    healthy_logits: bool = False
    parameters: Mapping[str, object] = field(default_factory=dict)  # of the request's sampling
    sampled: bool = False  # seen at the sampler's output
    in_engine: bool = False  # where -1 is the placeholder for a token still in flight
    positional: bool = False
    supplied: bool = False  # it stands in the prompt or the configuration
    multimodal: bool = False  # that prompt holds images, audio or embeddings
    stored_rows: int = 0  # of the table or the logits, padding included
    target_vocab: int = 0  # set at a drafter's table


def classify(seen: Evidence) -> Cause:
    value, bound = seen.value, seen.bound
    if (
        seen.logits is Cause.NAN_LOGITS
        and not seen.from_model
        and extreme_parameters(seen.parameters)
    ):
        return Cause.PARAMETER_OVERFLOW  # a client can do this, so it must page nobody
    if seen.logits is not None:
        return seen.logits
    if seen.positional:
        return Cause.POSITION_OVERFLOW
    if bound <= value < seen.target_vocab:
        return Cause.DRAFT_VOCAB_MISMATCH
    if seen.supplied:
        return Cause.MULTIMODAL_MARKER if seen.multimodal else Cause.CALLER_SUPPLIED
    if bound <= value < seen.stored_rows:
        return Cause.PADDED_VOCAB
    if abs(value) >= 2**31 and value % 2**32 < bound:
        return Cause.INTEGER_WRAP
    if not -_NEAR <= value < 2 * bound + _NEAR:
        return Cause.GARBAGE_VALUE
    if seen.sampled:
        return Cause.SAMPLER_OUT_OF_RANGE if seen.healthy_logits else Cause.UNKNOWN
    return Cause.PLACEHOLDER_LEAK if value == -1 and seen.in_engine else Cause.UNKNOWN
