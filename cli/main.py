"""The `tokensan` command group. Each subcommand is the module of its name."""

import importlib

import click

SUBCOMMANDS = ("run", "explain", "serve", "demo", "export", "policy", "replay", "doctor")


class LazyGroup(click.Group):
    """Imports a subcommand when it is used, so that `run` never pays for `serve`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in SUBCOMMANDS:
            return None
        module = importlib.import_module(f"tokensan.cli.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tokensan")
def main() -> None:
    """A sanitizer for token ids in LLM servers."""
