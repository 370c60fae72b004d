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
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tokensan.probes.attaching import patching
from tokensan.probes.attaching.activation import third_party_adapters
from tokensan.probes.attaching.patching import Probe
from tokensan.probes.attaching.targets import TARGETS
from tokensan.tracer.settings import Settings, settings
from tokensan.tracer.versions import TESTED, untested

if TYPE_CHECKING:
    from tokensan.probes import Adapter

_ENGINES = ("vllm", "sglang")
_PACKAGES = ("tokensan", "torch", "triton", *_ENGINES, "transformers", "ray", "opentelemetry-sdk")


class Line(NamedTuple):
    name: str
    text: str
    is_problem: bool = False
    untested: str = ""  # an engine and its version


Section = tuple[str, list[Line]]


def examine(config: Settings) -> Iterator[Section]:
    yield "Versions", [Line("python", platform.python_version()), *_versions()]
    switches = [Line(name, str(getattr(config, name))) for name in ("policy", "backend", "logits")]
    yield "Settings", [*switches, _trace_folder(config)]
    third_party = dict.fromkeys(third_party_adapters())
    with _aside(config):
        results = {target: _attach(target, name) for target, name in TARGETS.items()}
        theirs = [(target, _attach(target, name)) for target, name in third_party]
        for probe in list(patching.offered):  # an adapter attaches to these as they are imported
            with contextlib.suppress(Exception):
                importlib.import_module(probe.module)
    ours = [each for each in results.items() if each[0].partition(".")[0] not in _ENGINES]
    yield "Probes", [_probe_line(target, *result) for target, result in (*ours, *theirs)]
    errors = {target: error for target, (error, _) in results.items()}
    if _is_installed("vllm"):
        yield from _vllm(errors)
    if _is_installed("sglang"):
        from tokensan.probes.adapters.sglang.adapter import ADAPTER

        title, lines = _section(ADAPTER)
        yield title, [*lines, *_failures("sglang", errors)]


def _versions() -> Iterator[Line]:
    for package in _PACKAGES:
        try:
            version = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            version = None
        if version and (engines := untested({package: version})):
            text = f"{version}: untested; tokensan is tested with {', '.join(TESTED[package])}"
            yield Line(package, text, untested=engines[0])
        else:
            yield Line(package, version or "not installed")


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
    """Discard the records and the output that attaching and importing an engine produce."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        os.environ.update(dataclasses.replace(config, strict=False).variables())
        os.environ["TOKENSAN_TRACE_DIR"] = folder
        settings.cache_clear()
        yield


def _attach(target: str, name: str) -> tuple[Exception | None, list[Probe]]:
    """Attach an adapter. Returns its error, if any, and the probes that it brought."""
    known = len(patching.offered)
    try:
        module = importlib.import_module(target)
        adapter = pkgutil.resolve_name(name)
        adapter(module)
    except Exception as error:
        return error, []
    return None, list(getattr(adapter, "probes", None) or list(patching.offered)[known:])


def _is_absent(target: str, error: Exception | None) -> bool:
    return isinstance(error, ModuleNotFoundError) and f"{target}.".startswith(f"{error.name}.")


def _is_installed(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


def _probe_line(target: str, error: Exception | None, probes: Sequence[Probe] = ()) -> Line:
    if missing := patching.coverage(probes).missing:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in missing.items())
        return Line(target, f"does not attach: {reasons}", is_problem=True)
    if error is None:
        return Line(target, "attaches")
    if _is_absent(target, error):
        return Line(target, "not installed")
    return Line(target, f"does not attach: {type(error).__name__}: {error}", is_problem=True)


def _vllm(errors: dict[str, Exception | None]) -> Iterator[Section]:
    from tokensan.probes.adapters.vllm import adapter
    from tokensan.probes.adapters.vllm.layers import embedding

    runners = []
    for part in (*adapter.PARTS, embedding.LAYERS):
        home = part.probes[0].module
        if part.name.endswith("runner"):
            if _is_absent(home, errors[home]):
                continue
            runners.append(part.name.removeprefix("vLLM's "))
        yield _section(part)

    choice = " or the ".join(runners) + (", whichever vLLM starts" if len(runners) > 1 else "")
    chosen = f"the {choice}" if runners else "none: this vLLM has no known model runner"
    yield "vLLM", [Line("adapter", chosen, is_problem=not runners), *_failures("vllm", errors)]


def _section(adapter: "Adapter") -> Section:
    found = adapter.coverage()
    lines = [Line(name, "attaches") for name in found.attached]
    lines += [Line(name, f"does not attach: {why}", True) for name, why in found.missing.items()]
    return adapter.name + ("" if found.can_repair else " (would only observe)"), lines


def _failures(engine: str, errors: dict[str, Exception | None]) -> list[Line]:
    return [
        _probe_line(target, error)
        for target, error in errors.items()
        if target.startswith(f"{engine}.") and error and not _is_absent(target, error)
    ]
