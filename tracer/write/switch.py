"""Switching the policy of a running server.

A run has a private file in its trace folder that holds the policy in force. Its processes keep a
shared lock on it, which the kernel drops however they die: a file with no lock is a leftover.
"""

import contextlib
import fcntl
import os
import time
from pathlib import Path

from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Event
from tokensan.tracer.settings import POLICY, Settings, read_policy_file, settings
from tokensan.tracer.write import trace_file, writer

LOOK_SECONDS = 0.5
_PREFIX = ".policy-"
_WIDTH = 8  # one small write replaces the whole content, so a reader never sees half of it
_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK


class _View:
    """What this process last saw."""

    def __init__(self, config: Settings) -> None:
        self.config = config
        self.policy = config.policy
        self.next_look = 0.0


_view: _View | None = None


def current_policy() -> Policy:
    """Return the policy in force. It costs a clock read, and a file read twice a second at most."""
    global _view
    view = _view
    if view is None or view.config is not settings():
        view = _view = _View(settings())
    now = time.monotonic()
    if now >= view.next_look:
        view.next_look = now + LOOK_SECONDS
        _look(view)
    return view.policy


def look_again() -> None:
    """Have the next `current_policy` read the switch, however lately it did."""
    if _view is not None:
        _view.next_look = 0.0


def _look(view: _View) -> None:
    followed = view.config.policy_file
    policy = _from_switch(view) if followed is None else _from_file(followed, view.policy)
    if policy is not view.policy:
        previous, view.policy = view.policy, policy
        writer.set_policy(policy)
        writer.emit(Event.POLICY_SWITCH, policy=policy, previous=previous)


def _from_file(path: Path, in_force: Policy) -> Policy:
    try:
        return read_policy_file(path)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or f"it is not {POLICY.expected}"
        writer.warn_once((path, why), f"warning: cannot follow {path} ({why}); {in_force} stays")
        return in_force


def _from_switch(view: _View) -> Policy:
    path = switch_path(view.config)
    try:
        policy = read_switch(path)
        if policy is view.policy or not is_running(path):
            return view.policy
        if _is_trusted(path):
            return policy
    except (OSError, ValueError):
        return view.policy
    writer.warn_once(path, f"warning: ignoring {path}, which another user could have written")
    return view.policy


def _is_trusted(path: Path) -> bool:
    status = path.lstat()
    owners = (os.geteuid(), path.parent.stat().st_uid)
    return status.st_uid in owners and not status.st_mode & 0o022


def switch_path(config: Settings) -> Path:
    return config.trace_dir / f"{_PREFIX}{config.run_id}"


def run_id_of(path: Path) -> str:
    return path.name.removeprefix(_PREFIX)


def hold_switch(config: Settings) -> int:
    """Marks the run as running until the returned descriptor is closed. Raises OSError."""
    trace_file.make_folder(config.trace_dir)
    descriptor = os.open(switch_path(config), os.O_RDWR | os.O_CREAT | _SAFELY, 0o600)
    try:
        if _lock_alone(descriptor):  # the run's first process: whatever the file says is stale
            os.ftruncate(descriptor, 0)
            _write(descriptor, config.policy)
            os.pwrite(descriptor, os.fsencode(config.policy_file or ""), _WIDTH)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def release_switch(config: Settings, descriptor: int) -> None:
    os.close(descriptor)
    with contextlib.suppress(OSError):
        if not is_running(switch_path(config)):
            switch_path(config).unlink()


def running_switches(folder: Path) -> list[Path]:
    """Return the switches of the runs alive in `folder`, or else in its direct subfolders."""
    os.listdir(folder)  # raises where `glob` would hide a lack of permission
    for pattern in (f"{_PREFIX}*", f"*/{_PREFIX}*"):
        if running := [path for path in sorted(folder.glob(pattern)) if is_running(path)]:
            return running
    return []


def is_running(path: Path) -> bool:
    try:
        descriptor = os.open(path, os.O_RDWR | _SAFELY)
    except FileNotFoundError:
        return False
    try:
        return not _lock_alone(descriptor)
    finally:
        os.close(descriptor)


def read_switch(path: Path) -> Policy:
    descriptor = os.open(path, os.O_RDONLY | _SAFELY)
    try:
        return Policy(os.read(descriptor, _WIDTH).decode().strip())
    finally:
        os.close(descriptor)


def followed_file(path: Path) -> Path | None:
    """Return the file that a switch's run follows in its place, if there is one."""
    with open(os.open(path, os.O_RDONLY | _SAFELY), "rb") as file:
        name = file.read()[_WIDTH:]
    return Path(os.fsdecode(name)) if name else None


def write_switch(path: Path, policy: Policy) -> None:
    descriptor = os.open(path, os.O_WRONLY | _SAFELY)
    try:
        _write(descriptor, policy)
    finally:
        os.close(descriptor)


def _write(descriptor: int, policy: Policy) -> None:
    os.pwrite(descriptor, f"{policy.value:{_WIDTH - 1}}\n".encode(), 0)


def _lock_alone(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
