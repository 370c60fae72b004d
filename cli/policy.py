"""`tokensan policy`: shows or switches the policy of a running server."""

import os
import time
from pathlib import Path

import click

from tokensan.tracer.policies import Policy
from tokensan.tracer.settings import DEFAULT_TRACE_ROOT, POLICY, read_policy_file
from tokensan.tracer.write import switch


def _parse_policy(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> Policy | None:
    try:
        return None if text is None else Policy(POLICY.parse(text))
    except KeyError:
        raise click.BadParameter(f"{text!r}; expected {POLICY.expected}") from None


@click.command()
@click.argument("new_policy", metavar=POLICY.metavar, required=False, callback=_parse_policy)
@click.option(
    "--trace-dir",
    type=click.Path(path_type=Path, readable=False),
    envvar="TOKENSAN_TRACE_DIR",
    default=DEFAULT_TRACE_ROOT,
    help=f"The server's trace folder. Default: ./{DEFAULT_TRACE_ROOT}. [TOKENSAN_TRACE_DIR]",
)
@click.option("--run-id", metavar="ID", help="Which run, if several are running there.")
def policy(new_policy: Policy | None, trace_dir: Path, run_id: str | None) -> None:
    """Show a running server's policy, or switch it without a restart.

    Every step that starts after this command has returned uses the new policy.
    """
    try:
        running = _find_switches(Path(os.path.expanduser(trace_dir)), run_id)
        if new_policy is None:
            click.echo("\n".join(map(_describe, running)))
            return
        if len(running) > 1:
            runs = ", ".join(map(switch.run_id_of, running))
            raise click.ClickException(
                f"several servers are running; pick one with --run-id: {runs}"
            )
        (path,) = running
        if followed := switch.followed_file(path):
            raise click.ClickException(f"this server follows {followed}; write {new_policy} there")
        previous = switch.read_switch(path)
        switch.write_switch(path, new_policy)
    except PermissionError:
        raise click.ClickException(
            f"permission denied in {trace_dir}: only the user who owns the trace folder, "
            "and runs the server, can switch its policy"
        ) from None
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot switch the policy in {trace_dir}: {error}") from None
    time.sleep(switch.LOOK_SECONDS)  # by now the server's last look has expired
    change = "was already" if previous is new_policy else f"switched from {previous} to"
    click.echo(f"run {switch.run_id_of(path)}: policy {change} {new_policy}")


def _describe(path: Path) -> str:
    run, followed = f"run {switch.run_id_of(path)}", switch.followed_file(path)
    if followed is None:
        return f"{run}: policy {switch.read_switch(path)}"
    try:
        return f"{run}: policy {read_policy_file(followed)}, from {followed}"
    except (OSError, ValueError):
        return f"{run}: keeps its last policy, since {followed} names none"


def _find_switches(folder: Path, run_id: str | None) -> list[Path]:
    try:
        running = switch.running_switches(folder)
    except (FileNotFoundError, NotADirectoryError):
        running = []
    running = [path for path in running if run_id in (None, switch.run_id_of(path))]
    if not running:
        which = f" with run id {run_id}" if run_id else ""
        raise click.ClickException(
            f"no running server{which} has its trace in {folder}; "
            "give --trace-dir the folder that the server named when it started"
        )
    return running
