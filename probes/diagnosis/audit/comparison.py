"""Finds the first position at which a request's KV is not what its tokens give, and says whose."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokensan.probes.diagnosis.weights import is_finite

# One layer's keys and values, or its one latent. Each is [positions, features].
Entries = tuple[Tensor, ...]

# Relative errors of one position in one layer. docs/audit.md has the margins around them.
THRESHOLD = 0.3
# Past the first layer, a close routing decision or fp8's rounding can throw single positions off.
_NOISY_THRESHOLD, _RUN = 0.9, 8
_RECOMPUTED, _COPIED = 0.15, 0.01  # at most, between two honest runs and between two copies
_SMALLEST_NORM = 0.25  # of the median: the values of an attention sink are little but noise


class Mismatch(NamedTuple):
    position: int
    layer: int
    length: int
    error: float | None  # None if the cache is not finite there
    kind: str
    copy_at: Any = None  # of a `foreign` value: its place in the pool, as `Pool` gave it
    block: int | None = None  # that holds `position`


class Match(NamedTuple):
    error: float  # the largest, of one position in one layer


Result = Mismatch | Match | None  # None if there was nothing sound to compare with


class Layer(NamedTuple):
    live: Entries
    fresh: Entries
    is_held: Tensor | None = None  # false at positions that a sliding window has let go
    fp8: torch.dtype | None = None  # the cache's type, if the entries were widened from fp8


# Takes a layer. Yields parts of the whole cache, each with what names a slot in it, or gives None
# for one that is the request's own.
Pool = Callable[[int], Iterable[tuple[Entries, Callable[[int], Any]]]]
# Yields the values that the first layer makes of each id of the vocabulary, in order and in parts.
ValuesOfIds = Callable[[], Iterable[Tensor]]


def errors_of(layer: Layer) -> Tensor:
    """Return each position's relative error, in whichever of keys and values is further off."""
    errors = []
    for live, fresh in zip(layer.live, layer.fresh, strict=True):
        norms = fresh.float().norm(dim=1)
        typical = (norms if layer.is_held is None else norms[layer.is_held]).median()
        gaps = _gaps(live.float(), fresh.float(), layer.fp8)
        errors.append(gaps.norm(dim=1) / norms.clamp(_SMALLEST_NORM * typical + 1e-12))
    worst = torch.stack(errors).nan_to_num(math.inf, math.inf).amax(0)
    return worst if layer.is_held is None else worst.masked_fill(~layer.is_held, 0)


def compare(
    layers: Iterable[int],
    read: Callable[[int], Layer],
    *,
    has_experts: bool,
    pool: Pool,
    values_of_ids: ValuesOfIds | None = None,
) -> Result:
    errors, wrong = {}, {}
    for number in layers:
        if not _has_finite_reference(pair := read(number)):
            return None
        errors[number] = errors_of(pair).cpu()
        is_noisy = number > 0 and (has_experts or pair.fp8 is not None)
        wrong[number] = _is_wrong(errors[number], is_noisy)
    firsts = [(int(each.int().argmax()), layer) for layer, each in wrong.items() if each.any()]
    if not firsts:
        return Match(max(float(each.max()) for each in errors.values())) if errors else None
    position, layer = min(firsts)
    length = int(wrong[layer][position:].int().cumprod(0).sum())
    error = float(errors[layer][position : position + length].mean())
    kind, copy_at = _kind(wrong, position, length, read, pool, values_of_ids)
    return Mismatch(
        position, layer, length, round(error, 3) if error < math.inf else None, kind, copy_at
    )


def worst(results: Iterable[Result]) -> Result:
    """Return the result of an audit, given that of each rank."""
    results = [*results]
    if found := [each for each in results if isinstance(each, Mismatch)]:
        return min(found, key=lambda each: (each.position, each.layer, each.kind == "unknown"))
    return max(filter(None, results), default=None)


def _gaps(live: Tensor, fresh: Tensor, fp8: torch.dtype | None) -> Tensor:
    """In fp8, two honest values may round to neighbours, which lie up to a quarter apart."""
    gaps = (live - fresh).abs()
    if fp8 is None:
        return gaps
    smaller = torch.minimum(live.abs(), fresh.abs())
    return (gaps - torch.finfo(fp8).eps * smaller.log2().floor().exp2()).clamp(min=0)


def _has_finite_reference(layer: Layer) -> bool:
    held = slice(None) if layer.is_held is None else layer.is_held
    return all(is_finite(each[held]) for each in layer.fresh)


def _is_wrong(errors: Tensor, is_noisy: bool) -> Tensor:
    is_off = errors > THRESHOLD
    if not is_noisy:
        return is_off
    padded = F.pad(is_off.float(), (_RUN - 1, _RUN - 1))
    in_a_run = padded.unfold(0, _RUN, 1).amin(1).unfold(0, _RUN, 1).amax(1).bool()
    return in_a_run | (errors > _NOISY_THRESHOLD)


def _kind(
    wrong: Mapping[int, Tensor],
    position: int,
    length: int,
    read: Callable[[int], Layer],
    pool: Pool,
    values_of_ids: ValuesOfIds | None,
) -> tuple[str, Any]:
    # The highest layer tells most: the first depends on nothing but token and position.
    top = max(layer for layer, each in wrong.items() if each[position])
    layer = read(top)
    entry = tuple(each[position].float() for each in layer.live)
    if not all(0 < float(each.norm()) < math.inf for each in entry):
        return "unknown", None
    if (_distances(entry, layer.fresh) < _RECOMPUTED).any():
        return "shifted", None
    for entries, name in pool(top):
        for slot in (_distances(entry, entries) < _COPIED).nonzero().flatten().tolist():
            if (place := name(slot)) is not None:
                return "foreign", place
    is_one_input = length == 1 and 0 in wrong and all(each[position] for each in wrong.values())
    if is_one_input and values_of_ids and _is_of_another_id(read(0), position, values_of_ids):
        return "wrong_token", None
    return "unknown", None


def _is_of_another_id(first: Layer, position: int, values_of_ids: ValuesOfIds) -> bool:
    """The right values must be some id's too, or `values_of_ids` does not fit this model."""
    live, fresh = ((each[-1][position].float(),) for each in (first.live, first.fresh))
    if _distances(live, (fresh[0][None],)) < THRESHOLD:
        return False
    nearest = [
        [_distances(each, (part,)).min() for each in (live, fresh)] for part in values_of_ids()
    ]
    return bool(nearest) and bool((torch.tensor(nearest).amin(0) < _RECOMPUTED).all())


def _distances(entry: Entries, others: Entries) -> Tensor:
    """Return the relative distance from one position's `entry` to each position of `others`."""
    parts = zip(entry, others, strict=True)
    distances = [(many.float() - one).norm(dim=1) / one.norm() for one, many in parts]
    return torch.stack(distances).nan_to_num(math.inf).amax(0)
