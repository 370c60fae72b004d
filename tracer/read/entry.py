"""A record as the reader holds it: the fields that place it, and the whole still as JSON.

A report counts every record and shows a handful, so most are never decoded in full.
"""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from tokensan.tracer import codec
from tokensan.tracer.read.schema import FIELD_TYPES, MAX_DEPTH, completed
from tokensan.tracer.records import COMMON_FIELDS, FORMAT_VERSION, Record

# Python refuses integers of more than 4,300 digits, which a field that is skipped might hide.
_LONGEST_QUICK_READ = 4096


class Entry(msgspec.Struct, gc=False):
    event: str
    time: str | None = None
    severity: str | None = None
    run_id: str | None = None
    request_id: str | None = None
    engine_request_id: str | None = None
    step: int | None = None
    position: int | None = None
    value: int | None = None
    bound: int | None = None
    cause: str | None = None
    action: str | None = None
    host: str | None = None
    pid: int | None = None
    rank: int | None = None
    call_id: Any = None
    outcome: str | None = None
    site: str | None = None
    adapter: str | None = None
    # Not the record's own. Decoding overwrites both, whatever a trace holds under these names.
    json: bytes = b""  # printable ASCII
    decoded: Record | None = None

    @property
    def record(self) -> Record:
        """The same object every time."""
        if self.decoded is None:
            self.decoded = completed(codec.decode(self.json))
        return self.decoded


Batch = list[Entry]

_OWN_FIELDS = [name for name in Entry.__struct_fields__ if name not in ("json", "decoded")]


class _AnyArray(msgspec.Struct, array_like=True, gc=False):
    """With no fields, it checks the type and skips the contents."""


class _AnyObject(msgspec.Struct, gc=False):
    pass


_UNREAD: dict[type, type] = {list: _AnyArray, dict: _AnyObject}


def _decoder(fields: Iterable[tuple[Any, ...]]) -> Callable[[bytes], Any]:
    kind = msgspec.defstruct("Entry", fields, bases=(Entry,), kw_only=True)
    return msgspec.json.Decoder(kind).decode


# msgspec checks these while it parses: that known fields have their types, and that none of the
# common ones is missing.
_decode_well_typed = _decoder(
    (name, _UNREAD.get(kind, kind) | None, None) for name, kind in FIELD_TYPES.items()
)
_decode_complete = _decoder(
    (name, Any if name in _OWN_FIELDS else msgspec.Raw) for name in COMMON_FIELDS
)


def read_quickly(text: str) -> Entry | None:
    """The entry, if `text` is one record as the writer makes them. None decides nothing."""
    if len(text) > _LONGEST_QUICK_READ or not text.isascii():
        return None
    if not text.startswith("{") or '"event"' not in text:  # spares a log's lines a failed parse
        return None
    json = text.encode().rstrip()
    # JSON allows no other control character.
    if 0x09 in json or 0x0A in json or 0x0D in json or 0x7F in json:
        return None
    # No value is nested deeper than there are brackets. This is far faster than count().
    if len(json) - len(json.replace(b"[", b"").replace(b"{", b"")) >= MAX_DEPTH:
        return None
    try:
        found = _decode_well_typed(json)
    except msgspec.DecodeError:
        return None
    if found.v != FORMAT_VERSION or (found.run_id is None and found.severity is None):
        return None
    entry: Entry = found
    entry.json, entry.decoded = json, None
    return entry


def entry_of(record: Record) -> Entry:
    """`record` must have been through `schema.conform`."""
    fields: list[Any] = [*map(record.get, _OWN_FIELDS), codec.encode(record), record]
    return Entry(*fields)


def restored(json: bytes) -> Entry:
    """The entry that had this `json`, which now has all the common fields."""
    try:
        entry: Entry = _decode_complete(json)
    except msgspec.DecodeError:  # also for half a surrogate pair
        return entry_of(completed(codec.decode(json)))
    entry.json, entry.decoded = json, None
    return entry
