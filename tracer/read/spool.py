"""Holds any number of records in groups, at a few dozen bytes of memory each."""

import os
import tempfile
import weakref
from array import array
from dataclasses import dataclass

from tokensan.tracer.read.entry import Batch, Entry, restored
from tokensan.tracer.read.schema import TraceError, seconds

_MEMORY_BYTES = 32 << 20  # so that the usual trace needs no disk, which may be full
_READ_BYTES = 16 << 10  # the record wanted next is mostly the one written next


class Spool:
    def __init__(self) -> None:
        self._bytes = _Bytes()
        self._keys, self._marks, self._times = array("q"), array("q"), array("d")
        self._sizes = array("q", [0])

    def add(self, entries: Batch, keys: list[int], marks: list[int]) -> None:
        """Entries with one key are a group. A mark is what can be known of one without loading."""
        self._keys.extend(keys)
        self._marks.extend(marks)
        time = self._times[-1] if self._times else 0.0  # with no time, an entry keeps its place
        self._times.extend([time := seconds(entry.time) or time for entry in entries])
        encoded = [entry.json for entry in entries]
        self._sizes.extend(map(len, encoded))
        self._bytes.append(b"".join(encoded))

    def finish(self) -> "Rows":
        import numpy as np  # not at the top, where it would delay the start of `tokensan run`

        by_time = np.argsort(self._times, kind="stable")
        keys = np.array(self._keys)[by_time]
        _, oldest, group = np.unique(keys, return_index=True, return_inverse=True)
        order = by_time[np.argsort(oldest[group], kind="stable")]
        bounds = np.append(0, np.cumsum(np.bincount(group)[np.argsort(oldest)]))
        marks, times = np.array(self._marks)[order], np.array(self._times)[order]
        offsets = np.cumsum(self._sizes)
        return Rows(bounds.data, marks.data, times.data, order.data, offsets.data, self._bytes)


@dataclass
class Rows:
    """The entries of a Spool, group after group from the oldest, each group in order of time."""

    bounds: memoryview  # the first row of each group, and then the number of rows
    marks: memoryview  # by row
    times: memoryview  # by row
    _order: memoryview
    _offsets: memoryview
    _bytes: "_Bytes"

    def load(self, row: int) -> Entry:
        number = self._order[row]
        return restored(self._bytes.read(self._offsets[number], self._offsets[number + 1]))


class _Bytes:
    """Beyond the first few megabytes, they wait in a nameless temporary file."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._window: bytes | bytearray = bytearray()  # until there is a file, everything
        self._window_start = 0

    def append(self, data: bytes) -> None:
        if self._descriptor is None:
            self._window += data
            if len(self._window) <= _MEMORY_BYTES:
                return
            data, self._window = bytes(self._window), b""
        try:
            if self._descriptor is None:
                with tempfile.TemporaryFile() as file:
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            raise TraceError(
                f"a trace this large needs room for a temporary file ({error.strerror}); "
                "set TMPDIR to a folder that has it"
            ) from None

    def read(self, start: int, end: int) -> bytes:
        at = self._window_start
        if self._descriptor is not None and (start < at or end > at + len(self._window)):
            self._window = os.pread(self._descriptor, max(end - start, _READ_BYTES), start)
            self._window_start = at = start
        return bytes(self._window[start - at : end - at])
