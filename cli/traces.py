"""Reading a trace on behalf of a command."""

import math
from collections.abc import Iterable

import click

from tokensan.tracer.read.incidents import Trace
from tokensan.tracer.read.reader import Tally, read_records
from tokensan.tracer.read.schema import TraceError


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
    try:
        trace = Trace(read_records(paths, tally), since, until)
    except TraceError as error:
        raise Refusal(str(error)) from None
    for message in tally.notes():
        note(message)
    return trace
