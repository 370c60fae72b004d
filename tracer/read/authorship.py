"""Tells the lines that tokensan printed from text that a client got into the same log.

A server prints a client's text after words of its own, so a line counts only if nothing but a log
collector's labels stands before it. Text with a line break in it gets around that, so in a log
that holds a run's start, a record must also bear that run's mark.
"""

import functools
import re
from collections import Counter

Source = tuple[str, ...]  # the labels that say whose line this is, outermost first

COLOUR = re.compile(r"\x1b\[[\d;]{0,32}[mK]")
_MAX_PREFIX = 1024
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_TIME = (
    rf"(?:\d{{4}}[-/]\d\d[-/]\d\d[T ]{_CLOCK}(?: ?(?:Z|UTC|[+-]\d\d:?\d\d))?"
    rf"|(?:[A-Z][a-z]{{2}} +\d\d? )?{_CLOCK}|\d{{10,19}}(?:\.\d+)?)"
)
# What a group captures tells one pod, container or host from another.
_LABELS = (
    rf"{_TIME} (\S+) [^\s\[]+\[\d+\]:",  # syslog and journald
    rf"{_TIME} std(?:out|err) [FP] ",  # the kubelet
    rf"{_TIME} ([\w.-]*/[\w./$\[\]-]+) ",  # aws logs tail
    rf"\[{_TIME}\]|{_TIME}",
    r"\((?:[\w.:-]+ )?pid=\d+(?:, ip=[\w.:]+)?\)",  # vLLM and Ray
    r"\[([\w./:@-]+)\]:?",  # kubectl --prefix, torchrun
    r"\{([\w./-]+)\}",
    r"^([\w.-]+) +\|",  # docker compose
    r"^([a-z\d-]+-[a-z\d]{5} [a-z\d-]+) ",  # stern
    r"^([\w./-]+\.(?:log|jsonl|ndjson|txt|out|err)[\w.-]*):(?:\d+:)?",  # grep
    r"^ *\d+[:\t]",  # srun --label, and line numbers
    r"[\s\ufeff\ufffd\x1a\x1b,|]+|\[",
)
_LABEL = re.compile("|".join(_LABELS))


@functools.lru_cache(maxsize=1024)
def _source_of(prefix: str) -> Source | None:
    prefix = COLOUR.sub("", prefix).lstrip("\ufeff")
    names, at = [], 0
    while at < len(prefix):
        if (label := _LABEL.match(prefix, at)) is None:
            return None
        names += [label[label.lastindex]] if label.lastindex else []
        at = label.end()
    return tuple(names)


def source_of(prefix: str) -> Source | None:
    """Return whose line begins with `prefix`, or None if that holds more than labels."""
    prefix = prefix.lstrip("\0")  # the hole that logrotate's copytruncate leaves
    return _source_of(prefix) if len(prefix) <= _MAX_PREFIX else None


class Marks:
    """The marks that the runs in one log have announced."""

    def __init__(self) -> None:
        self.known: set[str] = set()
        self._sources: set[Source] = set()
        self._unended: Counter[str] = Counter()  # a run's hosts may each announce its mark
        self._starting: dict[str, Source] = {}
        self._serving: dict[str, Source] = {}  # the marks of runs that clients may have reached

    def note_other_text(self) -> None:
        if self._starting:
            self._serving |= self._starting
            self._starting.clear()

    def take_boundary(self, mark: str, source: Source, *, starts: bool) -> bool:
        """Take a run's first or last line. Return whether it can be trusted."""
        if mark not in self.known and _is_under(source, {*self._serving.values()}):
            return False
        self.known.add(mark)
        self._sources.add(source)
        self._unended[mark] += 1 if starts else -1
        if self._unended[mark] <= 0:  # a log may begin in the middle of a run
            self._starting.pop(mark, None)
            self._serving.pop(mark, None)
        elif mark not in self._serving:
            self._starting.setdefault(mark, source)
        return True

    def are_required(self, source: Source) -> bool:
        return bool(self._sources) and _is_under(source, self._sources)


def _is_under(source: Source, others: set[Source]) -> bool:
    return any(source[:length] in others for length in range(len(source) + 1))
