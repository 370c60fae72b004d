"""An engine's adapter as a value: its probes, and the port to its scheduler."""

import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from tokensan.probes.attaching import patching
from tokensan.probes.attaching.import_watch import when_imported
from tokensan.probes.attaching.own_errors import contained
from tokensan.probes.attaching.patching import Coverage, Probe
from tokensan.probes.guard.scheduling.port import Scheduler
from tokensan.probes.sessions.session import Session
from tokensan.tracer.settings import settings
from tokensan.tracer.versions import untested


class Adapter:
    def __init__(
        self,
        name: str,
        probes: Sequence[Probe],
        scheduler: Callable[[Any], Scheduler] | None = None,
    ) -> None:
        """`scheduler` takes an engine and returns its port, if both live in one process."""
        self.name, self.probes, self.scheduler = name, probes, scheduler
        self._is_attached = False

    def __call__(self, module: ModuleType | None = None) -> None:
        """Attach, as the function of an entry point does."""
        self.attach()

    def attach(self) -> None:
        """Attach each probe now or, if its module is not imported yet, when it is."""
        if not self._is_attached:
            self._is_attached = True
            patching.adapters.append(self)
            patching.offered.update(dict.fromkeys(self.probes))
            for module in dict.fromkeys(probe.module for probe in self.probes):
                when_imported(module, contained(module, self._attach_to))

    def detach(self) -> None:
        if self._is_attached:
            self._is_attached = False
            patching.adapters.remove(self)
        patching.detach(self.probes)

    def coverage(self) -> Coverage:
        return patching.coverage(self.probes)

    def session(
        self,
        engine: Any,
        device: torch.device | str,
        *,
        found: Coverage | None = None,
        unguarded: Sequence[str] = (),
        audits: bool = False,
        **options: Any,
    ) -> Session:
        """Start guarding an engine, and tell the operator what that covers.

        `options` are those of `Session`. `unguarded` are sentences on what is not covered.
        """
        found = found or self.coverage()
        scheduler = None if self.scheduler is None else self.scheduler(engine)
        session = Session(
            device, name=self.name, scheduler=scheduler, can_repair=found.can_repair, **options
        )
        if not settings().logits:
            off = (
                "logits are not checked (TOKENSAN_LOGITS is off): a broken row can give a legal id"
            )
            unguarded = [*unguarded, off]
        if settings().audit and not audits:
            unguarded = [*unguarded, "no request's KV is audited: this engine has no audit"]
        packages = [*(probe.module.partition(".")[0] for probe in self.probes), "torch", "triton"]
        loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in packages}
        versions = {name: str(version) for name, version in loaded.items() if version}
        fields = {"model": session.model, "versions": versions, "untested": untested(versions)}
        patching.announce(self.name, found, unguarded, **fields)
        return session

    def _attach_to(self, module: ModuleType) -> None:
        if self._is_attached:
            patching.attach(self.probes, module)
