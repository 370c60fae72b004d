"""Concludes a NaN's origin from what each rank saw while the engine computed the request again."""

from collections.abc import Sequence
from typing import NamedTuple

from tokensan.probes.diagnosis.nan.cache_scan import Bracket, CacheScan
from tokensan.probes.diagnosis.nan.trail import NOTHING, Birth, Trail
from tokensan.probes.diagnosis.weights import Fields
from tokensan.probes.guard.verdict import Verdict

_NOT_WATCHED = "the model's modules did not run uncompiled, so none of them could be watched"
_NOT_REPEATED = "the NaN did not come again when the engine computed the same tokens uncompiled"
_NO_BRACKET = ", and this KV cache does not show between which layers it arose"
_OF_A_DRAFT = "; it may have spread from a draft's row, and drafts are not computed again"
_BEFORE_THE_MODEL = "the request's input embeddings were not finite, and no module made them so"
_BETWEEN_MODULES = "the NaN came again, in code that lies between the model's modules"
_AFTER_THE_MODEL = "the NaN came again after the last layer, where no module is watched"
_SHARED_ENCODER = "an encoder made a NaN, in a batch that held other requests' inputs too"
_NOT_FOR_EVERYONE = ("expert", "adapter", "encoder")


class Suspect(NamedTuple):
    """A request that had a NaN."""

    verdict: Verdict
    length: int  # of its tokens, up to the one whose logits were NaN
    inherited_tokens: int = 0  # from the prefix cache, and from a request that had a NaN


class RankReport(NamedTuple):
    """What one rank saw. It can be pickled."""

    stage: int  # in the pipeline
    was_watched: bool
    was_broken: bool
    birth: Birth | None
    in_encoder: Birth | None
    scan: CacheScan | None  # of the first try's blocks, if they can be read
    head: Fields | None  # the origin, should only the logits be broken
    shared_encoder: bool

    @classmethod
    def of(
        cls,
        trail: Trail,
        scan: CacheScan | None = None,
        head: Fields | None = None,
        *,
        stage: int = 0,
        shared_encoder: bool = False,
    ) -> "RankReport":
        seen = trail.calls > 0, trail.was_broken, trail.birth, trail.in_encoder
        return cls(stage, *seen, scan, head, shared_encoder)


def missing(why: str, **fields: object) -> Fields:
    return NOTHING | {"missing": why, **fields}


def conclude(suspect: Suspect, reports: Sequence[RankReport], *, had_nan_logits: bool) -> Fields:
    """Return the `nan_origin`. `had_nan_logits` is of the recomputation."""
    if not all(each.was_watched for each in reports):
        return missing(_NOT_WATCHED)
    scans = [each.scan for each in reports if each.scan]
    bracket = Bracket(scans) if len(scans) == len(reports) else None
    if any(each.was_broken for each in reports):
        origin = _in_a_module(reports)
        if "missing" in origin:
            origin = _in_an_encoder(reports) or origin
    elif had_nan_logits:
        origin = _in_the_head(suspect, reports)
    else:
        return _not_repeated(suspect, bracket) | {"repeated": False}
    return _checked_against(bracket, origin) | {"repeated": True}


def _in_an_encoder(reports: Sequence[RankReport]) -> Fields | None:
    births = [each.in_encoder for each in reports if each.in_encoder]
    if not births:
        return None
    origin = _first(births).origin
    if any(each.shared_encoder for each in reports) and not origin["parameter"]:
        return missing(_SHARED_ENCODER)
    return origin


def _in_a_module(reports: Sequence[RankReport]) -> Fields:
    stage = min(each.stage for each in reports if each.was_broken)
    births = [each.birth for each in reports if each.stage == stage and each.birth]
    if not births:
        return missing(_BETWEEN_MODULES if stage else _BEFORE_THE_MODEL)
    birth = _first(births)
    origin = birth.origin
    if origin["module"] in ("", "model") and not origin["parameter"]:
        return missing(_BETWEEN_MODULES, position=origin["position"], dtype=origin["dtype"])
    is_common = origin["parameter"] and not any(each in origin for each in _NOT_FOR_EVERYONE)
    if is_common and birth.is_in_every_token and origin["position"] == 0:
        is_a_table = origin["layer"] is None and "norm" not in origin["module"]
        return origin if is_a_table else origin | {"affects_everyone": True}
    return origin


def _first(births: Sequence[Birth]) -> Birth:
    """After an all-reduce every rank has the NaN, and only one has the weight."""
    return min(births, key=lambda each: (each.order, not each.origin["parameter"]))


def _in_the_head(suspect: Suspect, reports: Sequence[RankReport]) -> Fields:
    heads = [each.head for each in reports if each.head]
    if not heads:
        return missing(_AFTER_THE_MODEL)
    head = min(heads, key=lambda each: not each.get("parameter"))
    if head.get("parameter"):
        kind = {"kind": "weight"} | ({} if "adapter" in head else {"affects_everyone": True})
    else:  # a product of finite numbers
        kind = {"kind": "overflow" if head["dtype"] == "float16" else "unknown"}
    return NOTHING | head | kind | {"position": suspect.length - 1}


def _checked_against(bracket: Bracket | None, origin: Fields) -> Fields:
    """Return `origin`, unless the first try's cache shows that its NaN was another one."""
    if bracket is None or origin["layer"] is None:
        return origin
    if bracket.entry is not None and bracket.entry.layer < origin["layer"]:
        later = f"computed again, the request had its first NaN only in {origin['module']}"
        return bracket.narrow() | {"kind": "unknown", "missing": later}
    stale = bracket.stale_slots()
    is_attention = origin["kind"] == "unknown" and "attn" in origin["module"].rpartition(".")[2]
    return stale if stale and is_attention and stale["layer"] == origin["layer"] else origin


def _not_repeated(suspect: Suspect, bracket: Bracket | None) -> Fields:
    verdict = suspect.verdict
    if bracket is not None and (inherited := bracket.inherited(suspect.inherited_tokens)):
        return inherited
    first_of_step = suspect.length - 1 - verdict.column
    if verdict.had_drafts and (bracket is None or bracket.may_come_from_a_draft(first_of_step)):
        seen = bracket.wide() if bracket else NOTHING | {"had_drafts": True}
        return seen | {"kind": "unknown", "missing": _NOT_REPEATED + _OF_A_DRAFT}
    if bracket is None:
        return missing(_NOT_REPEATED + _NO_BRACKET, kind="transient")
    return bracket.stale_slots() or bracket.narrow() | {
        "kind": "transient",
        "missing": _NOT_REPEATED,
    }
