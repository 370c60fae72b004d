"""Attaches each adapter to its target module as that is imported.

Under `tokensan run` this loads in every Python process, most of which never import a target.
Whatever takes time to import, tokensan's own settings included, is imported only when needed.
"""

from __future__ import annotations

import importlib
import os
import sys

from tokensan.probes.attaching.import_watch import after_import, is_importing, when_imported
from tokensan.probes.attaching.targets import TARGETS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

ADAPTER_GROUP = "tokensan.adapters"
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")

_turn: object = None  # new each time that the guard is turned on, and None while it is off


def is_active() -> bool:
    return _turn is not None


def activate() -> None:
    """Guard this process from now on. Calling it again does nothing."""
    if not is_active() and "TOKENSAN_SUPERVISOR" not in os.environ:
        from tokensan.tracer.write.runs import join_unsupervised_run

        join_unsupervised_run(marks_log=True)
    attach_all()


def attach_all() -> None:
    """Attach each adapter now, or when its target is imported."""
    global _turn
    if _turn is None:
        _turn = object()
        _interpret_triton_without_gpu()
        for target, adapter in dict.fromkeys([*TARGETS.items(), *third_party_adapters()]):
            _watch(target, adapter, _turn)


def detach_all() -> None:
    global _turn
    from tokensan.probes.attaching import patching

    _turn = None
    for adapter in list(patching.adapters):
        adapter.detach()
    patching.detach(patching.offered)


def activate_as_plugin() -> None:
    """Guard this process if a policy is set. vLLM calls this, and a bad setting stops it."""
    if any(os.environ.get(f"TOKENSAN_POLICY{each}", "").strip() for each in ("", "_FILE")):
        from tokensan.tracer.settings import settings

        settings()
        activate()


def activate_as_plugin_or_exit() -> None:
    """Do the same for SGLang, which would log a plugin's `Exception` and serve unguarded."""
    try:
        activate_as_plugin()
    except Exception as error:
        raise SystemExit(f"tokensan: {error}") from error


def third_party_adapters() -> list[tuple[str, str]]:
    """Return (module to watch, "package.module:name") for each entry point of an adapter.

    Read by hand: importing importlib.metadata and asking it takes many times as long.
    """
    adapters = []
    for folder in sys.path:
        try:
            names = sorted(os.listdir(folder or "."))
        except (OSError, TypeError, ValueError):
            continue
        for name in names:
            if name.endswith((".dist-info", ".egg-info")):
                adapters += _read_entry_points(os.path.join(folder, name, "entry_points.txt"))
    return adapters


def _read_entry_points(path: str) -> list[tuple[str, str]]:
    try:
        with open(path, "rb", buffering=0) as file:
            text = file.read().decode(errors="replace")
    except OSError:
        return []
    entries = []
    for line in map(str.strip, text.partition(f"[{ADAPTER_GROUP}]")[2].splitlines()):
        if line.startswith("["):
            break
        name, equals, value = line.partition("=")
        if equals and not line.startswith(("#", ";")):
            entries.append((name.strip(), value.partition("[")[0].strip()))
    return entries


def _interpret_triton_without_gpu() -> None:
    if os.environ.get("TOKENSAN_BACKEND", "").strip().lower() != "triton":
        return
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if "TRITON_INTERPRET" in os.environ or (any(map(os.path.exists, _GPU_DEVICES)) and not hidden):
        return
    os.environ["TRITON_INTERPRET"] = "1"
    if "triton" in sys.modules:
        from tokensan.tracer.write.writer import say

        say("warning: triton was imported before tokensan; set TRITON_INTERPRET=1 yourself")


def _watch(target: str, adapter: str, turn: object) -> None:
    when_imported(target, lambda module: _attach(adapter, module) if turn is _turn else None)


def _attach(adapter: str, target: ModuleType) -> None:
    module_name, _, function_name = (part.strip() for part in adapter.partition(":"))
    # The target may have been imported by the very code that the adapter is about to need.
    needed = ("tokensan.probes.", "tokensan.kernels.", f"{module_name}.")
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(needed) and is_importing(module):
            after_import(module, lambda: _attach(adapter, target))
            return
    try:
        function = importlib.import_module(module_name)
        for attribute in function_name.split("."):
            function = getattr(function, attribute)
        function(target)  # type: ignore[operator]
    except Exception as error:
        _report_failure(adapter, error)


def _report_failure(adapter: str, error: Exception) -> None:
    from tokensan.tracer.records import Event
    from tokensan.tracer.settings import SettingsError, settings
    from tokensan.tracer.write.runs import ENGINE_STOPPED_STATUS
    from tokensan.tracer.write.writer import emit, say, warn_once

    kind = type(error).__name__
    emit(Event.PROBE_ERROR, probe=adapter, error=kind)
    message = f"warning: {adapter} could not attach, so its sites are unguarded: {kind}: {error}"
    warn_once(message, message)
    try:
        strict = settings().strict
    except SettingsError:
        return
    if strict:
        emit(Event.ENGINE_STOPPED, reason="strict", error=kind)
        say("stopping, because TOKENSAN_STRICT is set")
        # Not an Exception: hosts wrap optional imports in `except Exception` and carry on.
        raise SystemExit(ENGINE_STOPPED_STATUS) from error
