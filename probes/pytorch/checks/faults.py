"""Tells a program of a fault through its errors, and keeps their types and texts as they are."""

import json
import threading
from typing import NamedTuple

from tokensan.probes.attaching.own_errors import dispensable
from tokensan.probes.guard.crashes import SEEN
from tokensan.probes.guard.errors import InvalidTokenError, RuntimeInvalidTokenError, error_for
from tokensan.probes.guard.sites import Index
from tokensan.probes.guard.verdict import Verdict
from tokensan.probes.pytorch.context.reading import text_of
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Record
from tokensan.tracer.write.processors import json_line
from tokensan.tracer.write.switch import current_policy

NOTE_PREFIX = "tokensan: "
_NOUNS: dict[object, str] = {Index.LABEL: "label", Index.OTHER: "index"}
_ALSO_OURS: dict[type, type[InvalidTokenError]] = {
    IndexError: InvalidTokenError,
    RuntimeError: RuntimeInvalidTokenError,
}

shows_reports = threading.Event()  # set by `activate`, where no supervisor prints them


class Fault(NamedTuple):
    """A bad index or a broken row that a call outside an engine has met, and that is recorded."""

    verdict: Verdict
    record: Record

    def sentence(self) -> str:
        noun, table = _NOUNS.get(self.record.get("index"), "token id"), self.record.get("module")
        where = f", in the table {table}" if table else ""
        if (length := self.record.get("length")) is not None:
            where += f": the sequence has {length} tokens, and the limit is {self.record['limit']}"
        if (rank := self.record.get("rank")) is not None:
            where += f", on rank {rank}"
        return self.verdict.describe().replace("token id", noun, 1) + where

    def report(self) -> str | None:
        """Return the report to show, or None if that is left to a supervisor."""
        if shows_reports.is_set():
            with dispensable("the report on an error"):
                from tokensan.tracer.read.incidents import Incident  # a wrapped command may lack it
                from tokensan.tracer.report.text_report import render_incident

                return render_incident(Incident([json.loads(json_line(self.record))], None, None))
        return None

    def error(self, kind: type[InvalidTokenError], after: str = "") -> InvalidTokenError:
        """Return an error of our own, whose text follows `after`."""
        error = kind(f"{after}\n{NOTE_PREFIX}{self.sentence()}" if after else self.sentence())
        vars(error).update(vars(error_for(self.verdict)))
        add_report(error, self.report())
        return error

    def explain(self, error: BaseException) -> None:
        """Add this fault to an error that is about to end the program, a cell or a test."""
        if (report := self.report()) is None:
            _add_note(error, NOTE_PREFIX + self.sentence())
        add_report(error, report)

    def join(self, error: BaseException) -> None:
        """Add this fault to the error that PyTorch has just raised for it, as a note.

        A program that has asked for our errors, by `activate` or the policy `assert`, gets one
        that is an instance of the original's class too, and begins with the original's text.
        """
        vars(error)[SEEN], policy = True, current_policy()
        is_asked = policy is Policy.ASSERT or (shows_reports.is_set() and policy != Policy.TRACE)
        if is_asked and type(error) in _ALSO_OURS:
            ours = self.error(_ALSO_OURS[type(error)], after=text_of(error))
            raise ours.with_traceback(error.__traceback__) from None
        _add_note(error, NOTE_PREFIX + self.sentence())


def add_report(error: BaseException, report: str | None) -> None:
    """Put a report after an error's text, or in a note if the error makes its text itself."""
    if report is None:
        return
    vars(error).setdefault("report", report)
    if type(error).__str__ is BaseException.__str__ and [*map(type, error.args)] == [str]:
        error.args = (f"{error.args[0]}\n\n{report}",)
    else:
        _add_note(error, report)


def _add_note(error: BaseException, note: str) -> None:
    # Python 3.10 has no `add_note`, though pytest and IPython show notes there too.
    vars(error).setdefault("__notes__", []).append(note)
