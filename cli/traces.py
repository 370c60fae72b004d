"""Reading a trace on behalf of a command."""

from collections.abc import Iterable

import click

from tokensan.tracer.incidents import Trace, assemble
from tokensan.tracer.reader import Tally, TraceError, read_records


class Refusal(click.ClickException):
    """Exit status 1 is kept for "there is a fault"."""

    exit_code = 2


def note(message: str) -> None:
    click.echo(f"tokensan: {message}", err=True)


def load_trace(paths: Iterable[str]) -> Trace:
    """Says on standard error what was skipped."""
    tally = Tally()
    try:
        trace = assemble(read_records(paths, tally))
    except TraceError as error:
        raise Refusal(str(error)) from None
    for message in tally.notes():
        note(message)
    return trace
