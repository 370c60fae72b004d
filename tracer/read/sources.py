"""Finds the files of a trace, and opens them as text however they were packed and saved."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer
from xopen import xopen

from tokensan.tracer.read.schema import TraceError
from tokensan.tracer.write.trace_file import STEM

STANDARD_INPUT = "-"

# Also what logrotate and the kubelet make of these names: x.log.1, x.log-20260101.gz.
_TRACE_OR_LOG = re.compile(rf"^{STEM}.*|.*\.(jsonl|ndjson|log)([.-].*)?", re.IGNORECASE | re.DOTALL)
_ARCHIVES = {b"PK\x03\x04": "zip", b"7z\xbc\xaf": "7z"}
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_SAMPLE_BYTES = 4096


def files_under(folder: str) -> tuple[list[str], int]:
    """Return the traces and logs at any depth, in order of name, and the count of other files."""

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
    """Open a file as text, going by its content so that pipes and renamed files work."""
    with contextlib.ExitStack() as stack:
        stream: Any
        if path == STANDARD_INPUT:
            stream = io.BufferedReader(sys.stdin.buffer)  # type: ignore[type-var,unused-ignore]
            stack.callback(stream.detach)
        else:
            stream = stack.enter_context(open(os.open(path, os.O_RDONLY), "rb"))  # so, nameless
        if archive := _ARCHIVES.get(stream.peek(4)[:4]):
            raise TraceError(f"this is a {archive} file; unpack it first")
        stream = xopen(stream, "rb", threads=0)
        sample = stream.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES]
        guess = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS).best()
        text = io.TextIOWrapper(stream, guess.encoding if guess else "utf_8", errors="replace")
        stack.callback(text.detach)
        yield text
