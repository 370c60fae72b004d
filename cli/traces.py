"""Reading a trace on behalf of a command."""

from collections.abc import Iterable

import click

from tokensan.tracer.read.incidents import Trace
from tokensan.tracer.read.schema import TraceError


class Refusal(click.ClickException):
    """An error that exits with 2, since 1 means that there is a fault."""

    exit_code = 2


def note(message: str) -> None:
    click.echo(f"tokensan: {message}", err=True)


def load_trace(paths: Iterable[str]) -> Trace:
    """Read a whole trace, and say what was skipped. A refusal comes before any output."""
    from tokensan.tracer.read.reader import Tally, read_records  # `run` starts sooner without it

    tally = Tally()
    try:
        trace = Trace(read_records(paths, tally))
    except TraceError as error:
        raise Refusal(str(error)) from None
    for message in tally.notes():
        note(message)
    return trace
