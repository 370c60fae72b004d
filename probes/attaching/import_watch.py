"""Calls a function once a module is fully imported.

It loads in every wrapped Python process, so it imports next to nothing: wrapt's import hooks alone
would cost more than the whole start-up budget.
"""

from __future__ import annotations

import _thread
import sys
from importlib.machinery import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from types import ModuleType
    from typing import Any

_callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls `callback(module)` once: at once if the module is there, else when its import ends."""
    module = sys.modules.get(name)
    if module is None:
        _callbacks.setdefault(name, []).append(callback)
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
    elif is_importing(module):
        after_import(module, lambda: when_imported(name, callback))
    else:
        callback(module)


def is_importing(module: ModuleType | None) -> bool:
    return bool(getattr(getattr(module, "__spec__", None), "_initializing", False))


def after_import(module: ModuleType, callback: Callable[[], None]) -> None:
    """Calls back when an import that is under way ends, well or badly.

    Its loader is already running, so the one sign left is importlib clearing a flag on the spec.
    """
    spec: Any = module.__spec__
    base: Any = type(spec)

    def set_attribute(self: object, name: str, value: object) -> None:
        if name != "_initializing":
            base.__setattr__(self, name, value)
            return
        object.__setattr__(self, "__class__", base)
        try:
            setattr(self, name, value)
        finally:
            callback()

    watching: Any = type(base.__name__, (base,), {"__setattr__": set_attribute})
    spec.__class__ = watching
    if not is_importing(module) and spec.__class__ == watching:  # another thread just finished it
        spec._initializing = False


class _Finder:
    """Lets the other finders find a watched module, then wraps its loader."""

    searching: set[tuple[int, str]] = set()  # noqa: RUF012

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Other import hooks delegate as this one does, and so call back into it.
        if name not in _callbacks or (search := (_thread.get_ident(), name)) in cls.searching:
            return None
        cls.searching.add(search)
        try:
            for finder in list(sys.meta_path):
                spec = (
                    finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                )
                if spec is not None:
                    if spec.loader is None or hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(name, spec.loader)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            cls.searching.discard(search)


class _Loader:
    """Stands in for a module's loader until the module runs. A namespace package has none."""

    def __init__(self, name: str, loader: Any) -> None:
        self._name, self._loader = name, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader and self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        if spec is not None and spec.loader is self:
            module.__loader__ = spec.loader = self._loader
        if self._loader is not None:
            self._loader.exec_module(module)
        for callback in _callbacks.pop(self._name, ()):
            callback(sys.modules.get(self._name, module))  # a module may replace itself
