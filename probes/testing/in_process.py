"""`activate`: turns the guard on in a process that is already running, such as a notebook."""

import contextlib
import os
from pathlib import Path
from typing import Any

from tokensan.probes.attaching import activation
from tokensan.probes.pytorch.checks.faults import shows_reports
from tokensan.probes.pytorch.errors import uncaught
from tokensan.probes.sessions.session import drain_all
from tokensan.probes.testing.injection import inject
from tokensan.tracer.read.incidents import Trace
from tokensan.tracer.read.reader import read_records
from tokensan.tracer.report.json_report import summary
from tokensan.tracer.settings import OPTIONS, POLICY, new_run_id, read_settings, settings
from tokensan.tracer.write import switch, writer
from tokensan.tracer.write.runs import join_unsupervised_run, run_variables


class Activation:
    """A run of the guard in this process. It lasts until `close`, or the end of a `with`."""

    inject = staticmethod(inject)

    def __init__(self, flags: dict[str, str]) -> None:
        config = read_settings(os.environ, {"run_id": new_run_id(), **flags})
        variables, self._undo = run_variables(config, os.environ), contextlib.ExitStack()
        self._undo.callback(_restore, {name: os.environ.get(name) for name in variables})
        os.environ.update(variables)
        settings.cache_clear()
        self._undo.callback(join_unsupervised_run())
        self._config = settings()
        self.trace_dir: Path = self._config.trace_dir
        if not shows_reports.is_set():
            shows_reports.set()
            self._undo.callback(shows_reports.clear)
        if not activation.is_active():
            self._undo.callback(activation.detach_all)
        self._undo.callback(writer.flush)
        self._undo.callback(drain_all)
        activation.attach_all()

    def __enter__(self) -> "Activation":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        uncaught.explain(error)
        self.close()

    def close(self) -> None:
        """Take the probes off, unless they were on before, and bring the old settings back."""
        self._undo.close()

    def set_policy(self, policy: str) -> None:
        """Switch the policy, from the next step or call on."""
        switch.write_switch(switch.switch_path(self._config), POLICY.parse(policy))
        switch.look_again()

    @property
    def incidents(self) -> list[dict[str, Any]]:
        """This run's incidents so far, as `tokensan explain --json` gives them."""
        drain_all()
        records = read_records([self.trace_dir])
        trace = Trace(each for each in records if each["run_id"] == self._config.run_id)
        return [summary(incident) for incident in trace if not incident.is_notice]


def activate(
    policy: str | None = None, trace_dir: str | os.PathLike[str] | None = None, **others: object
) -> Activation:
    """Guard this process as `tokensan run` would, and put each report on its error.

    `others` are further settings by name, such as `check_indices=True`.
    """
    if unknown := others.keys() - {option.name for option in OPTIONS}:
        raise TypeError(f"activate() has no setting {', '.join(sorted(unknown))}")
    given = {"policy": policy, "trace_dir": trace_dir and os.fspath(trace_dir), **others}
    return Activation({name: str(value) for name, value in given.items() if value is not None})


def _restore(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    settings.cache_clear()
