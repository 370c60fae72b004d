"""What a notebook's cell shows of a record. Nobody collects its output as a log."""

import sys

from tokensan.tracer.records import Action, Record, is_hop


def is_interactive() -> bool:
    """Return whether this process is an IPython shell or a Jupyter kernel."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_shell is not None and get_shell() is not None


def in_words(record: Record) -> str | None:
    """Return a line in place of a record's JSON, or None where an error is about to tell it."""
    if not is_hop(record) or record["action"] == Action.RAISED:
        return None
    whose = "a call" if record["request_id"] is None else f"request {record['request_id']}"
    return f"{whose} had a fault at {record['event']} ({record['cause']}; {record['action']})"
