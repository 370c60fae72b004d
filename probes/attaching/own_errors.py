"""Keeps an error in tokensan's own code from reaching the engine, unless it is meant to."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from tokensan.tracer.records import Event
from tokensan.tracer.settings import settings
from tokensan.tracer.write.writer import emit, warn_once


class DeliberateStop(Exception):
    """Base of the only errors that may leave a probe."""


class EngineStopped(DeliberateStop, RuntimeError):
    """The operator asked for a stop: by the breaker, or by strict mode."""


class AdapterError(TypeError):
    """An adapter used the guard wrongly. Its message holds no user's text, so it is shown."""


def stop_engine(reason: str, message: str) -> EngineStopped:
    """Record a deliberate stop, and return the error to raise."""
    emit(Event.ENGINE_STOPPED, reason=reason, error=message)
    return EngineStopped(f"tokensan: {message}")


def report_own_error(probe: str, error: Exception) -> None:
    """Record an error and warn of it once, by its type and place: its text may hold a prompt."""
    kind = type(error).__name__
    stack = [
        f"{frame.filename}:{frame.lineno} in {frame.name}"
        for frame in traceback.extract_tb(error.__traceback__)[-4:]
    ]
    if isinstance(error, AdapterError):
        emit(Event.PROBE_ERROR, probe=probe, error=kind, stack=stack, message=str(error))
        warn_once((probe, kind), f"warning: {probe} is not guarded: {error}")
    else:
        emit(Event.PROBE_ERROR, probe=probe, error=kind, stack=stack)
        where = f" at {stack[-1]}" if stack else ""
        warn_once((probe, kind), f"warning: {probe} raised {kind}{where} and was skipped")


def report_skipped_probe(place: str, error: Exception) -> None:
    """Report that the probe at `place` failed. In strict mode, raise `EngineStopped`."""
    report_own_error(f"the probe at {place}", error)
    if settings().strict:
        raise stop_engine("strict", f"the probe at {place} failed") from error


def skip_probe(place: str, error: Exception) -> None:
    """Report a probe's error, or raise it again if it is a deliberate stop."""
    if isinstance(error, DeliberateStop):
        raise error
    report_skipped_probe(place, error)


@contextlib.contextmanager
def dispensable(what: str) -> Iterator[None]:
    """Report an error in the block and go on, even in strict mode.

    It is for the work between a repair and its verdict, which must never cancel the verdict.
    """
    try:
        yield
    except Exception as error:
        report_own_error(what, error)


def contained(place: str, hook: Callable[..., Any], default: Any = None) -> Callable[..., Any]:
    """Wrap `hook` so that an error in it is reported, and `default` is returned instead."""

    def run(*arguments: Any) -> Any:
        try:
            return hook(*arguments)
        except Exception as error:
            skip_probe(place, error)
            return default

    return run
