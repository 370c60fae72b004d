"""Puts probes around an engine's functions, by what those look like and not by their version."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from tokensan.probes.errors import contained, stop_engine
from tokensan.tracer.records import Event
from tokensan.tracer.settings import settings
from tokensan.tracer.write.writer import emit


class Call:
    """One call of a probed function. Arguments go by name, since their positions move."""

    __slots__ = ("_positions", "args", "kwargs", "memo", "result")

    def __init__(
        self, positions: dict[str, int], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._positions = positions
        self.args = args
        self.kwargs = kwargs
        self.memo: Any = None  # from `before` to `after`
        self.result: Any = None

    def __getitem__(self, name: str) -> Any:
        """None for an argument that was left out, or that this version lacks."""
        position = self._positions.get(name, sys.maxsize)
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        position = self._positions.get(name, sys.maxsize)
        if position < len(self.args):
            self.args = (*self.args[:position], value, *self.args[position + 1 :])
        else:
            self.kwargs[name] = value


Hook = Callable[[Call], None]


@dataclass(frozen=True, eq=False)
class Probe:
    """Probes of one name are alternatives: the site is covered if any of them fits."""

    name: str
    module: str
    path: str  # "function" or "Class.method"
    arguments: tuple[str, ...] = ()  # that the hooks rely on
    before: Hook | None = None
    after: Hook | None = None
    failed: Hook | None = None  # the function raised; `call.result` is the error
    essential: bool = False  # without it a repair could not be followed by a request's failure
    optional: bool = False  # only some versions or configurations have this site


_attached: set[Probe] = set()
_hooked: set[tuple[object, ...]] = set()
_misfits: dict[Probe, str] = {}


def attach(probes: Iterable[Probe], module: ModuleType) -> None:
    """Attach those of `probes` that are meant for `module` and fit it."""
    for probe in probes:
        if probe.module != module.__name__ or probe in _attached:
            continue
        *classes, name = probe.path.split(".")
        owner: Any = module
        for class_name in classes:
            owner = getattr(owner, class_name, None)
        member = vars(owner).get(name) if owner is not None else None
        original = member.__func__ if isinstance(member, staticmethod) else member
        if not inspect.isfunction(original):
            _misfits[probe] = f"{probe.module} has no function {probe.path}"
            continue
        parameters = inspect.signature(original).parameters
        if lacking := [each for each in probe.arguments if each not in parameters]:
            _misfits[probe] = f"{probe.path} takes no argument {', '.join(lacking)}"
            continue
        _attached.add(probe)
        # Alternatives for two versions may lead to one function, through a module's imports.
        hooks = (owner, name, probe.name, probe.before, probe.after, probe.failed)
        if hooks in _hooked:
            continue
        _hooked.add(hooks)
        positional = (p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD)
        wrapper = _wrap(probe, original, {each: i for i, each in enumerate(positional)})
        if owner is module:
            replace_function(module, name, wrapper)
        else:
            setattr(owner, name, wrapper if member is original else staticmethod(wrapper))


def _wrap(probe: Probe, original: Callable[..., Any], positions: dict[str, int]) -> Any:
    before, after, failed = (
        hook and contained(probe.path, hook) for hook in (probe.before, probe.after, probe.failed)
    )

    @functools.wraps(original)
    def probed(*args: Any, **kwargs: Any) -> Any:
        call = Call(positions, args, kwargs)
        if before is not None:
            before(call)
        try:
            call.result = original(*call.args, **call.kwargs)
        except Exception as error:
            if failed is not None:
                call.result = error
                failed(call)
            raise
        if after is not None:
            after(call)
        return call.result

    return probed


def replace_function(home: ModuleType, name: str, wrapper: object) -> None:
    """Replace a module's function, also in the modules of its package that imported it by name."""
    original, package = vars(home)[name], home.__name__.partition(".")[0]
    setattr(home, name, wrapper)
    for module_name, module in tuple(sys.modules.items()):
        if module_name.startswith(f"{package}.") and vars(module).get(name) is original:
            setattr(module, name, wrapper)


@dataclass(frozen=True)
class Coverage:
    attached: list[str]
    missing: dict[str, str]  # a site's name, and why none of its probes fits
    can_repair: bool


def coverage(probes: Sequence[Probe]) -> Coverage:
    attached = list(dict.fromkeys(probe.name for probe in probes if probe in _attached))
    missing: dict[str, str] = {}
    for probe in probes:
        # An optional site counts as missing once its module is there and has another shape.
        if probe.name not in attached and (probe in _misfits or not probe.optional):
            reason = _misfits.get(probe, f"{probe.module} is not imported")
            if probe.name not in missing or probe in _misfits:
                missing[probe.name] = reason
    essential = {probe.name for probe in probes if probe.essential}
    return Coverage(attached, missing, can_repair=essential.issubset(attached))


def announce(adapter: str, found: Coverage, unguarded: Sequence[str] = (), **fields: Any) -> None:
    """Tell the operator what is guarded. Under strict mode a missing probe stops the engine."""
    emit(
        Event.PROBES,
        adapter=adapter,
        mode="guard" if found.can_repair else "observe",
        attached=found.attached,
        missing=found.missing,
        unguarded=list(unguarded),
        **fields,
    )
    if settings().strict and found.missing:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in found.missing.items())
        raise stop_engine("strict", f"TOKENSAN_STRICT is set and probes are missing ({reasons})")
