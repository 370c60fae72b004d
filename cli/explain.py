"""`tokensan explain`: reports the incidents in traces and logs."""

import math
import os
import re
import sys
import time

import click

from tokensan.cli.traces import Refusal, load_trace, note
from tokensan.tracer.read.incidents import Trace
from tokensan.tracer.read.schema import seconds
from tokensan.tracer.read.tally import Tally
from tokensan.tracer.report.gaps import Gaps
from tokensan.tracer.report.json_report import render_json
from tokensan.tracer.report.markdown_report import render_markdown
from tokensan.tracer.report.overview import Overview
from tokensan.tracer.report.text_report import render_overview
from tokensan.tracer.report.timeline import BARS
from tokensan.tracer.text import counted

_AGO = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_PLAIN_BARS = str.maketrans(BARS, ".:-=+*%#@")


def _moment(context: click.Context, parameter: click.Parameter, text: str | None) -> float:
    if text is None:
        return -math.inf if parameter.name == "since" else math.inf
    if ago := _AGO.fullmatch(text.strip()):
        return time.time() - float(ago[1]) * _UNITS[ago[2]]
    if (moment := seconds(text.strip())) is None:
        raise click.BadParameter(
            f"{text!r}; expected an age (90s, 30m, 1h, 2d) or 2026-01-05T09:15"
        )
    return moment


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print every incident as JSON.")
@click.option("--markdown", is_flag=True, help="Print a bug report for upstream.")
@click.option("--check", is_flag=True, help="Exit 1 on an incident, and 2 if one may be missing.")
@click.option(
    "--since", metavar="TIME", callback=_moment, help="From an age (1h) or a UTC time on."
)
@click.option("--until", metavar="TIME", callback=_moment, help="Up to an age or a UTC time.")
@click.option("--request", metavar="ID", help="Only this request, by client's or engine's id.")
def explain(
    paths: tuple[str, ...],
    as_json: bool,
    markdown: bool,
    check: bool,
    request: str | None,
    since: float,
    until: float,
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
    if since > until:
        raise click.UsageError("--since is later than --until")
    tally = Tally()
    trace = load_trace(paths or ("-",), since, until, tally)
    gaps = list(Gaps(trace, tally, request, to_share=markdown))
    try:
        if as_json:
            incidents = [each for each in trace if request is None or each.concerns(request)]
            found = not all(each.is_notice for each in incidents)
            sys.stdout.buffer.writelines(render_json(incidents))
            sys.stdout.buffer.flush()
            for gap in gaps:
                note(f"warning: {gap}")
            if request is None and (repeats := trace.history.repeated_faults.total()):
                note(f"{counted(repeats, 'more fault record')} were counted and not written")
                found = True
        else:
            overview = Overview(trace, request=request, gaps=gaps, to_share=markdown)
            color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
            _print(
                render_markdown(overview) if markdown else render_overview(overview, color=color)
            )
            found = overview.has_faults
    except BrokenPipeError:
        raise  # click ends quietly
    except OSError as error:
        raise Refusal(f"cannot write the report: {error.strerror}") from None
    if check and not found:
        _refuse_if_in_doubt(trace, tally, gaps)
    sys.exit(1 if check and found else 0)


def _refuse_if_in_doubt(trace: Trace, tally: Tally, gaps: list[str]) -> None:
    doubts = ["some records could not be read"] * tally.is_incomplete
    if trace.history.has_failed_probes or tally.probe_warnings:
        doubts.append("a probe failed, so ids may have passed unchecked")
    if doubts := doubts + gaps:
        raise Refusal("--check cannot pass:" + "".join(f"\n  {doubt}" for doubt in doubts))


def _has_input() -> bool:
    """Return whether standard input holds anything: a forgotten PATH must not pass as clean."""
    peek = getattr(sys.stdin.buffer, "peek", None)
    return peek is None or bool(peek(1))


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    if BARS.encode(encoding, "replace").decode(encoding) != BARS:
        text = text.translate(_PLAIN_BARS)
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))
