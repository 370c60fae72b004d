"""`tokensan demo`: both founding failures on real servers, unguarded and under each policy."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from tokensan.cli.demo.scenario import Scenario, Setup
from tokensan.cli.demo.server import TOKENSAN, without_our_settings
from tokensan.cli.extras import require_engine
from tokensan.cli.traces import load_trace
from tokensan.engine.config import DEFECTS
from tokensan.engine.errors import ConfigError
from tokensan.tracer.records import TRACE_FILE_NAME
from tokensan.tracer.report.text_report import render_incident

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNGUARDED = "unguarded"
POLICIES = (UNGUARDED, "trace", "assert", "clamp", "drop")
_SERVERS_AT_ONCE = 2

_INTRODUCTION = """\
Each scenario starts a server with a historical defect. Two bystanders are streaming, and a third
client hangs up, when a request asks for "yes" or "no" with min_tokens=10. That masks every logit.
"""


@click.command()
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A name or a folder.")
@click.option("--tiny", is_flag=True, help="Use a tiny random model, which needs no download.")
@click.option("--defect", "defects", multiple=True, type=click.Choice(DEFECTS), help="Only these.")
@click.option(
    "--policy", "policies", multiple=True, type=click.Choice(POLICIES), help="Only these."
)
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="A new folder for the artefacts.  [default: one under ./tokensan-traces]",
)
def demo(
    model: str, tiny: bool, defects: tuple[str, ...], policies: tuple[str, ...], output: Path | None
) -> None:
    """Show one request killing a server, each policy, and a NaN and a KV block healed."""
    require_engine()
    folder = output or Path("tokensan-traces", time.strftime("demo-%Y%m%d-%H%M%S"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise click.ClickException(f"{folder} is not empty")
        setup = _set_up(None if tiny else model, folder)
    except (ConfigError, OSError) as error:
        raise click.ClickException(str(error)) from None
    scenarios = [
        Scenario(setup, defect, None if policy == UNGUARDED else policy, folder / defect / policy)
        for defect in dict.fromkeys(defects or DEFECTS)
        for policy in dict.fromkeys(policies or POLICIES)
    ]
    click.echo(_INTRODUCTION)
    with ThreadPoolExecutor(_SERVERS_AT_ONCE) as pool:
        for number, played in enumerate(pool.map(Scenario.play, scenarios), 1):
            click.echo(f"[{number}/{len(scenarios)}] {played.folder}", err=True)

    click.echo(f"\n{_table(scenarios)}")
    reported = [each for each in scenarios if each.policy in ("trace", "drop")]
    for scenario in reported or [each for each in scenarios if each.policy]:
        click.secho(f"\n{scenario.defect}, policy {scenario.policy}:", bold=True)
        _show_incidents(scenario.folder)
    if not defects and any(each.policy == "drop" for each in scenarios):
        _show_healing(setup.model, folder / "nan")
        _show_audit(setup.model, folder / "audit")
    click.echo(f"\nRequests, responses, logs and traces are in {folder}")
    if reported:
        click.echo(f"Next: tokensan explain {reported[0].folder}")
    for scenario in scenarios:
        if scenario.is_alive != (scenario.policy in ("clamp", "drop")):
            raise click.ClickException(f"the scenario in {scenario.folder} did not go as it should")


def _show_healing(model: str, folder: Path) -> None:
    click.secho("\nA NaN, policy drop:", bold=True)
    wrapper = [*TOKENSAN, "run", "--policy", "drop", "--trace-dir", str(folder), "--"]
    command = [*wrapper, sys.executable, "-m", "tokensan.cli.demo.healing", model]
    done = subprocess.run(command, capture_output=True, text=True, env=without_our_settings())
    click.echo(done.stdout, nl=False)
    if done.returncode:
        raise click.ClickException(f"the request was not healed:\n{done.stderr[-2000:]}")
    _show_incidents(folder)


def _show_audit(model: str, folder: Path) -> None:
    click.secho("\nA request's first KV block is overwritten with another request's:", bold=True)
    program = [sys.executable, "-m", "tokensan.cli.demo.auditing", model]
    wrapper = [*TOKENSAN, "run", "--audit", "1", "--trace-dir", str(folder), "--"]
    answers = []
    for command in (program, [*wrapper, *program]):
        done = subprocess.run(command, capture_output=True, text=True, env=without_our_settings())
        if done.returncode:
            raise click.ClickException(f"the scene did not run:\n{done.stderr[-2000:]}")
        answers += done.stdout.splitlines()
    right, wrong, _, healed = answers
    click.echo(f"undisturbed:    {right}\nunguarded:      {wrong}\nwith --audit 1: {healed}")
    if healed != right:
        raise click.ClickException("the request was not healed")
    _show_incidents(folder)


def _show_incidents(folder: Path) -> None:
    for incident in load_trace([str(folder / TRACE_FILE_NAME)]):
        if not incident.is_notice:
            click.echo(render_incident(incident, color=sys.stdout.isatty()).rstrip())


def _set_up(model: str | None, folder: Path) -> Setup:
    from tokensan.engine.model.checkpoint import Checkpoint, locate
    from tokensan.engine.model.tiny import write_tiny_model

    try:
        path = None if model is None else locate(model)
    except ConfigError as error:
        if model != DEFAULT_MODEL:
            raise
        click.echo(error, err=True)
        path = None
    if path is None:
        click.echo("Using a tiny random model: the failures are the same, and the text is noise.\n")
    # The bystanders must still be running when the fault comes.
    tokens = 480 if path is None else 36
    path = path or write_tiny_model(folder / "tiny-model")
    vocab_size = Checkpoint(str(path)).vocab_size
    tile = max(8192, 2 * (vocab_size & -vocab_size))  # one that leaves padding lanes
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return Setup(str(path), tile, tokens, threads=min(max(cores // _SERVERS_AT_ONCE, 1), 4))


def _table(scenarios: list[Scenario]) -> str:
    rows = [("defect", "policy", "engine alive", "bystanders intact", "the faulty request")]
    rows += [
        (
            each.defect,
            each.policy or UNGUARDED,
            "yes" if each.is_alive else f"no (exit {each.exit_status})",
            f"{each.intact_bystanders} of {len(each.alone)}",
            _fate(each),
        )
        for each in scenarios
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))  # type: ignore[arg-type]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _fate(scenario: Scenario) -> str:
    answer = scenario.answers["faulty"]
    if answer.error is None:
        return f"{answer.status}, with the text {answer.text[:16]!r}..."
    if scenario.is_alive:
        return f"{answer.status}, failed alone"
    return f"{answer.status}, {answer.error}"
