"""Keeps strings from a trace, which clients choose, from being anything but text."""

import hashlib
import re

MAX_ID_LENGTH = 256
_BACKTICKS = re.compile("`+")
_IN_THE_HUBS_CACHE = re.compile(r"models--([^/]+?)--([^/]+)")


def printable(value: object, limit: int = 200) -> str:
    """Return `value` on one line, with control and direction characters spelled out as escapes."""
    text = str(value)
    if len(text) > limit:
        text = f"{text[: limit // 2]}...{text[-limit // 2 :]}"
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str, limit: int = MAX_ID_LENGTH) -> str:
    """Return `text` within `limit` characters. Different texts stay different, by a digest."""
    if not isinstance(text, str) or len(text) <= limit:
        return text
    digest = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()
    return f"{text[: limit - len(digest) - 3]}...{digest}"


def code_span(value: object) -> str:
    """Return Markdown that shows `value` as it is: no link, mention, image or HTML."""
    text = printable(value, 400) or " "
    ticks = "`" * (_longest_backticks(text) + 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def code_block(text: str, language: str = "text") -> str:
    """Return a Markdown block that nothing in `text` can close."""
    fence = "`" * max(3, _longest_backticks(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def hub_name(path: str) -> str | None:
    """Return `owner/model` for a path in Hugging Face's cache."""
    cached = _IN_THE_HUBS_CACHE.search(path)
    return cached and "/".join(cached.groups())


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _longest_backticks(text: str) -> int:
    return max(map(len, _BACKTICKS.findall(text)), default=0)
