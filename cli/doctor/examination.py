"""Finds out what `tokensan doctor` shows, by attaching the real probes in this process."""

import contextlib
import dataclasses
import importlib
import importlib.metadata
import importlib.util
import io
import os
import pkgutil
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from tokensan.probes.activation import third_party_adapters
from tokensan.probes.attaching.targets import TARGETS
from tokensan.tracer.settings import Settings, settings

_PACKAGES = ("tokensan", "torch", "triton", "vllm", "transformers", "ray", "opentelemetry-sdk")


class Line(NamedTuple):
    name: str
    text: str
    is_problem: bool = False


Section = tuple[str, list[Line]]


def examine(config: Settings) -> Iterator[Section]:
    yield "Versions", [Line("python", platform.python_version()), *_versions()]
    switches = [Line(name, str(getattr(config, name))) for name in ("policy", "backend", "logits")]
    yield "Settings", [*switches, _trace_folder(config)]
    targets = [*TARGETS.items(), *third_party_adapters()]
    with _aside(config):
        errors = {target: _attach(target, adapter) for target, adapter in targets}
    others = {name: error for name, error in errors.items() if not name.startswith("vllm.")}
    yield "Probes", [_probe_line(name, error) for name, error in others.items()]
    if _is_installed("vllm"):
        yield from _vllm(errors)


def _versions() -> Iterator[Line]:
    for package in _PACKAGES:
        try:
            yield Line(package, importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            yield Line(package, "not installed")


def _trace_folder(config: Settings) -> Line:
    folder = config.trace_dir
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    shown = folder if "TOKENSAN_TRACE_DIR" in os.environ else folder.parent
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\n")
    except OSError as error:
        text = f"{shown}: not writable ({error.strerror}); a temporary folder would be used"
        return Line("trace folder", text, is_problem=True)
    free = shutil.disk_usage(nearest).free / 1e9
    return Line("trace folder", f"{shown}: writable, {free:.1f} GB free")


@contextlib.contextmanager
def _aside(config: Settings) -> Iterator[None]:
    """Attaching writes records and greetings, and importing vLLM logs: none belong to a run."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        os.environ.update(dataclasses.replace(config, strict=False).variables())
        os.environ["TOKENSAN_TRACE_DIR"] = folder
        settings.cache_clear()
        yield


def _attach(target: str, adapter: str) -> Exception | None:
    try:
        module = importlib.import_module(target)
        pkgutil.resolve_name(adapter)(module)
    except Exception as error:
        return error
    return None


def _is_absent(target: str, error: Exception | None) -> bool:
    return isinstance(error, ModuleNotFoundError) and f"{target}.".startswith(f"{error.name}.")


def _is_installed(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


def _probe_line(target: str, error: Exception | None) -> Line:
    if error is None:
        return Line(target, "attaches")
    if _is_absent(target, error):
        return Line(target, "not installed")
    return Line(target, f"does not attach: {type(error).__name__}: {error}", is_problem=True)


def _vllm(errors: dict[str, Exception | None]) -> Iterator[Section]:
    from tokensan.probes.adapters.vllm import adapter
    from tokensan.probes.adapters.vllm.layers import embedding
    from tokensan.probes.attaching import patching

    def lines(attached: list[str], missing: dict[str, str]) -> list[Line]:
        return [
            *(Line(name, "attaches") for name in attached),
            *(Line(name, f"does not attach: {why}", True) for name, why in missing.items()),
        ]

    runners = []
    for part, probes in adapter.PARTS.items():
        home = probes[0].module
        if part.endswith("runner"):
            if _is_absent(home, errors[home]):
                continue
            runners.append(part)
        found = patching.coverage(probes)
        note = "" if found.can_repair else " (would only observe)"
        yield f"vLLM's {part}{note}", lines(found.attached, found.missing)

    status = embedding.attached()
    missing = {name: why for name, why in status.items() if why}
    yield "vLLM's layers", lines([name for name in status if name not in missing], missing)

    choice = " or the ".join(runners) + (", whichever vLLM starts" if len(runners) > 1 else "")
    chosen = f"the {choice}" if runners else "none: this vLLM has no known model runner"
    failures = [
        _probe_line(target, error)
        for target, error in errors.items()
        if target.startswith("vllm.") and error and not _is_absent(target, error)
    ]
    yield "vLLM", [Line("adapter", chosen, is_problem=not runners), *failures]
