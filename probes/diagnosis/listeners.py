"""Tells the user's own functions of each finding in this process."""

import contextlib
from collections.abc import Callable

from tokensan.probes.attaching.own_errors import dispensable
from tokensan.tracer.records import Record

Listener = Callable[[Record], None]

_listeners: list[Listener] = []


def add_listener(listener: Listener) -> Listener:
    """Call `listener` with the record of each finding in this process. Usable as a decorator."""
    if not callable(listener):
        raise TypeError(f"a listener must be callable, not {type(listener).__name__}")
    if listener not in _listeners:
        _listeners.append(listener)
    return listener


def remove_listener(listener: Listener) -> None:
    with contextlib.suppress(ValueError):
        _listeners.remove(listener)


def tell_listeners(record: Record) -> None:
    for listener in tuple(_listeners):
        with dispensable(f"the listener {getattr(listener, '__name__', '')}".strip()):
            listener(dict(record))
