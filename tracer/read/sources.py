"""Finds the files of a trace, and opens them as text however they were packed and saved."""

import codecs
import contextlib
import io
import os
import re
import sys
import tarfile
from collections.abc import Iterator
from typing import Any

import charset_normalizer
from xopen import xopen

from tokensan.tracer.read.limits import Meter
from tokensan.tracer.read.schema import TraceError
from tokensan.tracer.write.fallback import NOTE_NAME
from tokensan.tracer.write.trace_file import STEM

STANDARD_INPUT = "-"

# Also what logrotate and the kubelet make of these names: x.log.1, x.log-20260101.gz.
_TRACE_OR_LOG = re.compile(rf"^{STEM}.*|.*\.(jsonl|ndjson|log)([.-].*)?", re.IGNORECASE | re.DOTALL)
_ARCHIVES = {b"PK\x03\x04": "zip", b"7z\xbc\xaf": "7z"}
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_SAMPLE_BYTES = 4096
_CHUNK_BYTES = 8192  # of a file that is cut off, the last chunk is lost
_TAR_MAGIC = slice(257, 262)


class CorruptError(Exception):
    """A packed file that is cut off, or damaged."""


def folders_under(top: str) -> Iterator[str]:
    """Yield a folder and those at any depth in it that are not hidden, in order of name."""

    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, _ in os.walk(top, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield parent


def files_in(folder: str) -> tuple[list[str], int]:
    """Return the traces and logs in a folder, in order of name, and the count of other files."""
    found, others = [], 0
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if name.startswith(".") or NOTE_NAME.match(name) or os.path.isdir(path):
            continue
        if _TRACE_OR_LOG.fullmatch(name) and os.path.isfile(path):
            found.append(path)
        else:
            others += 1
    return found, others


@contextlib.contextmanager
def unpacked(path: str) -> Iterator[Any]:
    """Open a file's bytes, going by its content so that pipes and renamed files work."""
    with contextlib.ExitStack() as stack:
        stream: Any
        if path == STANDARD_INPUT:
            stream = io.BufferedReader(sys.stdin.buffer)  # type: ignore[type-var,unused-ignore]
            stack.callback(stream.detach)
        else:
            stream = stack.enter_context(open(os.open(path, os.O_RDONLY), "rb"))  # so, nameless
        if archive := _ARCHIVES.get(stream.peek(4)[:4]):
            raise TraceError(f"this is a {archive} file; unpack it first")
        with _unpacking():
            stream = xopen(stream, "rb", threads=0)
        yield stream


def members_of(stream: Any) -> Iterator[Any]:
    """Yield the traces and logs in a tar archive, or else the stream itself."""
    with _unpacking():
        if stream.peek(_SAMPLE_BYTES)[_TAR_MAGIC] != b"ustar":
            yield stream
            return
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                if member.isfile() and _TRACE_OR_LOG.fullmatch(os.path.basename(member.name)):
                    yield archive.extractfile(member)


def chunks_of(stream: Any, size: int = _CHUNK_BYTES) -> Iterator[bytes]:
    with _unpacking():
        yield from iter(lambda: stream.read1(size), b"")


def text_of(stream: Any, meter: Meter) -> Iterator[str]:
    """Yield a stream's text in pieces, in the encoding that its first bytes have."""
    with _unpacking():
        sample = stream.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES]
    guess = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS).best()
    decoder = codecs.getincrementaldecoder(guess.encoding if guess else "utf_8")("replace")
    for chunk in chunks_of(stream):
        meter.add(len(chunk), 0)
        with _unpacking():
            text = decoder.decode(chunk)
        yield text


@contextlib.contextmanager
def _unpacking() -> Iterator[None]:
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # each decompressor has errors of its own, with no errno
        if isinstance(error, OSError) and error.errno is not None:
            raise
        raise CorruptError from error
