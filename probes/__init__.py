"""The guard and its probes. The names in `__all__` are public; the modules are private.

Every wrapped process imports this as it starts, so each name is imported when it is first used.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from tokensan.kernels.guard.board import PLACEHOLDER
    from tokensan.kernels.guard.interface import Rows, Sampled
    from tokensan.probes.adapter import Adapter
    from tokensan.probes.attaching.patching import (
        Call,
        Coverage,
        Probe,
        announce,
        attach,
        coverage,
        detach,
    )
    from tokensan.probes.errors import InvalidTokenError, contained, dispensable
    from tokensan.probes.guard.audit import Stage
    from tokensan.probes.guard.ledger import STOP_REASON_PREFIX, Ledger
    from tokensan.probes.guard.session import Session
    from tokensan.probes.guard.sites import (
        Batch,
        Index,
        Request,
        Role,
        Site,
        Stamp,
        Verdict,
        blamed_parameters,
    )
    from tokensan.probes.guard.step import Step, current_step
    from tokensan.probes.guard.verdicts.reporter import add_listener, remove_listener
    from tokensan.probes.health import announce_health
    from tokensan.probes.in_process import activate
    from tokensan.probes.injector import inject
    from tokensan.probes.nan.examiner import Attend, Evidence, Examiner
    from tokensan.probes.nan.trail import Trail, find_nan_origin, layer_of
    from tokensan.probes.programs.vocabularies import remember_generated
    from tokensan.probes.pytorch.compile_cache import CACHE_TAG
    from tokensan.probes.pytorch.hooks import Checked, CheckedLogits, check_ids, check_logits
    from tokensan.probes.pytorch.layers import guard_layer, guard_lookup, name_layers
    from tokensan.probes.pytorch.tables import index_of
    from tokensan.probes.scheduler import Scheduler
    from tokensan.probes.shared_guard import the_guard
    from tokensan.tracer.policies import Policy
    from tokensan.tracer.records import Event
    from tokensan.tracer.write.switch import current_policy

__all__ = [
    "CACHE_TAG",
    "PLACEHOLDER",
    "STOP_REASON_PREFIX",
    "Adapter",
    "Attend",
    "Batch",
    "Call",
    "Checked",
    "CheckedLogits",
    "Coverage",
    "Event",
    "Evidence",
    "Examiner",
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
    "Trail",
    "Verdict",
    "activate",
    "add_listener",
    "announce",
    "announce_health",
    "attach",
    "blamed_parameters",
    "check_ids",
    "check_logits",
    "contained",
    "coverage",
    "current_policy",
    "current_step",
    "detach",
    "dispensable",
    "find_nan_origin",
    "guard_layer",
    "guard_lookup",
    "index_of",
    "inject",
    "layer_of",
    "name_layers",
    "remember_generated",
    "remove_listener",
    "the_guard",
]

_HOMES = {
    "kernels.guard.board": ("PLACEHOLDER",),
    "kernels.guard.interface": ("Rows", "Sampled"),
    "probes.adapter": ("Adapter",),
    "probes.attaching.patching": (
        "Call",
        "Coverage",
        "Probe",
        "announce",
        "attach",
        "coverage",
        "detach",
    ),
    "probes.errors": ("InvalidTokenError", "contained", "dispensable"),
    "probes.health": ("announce_health",),
    "probes.guard.audit": ("Stage",),
    "probes.guard.ledger": ("STOP_REASON_PREFIX", "Ledger"),
    "probes.scheduler": ("Scheduler",),
    "probes.guard.verdicts.reporter": ("add_listener", "remove_listener"),
    "probes.guard.session": ("Session",),
    "probes.guard.sites": (
        "Batch",
        "Index",
        "Request",
        "Role",
        "Site",
        "Stamp",
        "Verdict",
        "blamed_parameters",
    ),
    "probes.guard.step": ("Step", "current_step"),
    "probes.pytorch.compile_cache": ("CACHE_TAG",),
    "probes.pytorch.hooks": ("Checked", "CheckedLogits", "check_ids", "check_logits"),
    "probes.in_process": ("activate",),
    "probes.injector": ("inject",),
    "probes.nan.examiner": ("Attend", "Evidence", "Examiner"),
    "probes.nan.trail": ("Trail", "find_nan_origin", "layer_of"),
    "probes.programs.vocabularies": ("remember_generated",),
    "probes.pytorch.layers": ("guard_layer", "guard_lookup", "name_layers"),
    "probes.pytorch.tables": ("index_of",),
    "probes.shared_guard": ("the_guard",),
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
