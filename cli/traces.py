"""Reading a trace on behalf of a command."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import click

from tokensan.tracer.read.entry import Batch
from tokensan.tracer.read.reader import Tally, TraceError, read_batches

Loaded = TypeVar("Loaded")


class Refusal(click.ClickException):
    """Exit status 1 is kept for "there is a fault"."""

    exit_code = 2


def note(message: str) -> None:
    click.echo(f"tokensan: {message}", err=True)


def load_trace(paths: Iterable[str], into: Callable[[Iterable[Batch]], Loaded]) -> Loaded:
    """`into` reads to the end, so a refusal comes before any output. Says what was skipped."""
    tally = Tally()
    try:
        trace = into(read_batches(paths, tally))
    except TraceError as error:
        raise Refusal(str(error)) from None
    for message in tally.notes():
        note(message)
    return trace
