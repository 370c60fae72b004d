"""JSON, fast where msgspec takes it, and from the standard library where it does not."""

import json
import math
from typing import Any

import msgspec

# Strict JSON has no NaN or infinity, so they are read as text, as the writer spells them.
LENIENT = json.JSONDecoder(
    parse_constant=lambda text: str(float(text)),
    parse_float=lambda text: number if math.isfinite(number := float(text)) else str(number),
    strict=False,
)
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


def decode(text: str | bytes) -> Any:
    """Decode one JSON value. Raises ValueError or RecursionError."""
    try:
        return _decode(text)
    except (msgspec.DecodeError, UnicodeError):  # it refuses half a surrogate pair
        return LENIENT.decode(text if isinstance(text, str) else text.decode())


def encode(value: object) -> bytes:
    """Encode as printable ASCII, so that no string in `value` can act on a terminal."""
    try:
        encoded = _encode(value)
        if encoded.isascii() and 0x7F not in encoded:
            return encoded
    except (UnicodeError, OverflowError, TypeError):
        pass
    return json.dumps(value, separators=(",", ":"), default=str).encode()
