"""The guard and its probes. The names in `__all__` are the hook API; the modules are private.

Every wrapped process imports this as it starts, so each name is imported when it is first used.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from tokensan.kernels.guard_interface import Rows, Sampled
    from tokensan.probes.errors import InvalidTokenError
    from tokensan.probes.guard import the_guard
    from tokensan.probes.hooks import Checked, check_ids
    from tokensan.probes.ledger import Ledger
    from tokensan.probes.patching import Probe, announce, attach, coverage
    from tokensan.probes.reporter import add_listener, remove_listener
    from tokensan.probes.sites import Batch, Request, Site
    from tokensan.tracer.policies import Policy
    from tokensan.tracer.records import Event
    from tokensan.tracer.switch import current_policy

__all__ = [
    "Batch",
    "Checked",
    "Event",
    "InvalidTokenError",
    "Ledger",
    "Policy",
    "Probe",
    "Request",
    "Rows",
    "Sampled",
    "Site",
    "add_listener",
    "announce",
    "attach",
    "check_ids",
    "coverage",
    "current_policy",
    "remove_listener",
    "the_guard",
]

_HOMES = {
    "kernels.guard_interface": ("Rows", "Sampled"),
    "probes.errors": ("InvalidTokenError",),
    "probes.guard": ("the_guard",),
    "probes.hooks": ("Checked", "check_ids"),
    "probes.ledger": ("Ledger",),
    "probes.patching": ("Probe", "announce", "attach", "coverage"),
    "probes.reporter": ("add_listener", "remove_listener"),
    "probes.sites": ("Batch", "Request", "Site"),
    "tracer.policies": ("Policy",),
    "tracer.records": ("Event",),
    "tracer.switch": ("current_policy",),
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    for home, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(import_module(f"tokensan.{home}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
