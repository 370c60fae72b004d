"""Reading a trace on behalf of a command."""

import contextlib
import math
from collections.abc import Iterable

import click

from tokensan.tracer.read.incidents import Trace
from tokensan.tracer.read.limits import GIVE_LESS
from tokensan.tracer.read.reader import read_records
from tokensan.tracer.read.schema import TraceError
from tokensan.tracer.read.tally import Tally
from tokensan.tracer.report.gaps import unread_fallbacks
from tokensan.tracer.text import printable

_MAX_HINTS = 8


class Refusal(click.ClickException):
    """An error that exits with 2, since 1 means that there is a fault."""

    exit_code = 2


def note(message: str) -> None:
    click.echo(f"tokensan: {message}", err=True)


def load_trace(
    paths: Iterable[str],
    since: float = -math.inf,
    until: float = math.inf,
    tally: Tally | None = None,
) -> Trace:
    """Read a whole trace, and say what was skipped. A refusal comes before any output."""
    tally = tally or Tally()
    trace = None
    try:
        with contextlib.suppress(MemoryError):  # leaving the block frees the records
            trace = Trace(read_records(paths, tally), since, until)
    except TraceError as error:
        elsewhere = unread_fallbacks(tally, (), since).values()
        hints = [f"; its records went to {printable(folder, 1000)}" for folder in elsewhere]
        raise Refusal("".join([str(error), *hints[:_MAX_HINTS]])) from None
    if trace is None:
        raise Refusal(f"the input does not fit in this machine's memory; {GIVE_LESS}")
    for message in tally.notes():
        note(message)
    return trace
