"""Tells the operator when a server's health check begins to fail, and when it stops."""

from tokensan.tracer.records import Event
from tokensan.tracer.write.writer import emit, say


def announce_health(*, is_healthy: bool) -> None:
    emit(Event.HEALTH, healthy=is_healthy)
    if is_healthy:
        say("requests get through again, so /health answers 200")
    else:
        say("warning: the server also fails short prompts of our own, so /health answers 503")
