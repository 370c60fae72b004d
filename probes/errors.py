"""The errors that tokensan raises on purpose, and the fate of those it does not."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from tokensan.tracer.records import Event
from tokensan.tracer.settings import settings
from tokensan.tracer.write.writer import emit, warn_once


class DeliberateStop(Exception):
    """Base of the only errors that may leave a probe."""


class InvalidTokenError(DeliberateStop, IndexError):
    """A bad id under the policy `assert`, or where there is no request to fail instead.

    It is an `IndexError`, as what PyTorch raises for the same id on a CPU is.
    """

    def __init__(
        self,
        message: str,
        *,
        value: int | None = None,
        bound: int | None = None,
        request_id: str | None = None,
        site: str | None = None,
        origin: str | None = None,
    ) -> None:
        super().__init__(message)
        self.value = value
        self.bound = bound
        self.request_id = request_id
        self.site = site
        self.origin = origin


class EngineStopped(DeliberateStop, RuntimeError):
    """The operator asked for a stop: by the breaker, or by strict mode."""


def stop_engine(reason: str, message: str) -> EngineStopped:
    emit(Event.ENGINE_STOPPED, reason=reason, error=message)
    return EngineStopped(f"tokensan: {message}")


def report_own_error(probe: str, error: Exception) -> None:
    """Serving goes on, and the operator hears of it. The error's text may hold ids or prompts, so
    only its type and place are told."""
    kind = type(error).__name__
    stack = [
        f"{frame.filename}:{frame.lineno} in {frame.name}"
        for frame in traceback.extract_tb(error.__traceback__)[-4:]
    ]
    emit(Event.PROBE_ERROR, probe=probe, error=kind, stack=stack)
    where = f" at {stack[-1]}" if stack else ""
    warn_once((probe, kind), f"warning: {probe} raised {kind}{where} and was skipped")


@contextlib.contextmanager
def dispensable(what: str) -> Iterator[None]:
    """Report an error in the block and go on. It is for the work between a repair and its verdict,
    none of which may keep the request from being failed."""
    try:
        yield
    except Exception as error:
        report_own_error(what, error)


def contained(probe: str, hook: Callable[..., None]) -> Callable[..., None]:
    """`hook`, from which only a deliberate stop reaches the engine."""

    def run(*arguments: Any) -> None:
        try:
            hook(*arguments)
        except DeliberateStop:
            raise
        except Exception as error:
            report_own_error(f"the probe at {probe}", error)
            if settings().strict:
                raise stop_engine("strict", f"the probe at {probe} failed") from error

    return run
