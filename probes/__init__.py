"""The guard and its probes. The names in `__all__` are the hook API; the modules are private.

Every wrapped process imports this as it starts, so each name is imported when it is first used.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from tokensan.kernels.guard.interface import Rows, Sampled
    from tokensan.probes.errors import InvalidTokenError
    from tokensan.probes.attaching.patching import Probe, announce, attach, coverage
    from tokensan.probes.guard.ledger import Ledger
    from tokensan.probes.guard.reporter import add_listener, remove_listener
    from tokensan.probes.guard.session import the_guard
    from tokensan.probes.guard.sites import Batch, Request, Site
    from tokensan.probes.pytorch.hooks import Checked, check_ids
    from tokensan.tracer.policies import Policy
    from tokensan.tracer.records import Event
    from tokensan.tracer.write.switch import current_policy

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
    "kernels.guard.interface": ("Rows", "Sampled"),
    "probes.errors": ("InvalidTokenError",),
    "probes.guard.session": ("the_guard",),
    "probes.pytorch.hooks": ("Checked", "check_ids"),
    "probes.guard.ledger": ("Ledger",),
    "probes.attaching.patching": ("Probe", "announce", "attach", "coverage"),
    "probes.guard.reporter": ("add_listener", "remove_listener"),
    "probes.guard.sites": ("Batch", "Request", "Site"),
    "tracer.policies": ("Policy",),
    "tracer.records": ("Event",),
    "tracer.write.switch": ("current_policy",),
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    for home, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(import_module(f"tokensan.{home}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
