"""The start and end of a run, whose processes all share one id and one trace folder."""

import atexit
import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Mapping

from tokensan.tracer.records import Event
from tokensan.tracer.settings import Settings, settings
from tokensan.tracer.write import fallback, log_mark, switch, trace_file
from tokensan.tracer.write.server_facts import settings_in_force
from tokensan.tracer.write.writer import emit, end_run, flush, say

ENGINE_STOPPED_STATUS = 70  # EX_SOFTWARE


def with_usable_folder(config: Settings) -> Settings:
    """Return `config`, with a temporary folder if its trace folder cannot be written."""
    try:
        trace_file.check_writable(config.trace_dir)
        return config
    except OSError as error:
        problem = f"cannot write the trace in {config.trace_dir} ({error.strerror or error})"
    try:
        stand_in = fallback.fallback_folder(config)
        trace_file.check_writable(stand_in)
    except OSError:
        return config  # the writer says so, and keeps trying
    fallback.leave_note(config, stand_in)
    say(f"warning: {problem}; writing to {stand_in} instead")
    return dataclasses.replace(config, trace_dir=stand_in)


def run_variables(config: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    """Return what to add to `environ` so that children, and vLLM's Ray workers, join the run."""
    variables = config.variables()
    prefixes = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
    variables[prefixes] = _listing(environ.get(prefixes, ""), "TOKENSAN_")
    if "VLLM_PLUGINS" in environ:  # an allow-list; while it is unset, every plugin loads
        variables["VLLM_PLUGINS"] = _listing(environ["VLLM_PLUGINS"], "tokensan")
    if environ.get("SGLANG_PLUGINS"):  # likewise, and also while it is empty
        variables["SGLANG_PLUGINS"] = _listing(environ["SGLANG_PLUGINS"], "tokensan")
    return variables


def _listing(comma_separated: str, item: str) -> str:
    return ",".join(dict.fromkeys([*filter(None, comma_separated.split(",")), item]))


def record_run_start(program: str, *, marks_log: bool = True) -> None:
    """Record the run's start, with only the program's name: arguments hold API keys and prompts."""
    from importlib import metadata

    versions = {}
    with contextlib.suppress(metadata.PackageNotFoundError):
        versions["tokensan"] = metadata.version("tokensan")
    if marks_log:
        say(log_mark.opening(settings().run_id))
    name = os.path.basename(program) or None
    emit(Event.RUN_START, versions=versions, program=name, settings=settings_in_force())
    flush()  # a supervisor must have no thread when it starts its command


def join_unsupervised_run(*, marks_log: bool = False) -> Callable[[], None]:
    """Do the supervisor's part where there is none, and return what ends the run before exit.

    `marks_log` is for a server, whose clients' text may reach its log. Raises `SettingsError`.
    """
    os.environ.update(run_variables(with_usable_folder(settings()), os.environ))
    settings.cache_clear()
    config, first, release = settings(), True, contextlib.ExitStack()
    atexit.register(release.close)
    with contextlib.suppress(OSError):
        first = not switch.is_running(switch.switch_path(config))
        release.callback(switch.release_switch, config, switch.hold_switch(config))
    if first:
        record_run_start(sys.argv[0] if sys.argv else "", marks_log=marks_log)
        release.callback(_end_own_run, config, os.getpid())
    return release.close


def _end_own_run(config: Settings, starter: int) -> None:
    if os.getpid() == starter:  # a forked child runs its parent's exit handlers too
        end_run(config)
