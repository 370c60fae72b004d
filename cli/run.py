"""`tokensan run`: the flags, and the environment that carries the probes into the command."""

import importlib.util
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tokensan.cli.supervisor import supervise
from tokensan.cli.supervisor.processes import end_like
from tokensan.tracer.settings import ON_OFF, OPTIONS, SettingsError, read_settings, settings
from tokensan.tracer.write import supervisor_link
from tokensan.tracer.write.runs import run_variables, with_usable_folder

STARTUP_FOLDER = Path(__file__).with_name("startup")
# What the probes import besides torch, Triton and the standard library. All run as pure Python.
LENT_LIBRARIES = ("cachetools", "structlog", "typing_extensions")


def _setting_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(OPTIONS):
        text = f"{option.help} [{option.variable}]"
        if option.kind is ON_OFF:
            flag = click.option(f"{option.flag}/--no-{option.flag[2:]}", default=None, help=text)
        else:
            flag = click.option(option.flag, metavar=option.kind.metavar, help=text)
        function = flag(function)
    return function


@click.command(context_settings={"allow_interspersed_args": False})
@_setting_flags
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], **flags: str | bool | None) -> None:
    """Run COMMAND with its token ids guarded, in every process that it starts.

    \b
        tokensan run -- vllm serve Qwen/Qwen3-0.6B
        tokensan run --policy assert -- pytest

    Exits with the command's status, except that 0 becomes 70 if a fault stopped the engine.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # before the command has started too
    if supervisor_link.is_supervised():
        os.environ.pop("TOKENSAN_RUN_ID", None)  # a run inside a run is a run of its own
    given = {name: str(value) for name, value in flags.items() if value is not None}
    try:
        config = with_usable_folder(read_settings(os.environ, given))
    except SettingsError as error:
        raise click.UsageError(str(error)) from None
    os.environ.update(run_variables(config, os.environ))
    settings.cache_clear()
    end_like(supervise(command, settings(), _hook_variables()))


def _hook_variables() -> dict[str, str]:
    libraries = []
    for name in LENT_LIBRARIES:
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.origin is not None:
            folder = Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]
            libraries.append(f"{name}={folder}")
    # An empty entry would put the working directory on the path.
    python_path = filter(None, (str(STARTUP_FOLDER), os.environ.get("PYTHONPATH")))
    return {
        "PYTHONPATH": os.pathsep.join(python_path),
        "TOKENSAN_LIBRARIES": os.pathsep.join(libraries),
    }
