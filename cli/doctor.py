"""`tokensan doctor`: what is installed, and which probes would attach."""

import os

import click

from tokensan.cli import examination
from tokensan.tracer.settings import SettingsError, read_settings


@click.command()
@click.option("--check", is_flag=True, help="Exit with 1 if anything would not attach or work.")
def doctor(check: bool) -> None:
    """Show what is installed and which probes would attach.

    Needs no GPU and loads no model. Run it in the environment of the server.
    """
    try:
        config = read_settings(os.environ)
    except SettingsError as error:
        raise click.ClickException(str(error)) from None
    problems = 0
    for title, lines in examination.examine(config):
        click.secho(title, bold=True)
        for line in lines:
            problems += line.is_problem
            click.secho(f"  {line.name:<26} {line.text}", fg="red" if line.is_problem else None)
    click.echo(f"{problems or 'no'} problem{'s' * (problems != 1)} found")
    if check and problems:
        raise SystemExit(1)
