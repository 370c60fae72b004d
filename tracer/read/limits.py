"""How much one reading takes in. Past a limit it raises `TraceError`, which names that limit."""

import psutil

from tokensan.tracer.read.schema import TraceError

MAX_BYTES = 2_000_000_000  # unpacked
MAX_LINES = 25_000_000
MAX_MEMORY = 4_000_000_000
MAX_LINE_LENGTH = 16 << 20  # room for a recorded prompt of two million tokens
MAX_CONTAINERS = 500_000  # lists and objects in one line, where each takes 30 times its text
LONG_RECORD, MAX_IN_LONG_RECORDS = 8 << 20, 64 << 20  # a trace at the default cap holds no more
_BYTES_BETWEEN_LOOKS = 8 << 20
GIVE_LESS = "give fewer files, or only the lines of one run"


class Meter:
    def __init__(self) -> None:
        self._bytes = self._lines = self._in_long_records = self._looked_at = 0
        self._memory_at_start: int | None = None

    def add(self, size: int, lines: int) -> None:
        self._bytes += size
        self._lines += lines
        if self._bytes > MAX_BYTES:
            raise _past(f"{MAX_BYTES / 1e9:g} GB of unpacked text")
        if self._lines > MAX_LINES:
            raise _past(f"{MAX_LINES:,} lines")
        if self._bytes - self._looked_at > _BYTES_BETWEEN_LOOKS:
            self._looked_at = self._bytes
            self._look_at_memory()

    def add_record(self, length: int) -> None:
        if length > LONG_RECORD:
            self._in_long_records += length
            if self._in_long_records > MAX_IN_LONG_RECORDS:
                most, each = MAX_IN_LONG_RECORDS >> 20, LONG_RECORD >> 20
                raise _past(f"{most} MiB in records of more than {each} MiB each")

    def _look_at_memory(self) -> None:
        """Stop text that is within the other limits, but takes far more room once it is parsed."""
        try:
            used = psutil.Process().memory_info().rss
        except (OSError, psutil.Error):  # there is no /proc
            return
        self._memory_at_start = self._memory_at_start or used
        if used - self._memory_at_start > MAX_MEMORY:
            raise _past(f"{MAX_MEMORY / 1e9:g} GB of memory for its records")


def _past(limit: str) -> TraceError:
    return TraceError(f"the input is past the limit of {limit}; {GIVE_LESS}")
