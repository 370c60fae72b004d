"""Holds any number of records in groups, at a few dozen bytes of memory each."""

import os
import tempfile
import weakref
from array import array
from collections.abc import Hashable, Iterator

from tokensan.tracer import codec
from tokensan.tracer.records import Record
from tokensan.tracer.schema import TraceError, seconds

_MEMORY_BYTES = 32 << 20  # so that the usual trace needs no disk, which may be full
_WRITE_BYTES = 64 << 10
_NO_RECORD = -1
_SHARED_STACK_BYTES = 4 << 20


class Spool:
    """Records beyond the first few megabytes wait in a nameless temporary file."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._descriptor: int | None = None
        self._on_disk = 0
        # A stack is most of a record, and a trace has few different ones: each is kept once.
        self._stacks: list[list[str]] = []
        self._stack_numbers: dict[bytes, int] = {}
        self._stack_bytes = 0
        # By record number:
        self._offsets = array("q", [0])
        self._times = array("d")
        self._previous = array("q")  # in the same group
        # By group number:
        self._last = array("q")
        self._starts = array("d")
        self._groups: dict[Hashable, int] = {}

    def add(self, key: Hashable, record: Record) -> None:
        """A key of None makes a group of this record alone."""
        time = seconds(record)
        if time is None:  # it then keeps its place in the file
            time = self._times[-1] if self._times else 0.0
        group = len(self._last)
        if key is not None:
            group = self._groups.setdefault(key, group)
        if group == len(self._last):
            self._last.append(_NO_RECORD)
            self._starts.append(time)
        elif time < self._starts[group]:
            self._starts[group] = time
        self._previous.append(self._last[group])
        self._last[group] = len(self._times)
        self._times.append(time)
        self._buffer += codec.encode(self._with_shared_stack(record))
        self._offsets.append(self._on_disk + len(self._buffer))
        if len(self._buffer) > (_WRITE_BYTES if self._on_disk else _MEMORY_BYTES):
            self._spill()

    def finish(self) -> "array[int]":
        """Ends the adding, and returns the groups' numbers, oldest first."""
        self._groups.clear()
        return array("q", sorted(range(len(self._last)), key=self._starts.__getitem__))

    def records(self, group: int) -> Iterator[Record]:
        """In order of time."""
        numbers = [self._last[group]]
        while (previous := self._previous[numbers[-1]]) != _NO_RECORD:
            numbers.append(previous)
        if len(numbers) > 1:
            numbers.reverse()
            numbers.sort(key=self._times.__getitem__)
        return map(self._load, numbers)

    def _with_shared_stack(self, record: Record) -> Record:
        stack = record.get("stack")
        if not stack:
            return record
        encoded = codec.encode(stack)
        number = self._stack_numbers.get(encoded)
        if number is None:
            if self._stack_bytes + len(encoded) > _SHARED_STACK_BYTES:
                return record
            self._stack_bytes += len(encoded)
            number = self._stack_numbers[encoded] = len(self._stacks)
            self._stacks.append(stack)
        lighter = record.copy()
        lighter["stack"] = number
        return lighter

    def _load(self, number: int) -> Record:
        start, end = self._offsets[number], self._offsets[number + 1]
        if self._descriptor is not None and start < self._on_disk:
            encoded = os.pread(self._descriptor, end - start, start)
        else:
            encoded = bytes(self._buffer[start - self._on_disk : end - self._on_disk])
        record: Record = codec.decode(encoded)
        if type(record.get("stack")) is int:
            record["stack"] = self._stacks[record["stack"]]
        return record

    def _spill(self) -> None:
        try:
            if self._descriptor is None:
                with tempfile.TemporaryFile() as file:
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            with open(self._descriptor, "ab", closefd=False) as appender:
                appender.write(self._buffer)
        except OSError as error:
            raise TraceError(
                f"a trace this large needs room for a temporary file ({error.strerror}); "
                "set TMPDIR to a folder that has it"
            ) from None
        self._on_disk += len(self._buffer)
        self._buffer.clear()
