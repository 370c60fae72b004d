"""`tokensan explain`: reports the incidents in traces and logs."""

import os
import sys

import click

from tokensan.cli.traces import Refusal, load_trace, note
from tokensan.tracer.report.json_report import render_json
from tokensan.tracer.report.markdown_report import render_markdown
from tokensan.tracer.report.overview import Overview
from tokensan.tracer.report.text_report import render_overview
from tokensan.tracer.text import counted


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print every incident as JSON.")
@click.option("--markdown", is_flag=True, help="Print a bug report for upstream.")
@click.option("--check", is_flag=True, help="Exit 1 if there is an incident.")
@click.option("--request", metavar="ID", help="Only this request, by client's or engine's id.")
def explain(
    paths: tuple[str, ...], as_json: bool, markdown: bool, check: bool, request: str | None
) -> None:
    """Report the incidents in trace files, trace folders or logs. - is standard input.

    \b
        tokensan explain tokensan-traces
        kubectl logs my-pod --previous | tokensan explain -

    Exits 2 if a PATH cannot be read.
    """
    if as_json and markdown:
        raise click.UsageError("give --json or --markdown, not both")
    if not paths and (sys.stdin is None or sys.stdin.isatty() or not _has_input()):
        raise click.UsageError(
            "give a PATH: a trace file, a folder, a log, or - for standard input"
        )
    trace = load_trace(paths or ("-",))
    try:
        if as_json:
            incidents = [each for each in trace if request is None or each.concerns(request)]
            found = not all(each.is_notice for each in incidents)
            sys.stdout.buffer.writelines(render_json(incidents))
            sys.stdout.buffer.flush()
            if request is None and (repeats := trace.history.repeated_faults.total()):
                note(f"{counted(repeats, 'more fault record')} were counted and not written")
                found = True
        else:
            overview = Overview(trace, request=request)
            color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
            _print(
                render_markdown(overview) if markdown else render_overview(overview, color=color)
            )
            found = overview.has_faults
    except BrokenPipeError:
        raise  # click ends quietly
    except OSError as error:
        raise Refusal(f"cannot write the report: {error.strerror}") from None
    sys.exit(1 if check and found else 0)


def _has_input() -> bool:
    """Return whether standard input holds anything: a forgotten PATH must not pass as clean."""
    peek = getattr(sys.stdin.buffer, "peek", None)
    return peek is None or bool(peek(1))


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))
