"""Marks the records that a run prints, so that a client cannot pass its own text off as one.

The mark is a random word. A run prints it before its server takes a request, and again at its end.
"""

import os
import re

VARIABLE = "TOKENSAN_LOG_MARK"
FIELD = "log_mark"
BOUNDARY = re.compile(r"tokensan: run \S+ (?P<verb>starts|ends) \(log mark (?P<mark>\w+)\)")

_opened: dict[str, str] = {}  # the mark of each run that this process has started


def current() -> str | None:
    return os.environ.get(VARIABLE) or None


def opening(run_id: str) -> str:
    """Give this process and its children a mark, and return the message that announces it."""
    _opened[run_id] = os.environ[VARIABLE] = current() or os.urandom(8).hex()
    return f"run {run_id} starts (log mark {_opened[run_id]})"


def closing(run_id: str) -> str | None:
    """Return the message that ends a run's log, if this process began that log."""
    mark = _opened.pop(run_id, None)
    return mark and f"run {run_id} ends (log mark {mark})"
