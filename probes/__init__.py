"""The guard and its probes. The names in `__all__` are public; the modules are private.

Every wrapped process imports this as it starts, so each name is imported when it is first used.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from tokensan.kernels.guard.board import PLACEHOLDER
    from tokensan.kernels.guard.interface import Rows, Sampled
    from tokensan.probes.attaching.own_errors import contained, dispensable
    from tokensan.probes.attaching.patching import Call, Probe
    from tokensan.probes.diagnosis.listeners import add_listener, remove_listener
    from tokensan.probes.diagnosis.nan.trail import find_nan_origin
    from tokensan.probes.guard.errors import InvalidTokenError
    from tokensan.probes.guard.scheduling.ledger import STOP_REASON_PREFIX, Ledger
    from tokensan.probes.guard.scheduling.port import Scheduler
    from tokensan.probes.guard.sites import Batch, Index, Request, Role, Site
    from tokensan.probes.guard.verdict import Stamp, Verdict, blamed_parameters
    from tokensan.probes.guard.workers.stages import Stage
    from tokensan.probes.guard.workers.step import Step, current_step
    from tokensan.probes.pytorch.checks.own_sites import (
        Checked,
        CheckedLogits,
        check_ids,
        check_logits,
    )
    from tokensan.probes.pytorch.embeddings.compile_cache import CACHE_TAG
    from tokensan.probes.pytorch.embeddings.layers import guard_lookup
    from tokensan.probes.sessions.adapter import Adapter
    from tokensan.probes.sessions.session import Session
    from tokensan.probes.testing.in_process import activate
    from tokensan.probes.testing.injection import inject
    from tokensan.tracer.policies import Policy
    from tokensan.tracer.records import Event
    from tokensan.tracer.write.switch import current_policy

__all__ = [
    "CACHE_TAG",
    "PLACEHOLDER",
    "STOP_REASON_PREFIX",
    "Adapter",
    "Batch",
    "Call",
    "Checked",
    "CheckedLogits",
    "Event",
    "Index",
    "InvalidTokenError",
    "Ledger",
    "Policy",
    "Probe",
    "Request",
    "Role",
    "Rows",
    "Sampled",
    "Scheduler",
    "Session",
    "Site",
    "Stage",
    "Stamp",
    "Step",
    "Verdict",
    "activate",
    "add_listener",
    "blamed_parameters",
    "check_ids",
    "check_logits",
    "contained",
    "current_policy",
    "current_step",
    "dispensable",
    "find_nan_origin",
    "guard_lookup",
    "inject",
    "remove_listener",
]

_HOMES = {
    "kernels.guard.board": ("PLACEHOLDER",),
    "kernels.guard.interface": ("Rows", "Sampled"),
    "probes.attaching.own_errors": ("contained", "dispensable"),
    "probes.attaching.patching": ("Call", "Probe"),
    "probes.diagnosis.listeners": ("add_listener", "remove_listener"),
    "probes.diagnosis.nan.trail": ("find_nan_origin",),
    "probes.guard.errors": ("InvalidTokenError",),
    "probes.guard.scheduling.ledger": ("STOP_REASON_PREFIX", "Ledger"),
    "probes.guard.scheduling.port": ("Scheduler",),
    "probes.guard.sites": ("Batch", "Index", "Request", "Role", "Site"),
    "probes.guard.verdict": ("Stamp", "Verdict", "blamed_parameters"),
    "probes.guard.workers.stages": ("Stage",),
    "probes.guard.workers.step": ("Step", "current_step"),
    "probes.pytorch.checks.own_sites": ("Checked", "CheckedLogits", "check_ids", "check_logits"),
    "probes.pytorch.embeddings.compile_cache": ("CACHE_TAG",),
    "probes.pytorch.embeddings.layers": ("guard_lookup",),
    "probes.sessions.adapter": ("Adapter",),
    "probes.sessions.session": ("Session",),
    "probes.testing.in_process": ("activate",),
    "probes.testing.injection": ("inject",),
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
