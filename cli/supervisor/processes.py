"""The supervisor as a parent: it starts the command, forwards signals, and reaps orphans.

The command stays in the supervisor's process group, so the terminal, Ctrl-Z and pipelines work as
they do without tokensan.
"""

import contextlib
import ctypes
import errno
import functools
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

import psutil

_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}
_FORWARDED = {
    *_FROM_KEYBOARD,
    *(
        signal.SIGTERM,
        signal.SIGHUP,
        signal.SIGUSR1,
        signal.SIGUSR2,
        signal.SIGALRM,
        signal.SIGABRT,
    ),
    *range(getattr(signal, "SIGRTMIN", 0), getattr(signal, "SIGRTMAX", -1) + 1),
}
_AWAITED = {*_FORWARDED, signal.SIGCHLD}
_GRACE_SECONDS = 1.0  # for processes that end by themselves once the command has
# What a stopped command's leftovers are sent, and how many seconds they then get to exit.
_CLEAN_UP = ((signal.SIGTERM, 5.0), (signal.SIGKILL, 5.0))
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Command:
    """A running command. Create it before any thread, since threads inherit the signal mask."""

    def __init__(self, arguments: Sequence[str], environ: Mapping[str, str]) -> None:
        """Start the command, or raise OSError."""
        # Children inherited through exec, such as the `tee` of `2> >(tee log)`, are not its own.
        self._bystanders = _descendants(set())
        self._forwarded: set[int] = set()
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans become our children, and so can be found
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)

        def in_child() -> None:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
            signal.signal(signal.SIGCHLD, on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        # Descriptors handed to us are meant for the command; our own close on exec.
        start = functools.partial(
            subprocess.Popen, env=environ, close_fds=False, preexec_fn=in_child
        )
        try:
            self._process = start(arguments)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A shell runs a script that has no #! line itself.
            self._process = start(["/bin/sh", shutil.which(arguments[0]) or "", *arguments[1:]])

    def wait(self) -> int:
        """Forward signals until the command ends. Returns its status, or minus its signal."""
        while (status := self._process.returncode) is None:
            number, typed = _next_signal()
            if number == signal.SIGCHLD:
                self._reap()
                continue
            with contextlib.suppress(OSError):
                # The terminal signals the whole group, and a second Ctrl-C means "force quit".
                if not typed or os.getpgid(self._process.pid) != os.getpgrp():
                    os.kill(self._process.pid, number)
                    self._forwarded.add(number)
        return status

    @property
    def was_stopped(self) -> bool:
        """Whether a signal that we sent ended the command, which a shell reports as 128 + N.

        A command that handles the signal and exits in its own way has chosen what to leave running.
        """
        return any(self._process.returncode in (-each, 128 + each) for each in self._forwarded)

    def wait_for_leftovers(self) -> int:
        """Give what the command left running a moment to end, and return how many have not."""
        deadline = time.monotonic() + _GRACE_SECONDS
        while (leftovers := self._leftovers()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return len(leftovers)

    def stop_leftovers(self) -> int:
        """End what the command left running, and return how many processes that was."""
        told: set[tuple[int, int]] = set()
        for number, patience in _CLEAN_UP:
            deadline = time.monotonic() + patience
            while time.monotonic() < deadline and (leftovers := self._leftovers()):
                for pid in leftovers:
                    if (pid, number) not in told:
                        told.add((pid, number))
                        with contextlib.suppress(OSError):
                            os.kill(pid, number)
                time.sleep(0.05)
        return len({pid for pid, _ in told})

    def _leftovers(self) -> set[int]:
        return _descendants(self._bystanders) if self._reap() else set()

    def _reap(self) -> bool:
        """Collects every child that has ended, adopted ones too, and says whether any is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._process.pid:
                    self._process.returncode = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True


def end_like(status: int) -> NoReturn:
    """End as the command did: a shell stops a loop only if Ctrl-C killed its child."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would exit with 120 for what it cannot write
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the command's own dump is the useful one
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)  # a container's PID 1 survives this
    sys.exit(status if status >= 0 else 128 - status)


def _next_signal() -> tuple[int, bool]:
    """Waits for a signal, and says whether it was typed at the terminal."""
    if sys.platform == "linux":
        info = signal.sigwaitinfo(_AWAITED)
        return info.si_signo, info.si_signo in _FROM_KEYBOARD and info.si_code > 0
    else:  # noqa: RET505 (mypy skips only a branch, not the rest of a function)
        number = signal.sigwait(_AWAITED)
        return number, number in _FROM_KEYBOARD and os.isatty(0)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _descendants(excluded: set[int]) -> set[int]:
    """Return the processes under this one, without those in `excluded` and theirs."""
    try:
        if sys.platform == "linux" and os.readlink("/proc/self") != str(os.getpid()):
            return set()  # another namespace's /proc, whose numbers mean other processes here
        found = {child.pid for child in psutil.Process().children(recursive=True)}
    except (OSError, psutil.Error):
        return set()
    for pid in excluded & found:
        with contextlib.suppress(psutil.Error):
            found -= {child.pid for child in psutil.Process(pid).children(recursive=True)}
    return found - excluded
