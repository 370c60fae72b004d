"""Probes on every kind of function, and taking them off again."""

import contextlib
import sys
import textwrap
from types import ModuleType

import pytest

from tests.support.bare_guard import configured
from tests.support.wrapped import stored
from tokensan.probes import Probe
from tokensan.probes.attaching.patching import attach, coverage, detach

SOURCE = """
    def function(x): return x

    class Base:
        def method(self, x): return x

    class Engine(Base):
        def own(self, x): return x
        def raises(self): raise KeyError
        @staticmethod
        def static(x): return x
        @classmethod
        def of_class(cls, x): return x
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    made = ModuleType("made_up")
    exec(textwrap.dedent(SOURCE), vars(made))
    monkeypatch.setitem(sys.modules, made.__name__, made)
    with configured(tmp_path):
        yield made


def add_one(call):
    call["x"] += 1


def call(module, path):
    owner, _, name = path.rpartition(".")
    return getattr(getattr(module, owner)() if owner else module, name)(1)


@pytest.mark.parametrize(
    "how", [{"before": add_one}, {"wrap": lambda original: lambda *args: original(*args) + 1}]
)
@pytest.mark.parametrize(
    "path", ["function", "Engine.own", "Engine.method", "Engine.static", "Engine.of_class"]
)
def test_a_probe_attaches_and_comes_off_without_a_trace(module, path, how):
    probes, before = [Probe("p", "made_up", path, ("x",), **how)], dict(vars(module.Engine))
    attach(probes, module)
    assert (call(module, path), call(module, "Base.method")) == (2, 1)
    detach(probes)
    assert (call(module, path), dict(vars(module.Engine))) == (1, before)
    assert coverage(probes).attached == []


def test_an_inherited_method_still_reaches_a_later_probe_on_its_base(module):
    paths = ("Engine.method", "Base.method")
    attach([Probe(path, "made_up", path, before=add_one) for path in paths], module)
    assert call(module, "Engine.method") == 3


def test_a_probe_under_another_comes_off_alone(module):
    original = module.function
    inner, outer = (Probe(name, "made_up", "function", before=add_one) for name in "ab")
    attach([inner, outer], module)
    detach([inner])
    assert module.function(1) == 2
    detach([outer])
    assert module.function is original


def test_around_encloses_the_hooks_and_can_neither_hide_nor_replace_an_error(module, tmp_path):
    seen = []

    @contextlib.contextmanager
    def around(call):
        seen.append("enter")
        with contextlib.suppress(KeyError):
            yield
        seen.append("exit")
        raise ZeroDivisionError

    hooks = {when: lambda call, when=when: seen.append(when) for when in ("before", "failed")}
    attach([Probe("p", "made_up", "Engine.raises", around=around, **hooks)], module)
    with pytest.raises(KeyError):
        module.Engine().raises()
    assert seen == ["enter", "before", "failed", "exit"]
    assert [each["error"] for each in stored(tmp_path)] == ["ZeroDivisionError"]


def test_a_probe_does_not_fit_without_the_names_that_it_needs(module):
    probes = [Probe("p", "made_up", "function", essential=True, needs=("Engine.own", "Engine.no"))]
    attach(probes, module)
    found = coverage(probes)
    assert (found.missing, found.can_repair) == ({"p": "made_up has no Engine.no"}, False)
