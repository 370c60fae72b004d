"""Puts probes around an engine's functions, by what those look like and not by their version."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from tokensan.probes.attaching.own_errors import contained, skip_probe, stop_engine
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
        """Return an argument, or None if it was left out or this version lacks it."""
        position = self._positions.get(name, sys.maxsize)
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        position = self._positions.get(name, sys.maxsize)
        if position < len(self.args):
            self.args = (*self.args[:position], value, *self.args[position + 1 :])
        else:
            self.kwargs[name] = value


Hook = Callable[[Call], None]


Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Probe:
    """Hooks on one function. Probes of one name are alternatives, for different versions."""

    name: str
    module: str
    path: str  # "function" or "Class.method"
    arguments: tuple[str, ...] = ()  # that the hooks rely on
    before: Hook | None = None
    after: Hook | None = None
    failed: Hook | None = None  # the function raised; `call.result` is the error
    essential: bool = False  # without it a repair could not be followed by a request's failure
    optional: bool = False  # only some versions or configurations have this site
    # Returns a context manager, such as a step, to run the function and the other hooks in.
    around: Callable[[Call], AbstractContextManager[Any] | None] | None = None
    # Instead of hooks, where torch.compile traces: takes the function, and returns its stand-in.
    wrap: Callable[[Function], Function] | None = None
    needs: tuple[str, ...] = ()  # further names in the module that the hooks rely on
    if_present: bool = False  # versions that lack the function lack its feature, and need no probe
    unless: str | None = None  # a dotted name in the module, with which another probe does its job


@dataclass(eq=False)
class _Patch:
    owner: Any
    name: str
    replaced: Any  # what `owner` itself held; None for an inherited method
    installed: Any = None
    is_active: bool = True


offered: dict[Probe, None] = {}  # every probe that `attach` has seen, for `tokensan doctor`
adapters: list[Any] = []  # those that are attached, each with a `detach()`
_attached: dict[Probe, _Patch] = {}
_misfits: dict[Probe, str] = {}
_patches: list[_Patch] = []


def attach(probes: Iterable[Probe], module: ModuleType) -> None:
    """Attach those of `probes` that are meant for `module` and fit it."""
    for probe in probes:
        offered[probe] = None
        if probe.module != module.__name__ or probe in _attached:
            continue
        owner_path, _, name = probe.path.rpartition(".")
        owner = _resolve(module, owner_path)
        member = inspect.getattr_static(owner, name, None)
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        is_absent = probe.if_present and (owner is None or member is None)
        if is_absent or (probe.unless and _resolve(module, probe.unless) is not None):
            continue
        if not inspect.isfunction(function):
            _misfits[probe] = f"{probe.module} has no function {probe.path}"
        elif lacking := set(probe.arguments) - inspect.signature(function).parameters.keys():
            _misfits[probe] = f"{probe.path} takes no argument {', '.join(sorted(lacking))}"
        elif absent := [each for each in probe.needs if _resolve(module, each) is None]:
            _misfits[probe] = f"{probe.module} has no {', '.join(absent)}"
        else:
            _attached[probe] = _twin(probe, owner, name) or _patch(probe, owner, name, member)


def detach(probes: Iterable[Probe]) -> None:
    """Take `probes` off. One that other code has since wrapped stays in place, doing nothing."""
    for probe in probes:
        patch = _attached.pop(probe, None)
        if patch is not None and patch not in _attached.values():
            patch.is_active = False
    for patch in _patches[::-1]:
        if not patch.is_active and vars(patch.owner).get(patch.name) is patch.installed:
            _patches.remove(patch)
            _replace(patch.owner, patch.name, patch.replaced)


def _resolve(module: ModuleType, path: str) -> Any:
    found = module
    for name in filter(None, path.split(".")):
        found = getattr(found, name, None)  # type: ignore[assignment]
    return found


def _hooks(probe: Probe) -> tuple[object, ...]:
    return probe.before, probe.after, probe.failed, probe.around, probe.wrap


def _twin(probe: Probe, owner: Any, name: str) -> _Patch | None:
    """Return the patch of an alternative that reached the same function through an import."""
    for other, patch in _attached.items():
        is_same_place = patch.owner is owner and patch.name == name
        if is_same_place and other.name == probe.name and _hooks(other) == _hooks(probe):
            return patch
    return None


def _patch(probe: Probe, owner: Any, name: str, member: Any) -> _Patch:
    patch = _Patch(owner, name, vars(owner).get(name))
    if not any(_hooks(probe)):
        return patch  # it only says what must be there
    is_plain = inspect.isfunction(member)
    function = member if is_plain else member.__func__
    if probe.wrap is not None:
        probed = _switched(patch, function, probe.wrap(function))
    elif patch.replaced is None and is_plain:
        probed = _wrap(probe, patch, _inherited(owner, name, function))
    else:
        probed = _wrap(probe, patch, function)
    probed = functools.wraps(function)(probed)
    vars(probed)["__prepare_scriptable__"] = lambda: function  # what TorchScript compiles instead
    patch.installed = probed if is_plain else type(member)(probed)
    _patches.append(patch)
    _replace(owner, name, patch.installed)
    return patch


def _inherited(owner: Any, name: str, function: Function) -> Function:
    """Return a call of the base class's method as it is at the time: it may get probes later."""

    @functools.wraps(function)
    def call_base(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(owner, self), name)(*args, **kwargs)

    return call_base


def _switched(patch: _Patch, original: Function, stand_in: Function) -> Function:
    def probed(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if patch.is_active else original)(*args, **kwargs)

    return probed


def _wrap(probe: Probe, patch: _Patch, original: Function) -> Function:
    """Return `original` with the hooks around it. Every step pays for each call made here."""
    parameters = inspect.signature(original).parameters.values()
    positions = {p.name: i for i, p in enumerate(parameters) if p.kind <= p.POSITIONAL_OR_KEYWORD}
    before, after, failed, around = probe.before, probe.after, probe.failed, probe.around

    def on_failure_only(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            if patch.is_active:
                tell_of(error, Call(positions, args, kwargs))
            raise

    def tell_of(error: Exception, call: Call) -> None:
        if failed is not None:
            call.result = error
            contained(probe.path, failed)(call)

    def probed(*args: Any, **kwargs: Any) -> Any:
        if not patch.is_active:
            return original(*args, **kwargs)
        call, entered = Call(positions, args, kwargs), None
        try:
            if around is not None and (manager := around(call)) is not None:
                manager.__enter__()
                entered = manager
        except Exception as error:
            skip_probe(probe.path, error)
        try:
            try:
                if before is not None:
                    before(call)
            except Exception as error:
                skip_probe(probe.path, error)
            try:
                call.result = original(*call.args, **call.kwargs)
            except Exception as error:
                tell_of(error, call)
                raise
            try:
                if after is not None:
                    after(call)
            except Exception as error:
                skip_probe(probe.path, error)
        except BaseException as error:
            if entered is not None:
                contained(probe.path, entered.__exit__)(type(error), error, error.__traceback__)
            raise
        try:
            if entered is not None:
                entered.__exit__(None, None, None)
        except Exception as error:
            skip_probe(probe.path, error)
        return call.result

    return probed if before or after or around else on_failure_only


def _replace(owner: Any, name: str, value: object) -> None:
    """Set or delete an attribute. A module's is also set where its package imported it by name."""
    holders = [owner]
    if isinstance(owner, ModuleType):
        package, old = f"{owner.__name__.partition('.')[0]}.", vars(owner)[name]
        modules = (
            each for key, each in tuple(sys.modules.items()) if f"{key}.".startswith(package)
        )
        holders += [each for each in modules if getattr(each, "__dict__", {}).get(name) is old]
    for holder in holders:
        if value is None:
            delattr(holder, name)
        else:
            setattr(holder, name, value)


@dataclass(frozen=True)
class Coverage:
    attached: list[str]
    missing: dict[str, str]  # a site's name, and why none of its probes fits
    can_repair: bool


def coverage(probes: Sequence[Probe]) -> Coverage:
    """Return which of `probes` are attached, which are missing, and why."""
    attached = list(dict.fromkeys(probe.name for probe in probes if probe in _attached))
    missing: dict[str, str] = {}
    for probe in probes:
        # An optional site counts as missing once its module is there and has another shape.
        if probe.name not in attached and (
            probe in _misfits or not (probe.optional or probe.if_present)
        ):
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
