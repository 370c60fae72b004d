"""Finds the records in a file's lines, whatever a log has put around them."""

import re
from typing import Any

from tokensan.tracer import codec
from tokensan.tracer.read.authorship import COLOUR, Marks, Source, source_of
from tokensan.tracer.read.limits import MAX_CONTAINERS
from tokensan.tracer.read.schema import TraceError, conform, is_record, is_shallow
from tokensan.tracer.read.splitting import MESSAGE_FIELDS, STREAM_FIELDS
from tokensan.tracer.read.tally import Skip, Tally
from tokensan.tracer.records import Record
from tokensan.tracer.write import log_mark

_MAX_FALSE_STARTS = 32  # in one line, which keeps the search linear
_MAX_ENVELOPES = 8  # one inside another
_OPENING_BRACE = re.compile(r"\{(?![\w./-]{1,200}\})")  # but not that of a label
_RECORD_START = re.compile(r'\{\s*"v"')
_PART_OF_A_RECORD = re.compile(r'\{\s*"v"|"(engine_request_id|run_id)\\*"+\s*:|^\s*\{"?v?\s*$')
# What may follow a record on its line. Ray and others count the lines that they have left out.
_AFTER_A_RECORD = re.compile(
    rf"(?:{COLOUR.pattern}|\[repeated \d+x .*|\[x\d+\]|[\s,\]\0\ufeff\x1a]+|\[)*"
)
_BLANK = "\ufeff\0\x1a[]}, \t\r\n"
_LISTS_OF_ENTRIES = ("events", "entries", "results", "logs")  # in a cloud's export
_OWN = "tokensan: "
_GUARDED = re.compile(r"tokensan: (guarding |warning: only observing |no incidents)")
_INCIDENTS = re.compile(r"tokensan: [1-9]\d* incident")
_PROBE_WARNING = re.compile(
    r"tokensan: warning: .{0,300}?"
    r"(was skipped|is missing|could not attach|is not guarded|nothing was guarded)"
)


def parse_line(line: bytes | str) -> Record | None:
    """Return the record in a lone line, if it has one. Raises TraceError for a newer format."""
    text = line if isinstance(line, str) else line.decode(errors="replace")
    return next(iter(Scanner(Tally()).records_in(text)), None)


class Scanner:
    """Reads the lines of one file, in order, and counts in `tally` what they hold besides."""

    def __init__(self, tally: Tally, max_envelopes: int = _MAX_ENVELOPES) -> None:
        self.skips: set[Skip] = set()  # what was not read of the latest line
        self._tally = tally
        self._max_envelopes = max_envelopes
        self._marks = Marks()
        self._is_a_log = False
        self._found: list[Record] = []

    def records_in(self, line: str, source: Source = ()) -> list[Record]:
        """Return a line's records. Raises TraceError for a newer format."""
        self._found, self.skips = [], set()
        self._scan(line, source, self._max_envelopes)
        return self._found

    def _scan(self, text: str, outer: Source, room: int) -> None:
        brace = _OPENING_BRACE.search(text)
        start = brace.start() if brace else -1
        labels = source_of(text[:start]) if start > 0 else None if start else ()
        if labels is None:
            self._take_text(text, outer, Skip.QUOTED)
            return
        source, rest = outer + labels, text[start:]
        if len(rest) > MAX_CONTAINERS and rest.count("[") + rest.count("{") > MAX_CONTAINERS:
            self.skips.add(Skip.DAMAGED)
            return
        values, is_cut = _objects(rest)
        if is_cut:
            self.skips.add(Skip.DAMAGED)
        elif not values:
            self._take_text(text, outer, Skip.QUOTED)
        others = [value for value in values if not self._unwrap(value, source, room)]
        if others and len(values) == 1:
            self._take_text(text, outer, Skip.UNKNOWN_JSON)
        elif others:
            shown = codec.encode(others).decode()
            if len(others) == len(values) or _PART_OF_A_RECORD.search(shown):
                self._take_text(shown, outer, Skip.UNKNOWN_JSON)

    def _unwrap(self, value: Any, source: Source, room: int) -> bool:
        """Take a record, or the lines in an envelope. Return whether `value` is either."""
        if self._take_record(value, source):
            return True
        if not room:
            return False
        source += tuple(str(value[name]) for name in STREAM_FIELDS if name in value)
        for inner in map(value.get, MESSAGE_FIELDS):
            if type(inner) is list and all(type(each) is int and 0 <= each < 256 for each in inner):
                inner = bytes(inner).decode(errors="replace")  # journald's form for colours
            if type(inner) is dict:
                return self._unwrap(inner, source, room - 1)
            if type(inner) is str:
                for line in inner.split("\n"):  # a collector may join lines to one message
                    self._scan(line, source, room - 1)
                return True
        for items in map(value.get, _LISTS_OF_ENTRIES if room == self._max_envelopes else ()):
            if type(items) is list:
                taken = [self._unwrap(_as_entry(item), source, room - 1) for item in items]
                return all(taken)
        return False

    def _take_record(self, value: Any, source: Source) -> bool:
        mark = value.get(log_mark.FIELD)
        is_marked = type(mark) is str and mark in self._marks.known
        is_trusted = is_marked or not self._marks.are_required(source)
        try:
            if not is_record(value):
                return False
        except TraceError:
            if is_marked or (is_trusted and not self._is_a_log):
                raise
            self.skips.add(Skip.NEWER if is_trusted else Skip.UNMARKED)
            return True
        if is_trusted:
            value.pop(log_mark.FIELD, None)
            if names := conform(value):
                self._tally.mistyped.update(names)
            self._found.append(value)
        else:
            self.skips.add(Skip.UNMARKED)
        return True

    def _take_text(self, text: str, source: Source, if_it_holds_a_record: Skip) -> None:
        """Count a line that is no record, unless a marked one stands behind a progress bar."""
        if '"' in text and _PART_OF_A_RECORD.search(text):
            if any(mark in text for mark in self._marks.known):
                self._take_marked(text, source)
                return
            if not self._marks.are_required(source):  # or else it is surely not ours
                self.skips.add(Skip.UNKNOWN_CSV if '{""' in text else if_it_holds_a_record)
                self._is_a_log = True
                return
        if not text.strip(_BLANK):
            return
        self._tally.other_lines += 1
        if _OWN not in text or not self._take_message(text, source):
            self._is_a_log = True
            self._marks.note_other_text()

    def _take_marked(self, text: str, source: Source) -> None:
        start = max((match.start() for match in _RECORD_START.finditer(text)), default=len(text))
        values, _ = _objects(text[start:])
        known = tuple(self._marks.known)
        marked = [value for value in values if value.get(log_mark.FIELD) in known]
        if not (marked and self._take_record(marked[0], source)):
            self.skips.add(Skip.DAMAGED)

    def _take_message(self, text: str, outer: Source) -> bool:
        """Take in what a `tokensan:` line says. Return whether tokensan printed it."""
        tally, start = self._tally, text.index(_OWN)
        tally.own_messages += 1
        tally.probe_warnings += bool(_PROBE_WARNING.search(text))
        labels = source_of(text[:start])
        if boundary := log_mark.BOUNDARY.match(text, start):
            if labels is not None or boundary["mark"] in self._marks.known:
                source, starts = outer + (labels or ()), boundary["verb"] == "starts"
                if not self._marks.take_boundary(boundary["mark"], source, starts=starts):
                    self.skips.add(Skip.UNMARKED)
        elif labels is not None:
            tally.says_guarded |= bool(_GUARDED.match(text, start))
            tally.says_incidents |= bool(_INCIDENTS.match(text, start))
        return labels is not None


def _objects(text: str) -> tuple[list[Any], bool]:
    """Return the JSON objects that make up all of `text`, and whether a record in it is cut."""
    try:
        values, is_cut = [codec.decode(text)], False
    except (ValueError, RecursionError):
        values, is_cut = _objects_in_a_row(text)
    shallow = [value for value in values if is_shallow(value)]
    return shallow, is_cut or (len(shallow) < len(values) and bool(_PART_OF_A_RECORD.search(text)))


def _objects_in_a_row(text: str) -> tuple[list[Any], bool]:
    values: list[Any] = []
    at = false_starts = 0
    while at < len(text):
        if text[at] != "{":
            return [], False  # other text follows, so none of this is a line of ours
        try:
            value, end = codec.LENIENT.raw_decode(text, at)
        except (ValueError, RecursionError):
            if not (values or false_starts or _PART_OF_A_RECORD.search(text)):
                return [], False
            # Only a record of ours is cut so that the next one follows it on its line.
            following = _RECORD_START.match(text, at) and _RECORD_START.search(text, at + 1)
            false_starts += 1
            if not following or false_starts == _MAX_FALSE_STARTS:
                break
            at = following.start()
        else:
            values.append(value)
            at = _AFTER_A_RECORD.match(text, end).end()  # type: ignore[union-attr]
    return values, false_starts > 0


def _as_entry(item: Any) -> Any:
    """Return an export's entry as an object. CloudWatch Insights gives a list of its fields."""
    if type(item) is list:
        return {str(each.get("field")): each.get("value") for each in item if type(each) is dict}
    return item if type(item) is dict else {"message": item}
