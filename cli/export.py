"""`tokensan export`: sends a trace to a collector, or writes a file for Jaeger's upload page."""

import contextlib
import itertools
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Sequence

import click

from tokensan.cli.traces import Refusal, load_trace, note
from tokensan.exporters.destinations import Destination, ExportError, destinations
from tokensan.exporters.live import LiveSpans, warn_of_loss
from tokensan.exporters.outbox import BATCH_SIZE
from tokensan.exporters.spans import Span
from tokensan.exporters.stored import StoredSpans
from tokensan.tracer.read.follow import Follower
from tokensan.tracer.read.sources import STANDARD_INPUT, files_in, folders_under
from tokensan.tracer.text import counted, printable

_POLL_SECONDS = 0.1
_EXIT_PATIENCE = 4.0
# A whole flood would make gigabytes of spans, which no browser opens.
_FILE_LIMIT = 10_000


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--output",
    "-o",
    metavar="FILE",
    help="Write a file for Jaeger's upload page, and send nothing. - is standard output.",
)
@click.option("--follow", is_flag=True, help="Keep sending new incidents, until stopped.")
@click.option(
    "--limit",
    type=click.IntRange(min=0),
    metavar="N",
    help=f"At most N incidents of each cause and site; 0 is all. Default: {_FILE_LIMIT:,} with "
    "--output, and otherwise all.",
)
def export(paths: tuple[str, ...], output: str | None, follow: bool, limit: int | None) -> None:
    """Export the incidents in trace files, trace folders or logs. - is standard input.

    \b
        OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4317 tokensan export tokensan-traces
        tokensan export tokensan-traces --output incidents.json

    Exits 1 if a collector did not take the spans, and 2 if a PATH or a setting is bad.
    """
    if follow and output is not None:
        raise click.UsageError("give --follow or --output, not both")
    if follow and limit is not None:
        raise click.UsageError("give --follow or --limit, not both")
    if follow and STANDARD_INPUT in paths:
        raise click.UsageError("--follow needs a file or a folder, not standard input")
    if follow:
        _follow(paths, _collectors())
    elif output is None:
        _send(paths, _collectors(), limit or 0)
    else:
        _write(paths, output, _FILE_LIMIT if limit is None else limit)


def _collectors() -> list[Destination]:
    try:
        targets = destinations(os.environ)
    except ExportError as error:
        raise Refusal(str(error)) from None
    if not targets:
        raise Refusal(
            "nowhere to send spans: set OTEL_EXPORTER_OTLP_ENDPOINT, or give --output FILE "
            "(OTEL_SDK_DISABLED=true and OTEL_TRACES_EXPORTER=none also turn sending off)"
        )
    return targets


def _send(paths: Sequence[str], targets: Sequence[Destination], limit: int) -> None:
    from tokensan.exporters.collector import Collector

    try:
        collectors = [Collector(target, console=sys.stdout) for target in targets]
    except ExportError as error:
        raise Refusal(str(error)) from None
    stored, sent = StoredSpans(load_trace(paths), limit), 0
    try:
        for batch in _batches(iter(stored)):
            for collector in collectors:
                collector.send(batch)
            sent += len(batch)
    except ExportError as error:
        sent += len(batch) - (error.lost or len(batch))
        so_far = f"{counted(sent, 'span')} had been sent" if sent else "none was confirmed"
        raise click.ClickException(f"{str(error).rstrip('.')}; {so_far}") from None
    note(f"sent {counted(sent, 'span')} to {' and '.join(map(str, targets))}: {stored.totals()}")
    _note_left_out(stored, limit)


def _note_left_out(stored: StoredSpans, limit: int) -> None:
    if stored.left_out:
        note(
            f"left out {counted(stored.left_out, 'incident')}, beyond the oldest {limit:,} of "
            "their cause and site; --limit 0 exports all"
        )


def _batches(spans: Iterator[Span]) -> Iterator[list[Span]]:
    return iter(lambda: list(itertools.islice(spans, BATCH_SIZE)), [])


def _write(paths: Sequence[str], output: str, limit: int) -> None:
    from tokensan.exporters.jaeger_file import write_jaeger_file

    name = "standard output" if output == "-" else printable(output, 1000)
    if output != "-" and _is_among(output, paths):
        raise Refusal(f"{name} is part of the trace being read; choose another --output")
    stored = StoredSpans(load_trace(paths), limit)
    try:
        with open(1 if output == "-" else output, "wb", opener=_open_privately) as file:
            count = write_jaeger_file(stored, file)
    except BrokenPipeError:
        raise  # click ends quietly
    except OSError as error:
        raise Refusal(f"cannot write {name}: {error.strerror}") from None
    note(f"wrote {counted(count, 'span')} to {name}: {stored.totals()}")
    _note_left_out(stored, limit)
    if count:
        note("to open it in Jaeger: Search, then Upload (or JSON File)")


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _is_among(output: str, paths: Iterable[str]) -> bool:
    for path in paths:
        with contextlib.suppress(OSError):
            folders = folders_under(path) if os.path.isdir(path) else ()
            files = [path, *(file for folder in folders for file in files_in(folder)[0])]
            if any(os.path.samefile(file, output) for file in files):
                return True
    return False


def _follow(paths: Sequence[str], targets: Sequence[Destination]) -> None:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, frame: signals.append(number))
    spans = LiveSpans(targets, lambda count, reason: warn_of_loss(reason, paths))
    followers = [Follower(path) for path in paths]
    for path in paths:
        waiting = "" if os.path.exists(path) else ", which does not exist yet"
        note(f"following {printable(path, 1000)}{waiting}")

    def poll() -> None:
        for follower in followers:
            skipped = follower.skipped
            for record in follower.poll():
                spans.feed(record)
            if follower.skipped and not skipped:
                note("skipping lines with no readable record; `tokensan explain` says why")

    while not signals:
        if not spans.is_backed_up:  # the disk holds a backlog better than memory does
            poll()
            spans.tick()
        time.sleep(_POLL_SECONDS)
    poll()
    spans.close(_EXIT_PATIENCE)
    if any(follower.behind for follower in followers):
        warn_of_loss("stopped before the end of the trace", paths)
    if skipped := sum(follower.skipped for follower in followers):
        note(f"skipped {counted(skipped, 'line')} with no readable record")
