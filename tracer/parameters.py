"""Says what a request's sampling parameters can do to a row of logits."""

import math
from collections.abc import Iterable, Mapping

# Logits are multiplied or divided by these. Within this factor of 1, neither can overflow one.
_SCALES = ("repetition_penalty", "temperature")
_SAFE_FACTOR = 1e6
_NOT_MASKS = ("stop", "stop_token_ids", "min_tokens")


def extreme_parameters(parameters: Mapping[str, object]) -> list[str]:
    """Return the names of the parameters that can turn a sound logit into NaN or +inf."""
    return [name for name, value in parameters.items() if _is_extreme(name, value)]


def extreme_bias(logit_bias: object) -> dict[str, float]:
    """Return a `logit_bias` as a parameter with one value, if that value is extreme."""
    biases = logit_bias.values() if isinstance(logit_bias, Mapping) else ()
    extreme = [bias for bias in biases if _is_extreme("logit_bias", bias)]
    return {"logit_bias": extreme[0]} if extreme else {}


def _is_extreme(name: str, value: object) -> bool:
    if name == "logit_bias" and isinstance(value, int | float):
        return not value <= _SAFE_FACTOR  # a negative one only masks its token
    if isinstance(value, float) and not math.isfinite(value):
        return True
    if name in _SCALES and isinstance(value, int | float) and value != 0:
        return not 1 / _SAFE_FACTOR <= abs(value) <= _SAFE_FACTOR
    return value in ("nan", "inf", "-inf")  # as a trace spells them


def masks_at(
    constraints: Iterable[str], parameters: Mapping[str, object], position: int | None
) -> list[str]:
    """Return the names of a request's settings that can rule tokens out at an output position."""
    names = [name for name in constraints if name not in _NOT_MASKS]
    # min_tokens masks the tokens that would end the request, and only until it is reached.
    least = parameters.get("min_tokens")
    if isinstance(least, int | float) and least > max(position or 0, 0):
        names.append("min_tokens")
    return names
