"""Finds the files of a trace, and opens them as text however they were packed and saved."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from tokensan.tracer.read.schema import TraceError
from tokensan.tracer.write.trace_file import STEM

STANDARD_INPUT = "-"
_BUFFER_BYTES = 64 << 10

# Also what logrotate and the kubelet make of these names: x.log.1, x.log-20260101.gz.
_TRACE_OR_LOG = re.compile(rf"^{STEM}.*|.*\.(jsonl|ndjson|log)([.-].*)?", re.IGNORECASE | re.DOTALL)
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_UNREADABLE = {b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"7z\xbc\xaf": "7z"}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark begins it
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def files_under(folder: str) -> tuple[list[str], int]:
    """The traces and logs at any depth, in order of name, and how many other files there are."""

    def refuse(error: OSError) -> None:
        raise error

    found, others = [], 0
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(name for name in names if not name.startswith(".")):
            path = Path(parent, name)
            if _TRACE_OR_LOG.fullmatch(name) and path.is_file():
                found.append(str(path))
            else:
                others += 1
    if not found:
        raise TraceError(f"{folder} holds no trace or log (*.jsonl, *.ndjson, *.log)")
    return found, others


@contextlib.contextmanager
def open_text(path: str) -> Iterator[TextIO]:
    """Goes by the content and not the name, so that pipes and renamed files work."""
    with contextlib.ExitStack() as stack:
        stream: Any
        if path == STANDARD_INPUT:
            stream = io.BufferedReader(sys.stdin.buffer)  # type: ignore[type-var,unused-ignore]
            stack.callback(stream.detach)
        else:
            stream = stack.enter_context(open(path, "rb", _BUFFER_BYTES))
        head = stream.peek(8)
        for magic, name in _UNREADABLE.items():
            if head.startswith(magic):
                raise TraceError(f"this is a {name} file; unpack it first")
        for magic, unpack in _UNPACKERS.items():
            if head.startswith(magic):
                stream = stack.enter_context(unpack(stream))
        text = io.TextIOWrapper(stream, _encoding(stream.peek(8)[:8]), errors="replace")
        stack.callback(text.detach)
        yield text


def _encoding(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2], head[1::2]
    if odd and all(even) and not any(odd):
        return "utf-16-le"
    if odd and all(odd) and not any(even):
        return "utf-16-be"
    return "utf-8-sig"
