"""Puts the probes that need no engine into PyTorch, and takes them out again."""

import contextlib
from types import ModuleType

from tokensan.probes.attaching.patching import Coverage, announce
from tokensan.probes.pytorch.context import samples
from tokensan.probes.pytorch.embeddings import embedding, lookups
from tokensan.probes.pytorch.embeddings.compile_cache import graphs_guarded
from tokensan.probes.pytorch.errors import early_checks, uncaught
from tokensan.probes.pytorch.training import attachment as training
from tokensan.probes.sessions.adapter import Adapter
from tokensan.tracer.settings import settings


class PyTorchAdapter(Adapter):
    def __init__(self) -> None:
        probes = [*early_checks.PROBES, *training.PROBES, *samples.PROBES, *uncaught.PROBES]
        super().__init__("torch", probes)
        self._undo: contextlib.ExitStack | None = None

    def __call__(self, module: ModuleType | None = None) -> None:
        if self._undo is not None:
            return
        checks_all = settings().check_indices  # a bad setting must stop this, not every lookup
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(embedding.probed())
        self._undo.enter_context(graphs_guarded())
        self._undo.enter_context(uncaught.hooks_installed())
        self._undo.enter_context(training.probed())
        if checks_all:
            self._undo.enter_context(early_checks.CheckIndices())
        self.attach()
        found = self.coverage()
        attached = Coverage([lookups.FUNCTION], found.missing, can_repair=True)
        announce(self.name, attached, versions={"torch": str(getattr(module, "__version__", ""))})

    def detach(self) -> None:
        super().detach()
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()


ADAPTER = PyTorchAdapter()
