"""`tokensan doctor`: what is installed, and which probes would attach."""

import os

import click

from tokensan.cli.doctor import examination
from tokensan.tracer.settings import SettingsError, read_settings


@click.command()
@click.option("--check", is_flag=True, help="Exit with 1 if anything would not attach or work.")
@click.option(
    "--self-test",
    is_flag=True,
    help="Run the guard's kernels on this machine's GPU instead, and exit with 1 if one is wrong.",
)
def doctor(check: bool, self_test: bool) -> None:
    """Show what is installed and which probes would attach.

    Needs no GPU and loads no model. Run it in the environment of the server.
    """
    if self_test:
        raise SystemExit(1 if _self_test() else 0)
    try:
        config = read_settings(os.environ)
    except SettingsError as error:
        raise click.ClickException(str(error)) from None
    problems, untested = 0, []
    for title, lines in examination.examine(config):
        click.secho(title, bold=True)
        for line in lines:
            problems += line.is_problem
            untested += [line.untested] if line.untested else []
            click.secho(f"  {line.name:<26} {line.text}", fg="red" if line.is_problem else None)
    _conclude(problems)
    for engine in untested:
        click.secho(f"tokensan has not been tested with {engine}, whatever attaches", fg="yellow")
    if check and problems:
        raise SystemExit(1)


def _self_test() -> int:
    """Print the results as a Markdown table, and return how many are problems."""
    import torch

    has_gpu = torch.cuda.is_available()
    os.environ["TRITON_INTERPRET"] = "0" if has_gpu else "1"  # Triton reads it as it is imported
    try:
        from tokensan.cli.doctor import self_test
    except ImportError as error:
        raise click.ClickException(f"the device path needs Triton: {error}") from None
    device = torch.empty(0, device="cuda" if has_gpu else "cpu").device
    click.echo(f"{self_test.describe(device)}\n")
    click.echo(f"| {'Check':<42} | Result |\n|{'-' * 44}|--------|")
    problems = 0
    for result in self_test.results(device):
        problems += result.is_problem
        row = f"| {result.check:<42} | {result.text:<6} |"
        click.secho(row, fg="red" if result.is_problem else None)
    click.echo()
    _conclude(problems)
    return problems


def _conclude(problems: int) -> None:
    click.echo(f"{problems or 'no'} problem{'s' * (problems != 1)} found")
