"""Installs into empty environments outside the checkout, borrowing this one's dependencies."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import typing_extensions

from tests.support.wrapped import FAULTS, finish, install_adapter, python, stored, wrapped

ROOT = Path(__file__).parents[1]
PACKAGES = ("cli", "engine", "exporters", "kernels", "probes", "tracer")
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
WHERE = "import tokensan.tracer; print(tokensan.tracer.__file__)"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, so that building leaves nothing in the checkout and finds nothing stale there."""
    copy = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, source], check=True)
    return next(folder.glob("*.whl"))


def empty_environment(folder):
    venv.create(folder, symlinks=True)
    return folder / "bin/python", next(folder.glob("lib/*/site-packages"))


def test_the_wheel_holds_every_source_file_and_no_top_level_name(source, wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = [path for name in PACKAGES for path in (source / name).rglob("*") if path.is_file()]
    assert names == {f"tokensan/{path.relative_to(source)}" for path in files}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_works_outside_the_checkout(origin, source, wheel, tmp_path):
    interpreter, site = empty_environment(tmp_path / "env")
    # A plain path: the editable install's own .pth file there is not run.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    requirement = wheel if origin == "wheel" else f"git+{source.as_uri()}"
    install = ["install", *OFFLINE, "--ignore-installed", "--no-compile", requirement]
    subprocess.run([interpreter, *PIP[1:], *install], check=True, cwd=tmp_path)

    tokensan = tmp_path / "env/bin/tokensan"
    program = python(FAULTS, WHERE, "fault('cmpl-1')", executable=interpreter)
    result = finish([tokensan, "run", "--trace-dir", "trace", "--", *program], tmp_path)
    assert result.stdout == f"{site}/tokensan/tracer/__init__.py\n", result.stderr
    report = finish([tokensan, "explain", "--check", "trace"], tmp_path)
    assert report.returncode == 1 and "request cmpl-1" in report.stdout


def test_another_environment_is_guarded_and_keeps_its_own_packages(tmp_path):
    interpreter, site = empty_environment(tmp_path / "env")
    install_adapter(site, "typing_extensions", f"{FAULTS}\ndef attach(module): fault(module.OWNER)")
    theirs = Path(typing_extensions.__file__).read_text()  # structlog needs it on Python 3.10
    (site / "typing_extensions.py").write_text(f"{theirs}\nOWNER = 'theirs'")
    program = """
        import importlib.util, sys, typing_extensions
        print("structlog" in sys.modules, importlib.util.find_spec("click"))
    """
    result = finish(wrapped(python(program, executable=interpreter)), tmp_path)
    assert result.stdout == "True None\n", result.stderr
    assert stored(tmp_path, "sampler_output")[0]["request_id"] == "theirs"


def other_pythons():
    """One interpreter of each other version on PATH or beside this one, as pyenv installs them."""
    found = {}
    for name in ("python2.7", *(f"python3.{minor}" for minor in (6, 9, 10, 11, 12, 13, 14))):
        beside = Path(sys.base_prefix).parent.glob(f"*/bin/{name}")
        path = next(beside, None) or shutil.which(name)
        if path and name != f"python3.{sys.version_info.minor}":
            found[name] = path
    return [pytest.param(path, id=name) for name, path in found.items()]


@pytest.mark.parametrize("interpreter", other_pythons())
def test_another_python_version_is_guarded_or_told_why_not(interpreter, tmp_path):
    version = finish([interpreter, "-c", "import sys; print(sys.hexversion)"], tmp_path)
    if version.returncode:
        pytest.skip("this interpreter does not start")
    if int(version.stdout) >= 0x030A0000:
        # The adapter imports its target: the case that leans on the insides of importlib.
        install_adapter(tmp_path, "host", f"import host{FAULTS}\ndef attach(module): fault('a')")
        (tmp_path / "host.py").touch()
        target, expected = "their_adapter", "request a:"
    else:
        (tmp_path / "torch.py").touch()
        target, expected = "torch", "needs Python 3.10"
    program = python(f"import {target}; print('ran')", executable=interpreter)
    result = finish(wrapped(program), tmp_path, PYTHONPATH=tmp_path, PYTHONDONTWRITEBYTECODE=1)
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert expected in result.stderr and "sitecustomize" not in result.stderr


def test_the_checkout_does_not_shadow_hugging_faces_kernels_package():
    assert not (Path(__file__).parents[1] / "kernels/__init__.py").exists()
