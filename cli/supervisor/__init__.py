"""One supervised run, from the command's start to the exit status."""

import contextlib
import os
import shutil
from collections.abc import Mapping, Sequence

from tokensan.cli.supervisor.monitor import Monitor
from tokensan.cli.supervisor.processes import Command
from tokensan.tracer.records import Event
from tokensan.tracer.settings import Settings
from tokensan.tracer.write import supervisor_link, switch
from tokensan.tracer.write.runs import ENGINE_STOPPED_STATUS, record_run_start
from tokensan.tracer.write.writer import emit, flush, say

NOT_EXECUTABLE, NOT_FOUND = 126, 127


def supervise(arguments: Sequence[str], config: Settings, hook: Mapping[str, str]) -> int:
    """Run the command with the variables in `hook` added, and return the status for `end_like`."""
    with contextlib.ExitStack() as stack:
        receiver = stack.enter_context(contextlib.closing(supervisor_link.Receiver()))
        os.environ.update(receiver.variables())
        with contextlib.suppress(OSError):  # with nowhere to write, there is no switching
            stack.callback(switch.release_switch, config, switch.hold_switch(config))
        monitor = Monitor(config, receiver)
        # What is no program may be a whole command line in quotes, with its secrets.
        record_run_start(shutil.which(arguments[0]) or "")
        try:
            command = Command(arguments, {**os.environ, **hook})
        except OSError as error:
            say(f"cannot run {arguments[0]}: {error.strerror}")
            status = NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE
            emit(Event.RUN_END, exit_status=status)
            return status

        monitor.start()
        status = command.wait()
        left = command.wait_for_leftovers()
        if left and command.was_stopped:
            say(f"stopped {_processes(command.stop_leftovers())} that the command left running")
        elif left:
            say(
                f"the command left {_processes(left)} running; "
                "later incidents are in the trace, and not in this report"
            )
        monitor.stop()
        if status == 0 and monitor.summary.engine_stopped:
            status = ENGINE_STOPPED_STATUS
        emit(Event.RUN_END, exit_status=status if status >= 0 else 128 - status)
        flush()
        monitor.finish()
        return status


def _processes(count: int) -> str:
    return f"{count} process{'es' * (count != 1)}"
