import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts/check_imports.py"


def check(root, file, source):
    (root / file).parent.mkdir(parents=True, exist_ok=True)
    (root / file).write_text(source)
    return subprocess.run([sys.executable, "-S", SCRIPT, root], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("tracer/a.py", "def f():\n    import torch"),
        ("engine/a.py", "from tokensan import probes"),
        ("kernels/a.py", "from tokensan.tracer.records import Event"),
        ("kernels/__init__.py", ""),
        ("probes/adapters/vllm/a.py", "importlib.import_module('vllm.envs')"),
        ("probes/adapters/vllm/a.py", "from tokensan.probes.guard.step import Step"),
        ("probes/adapters/vllm/a.py", "from tokensan.probes import guard"),
        ("probes/adapters/a.py", "from tokensan.probes.adapters.vllm import scheduler"),
        ("probes/adapters/a.py", "from tokensan.tracer.records import Event"),
        ("probes/a.py", "import tokensan.engine.runner"),
        ("probes/activation.py", "import wrapt"),
        ("cli/a.py", "from . import run"),
        ("cli/a.py", "import tracer.records"),
    ],
)
def test_a_forbidden_import_is_named(tmp_path, file, source):
    result = check(tmp_path, file, source)
    assert result.returncode == 1
    assert result.stderr.startswith(f"{file}:")


def test_allowed_imports_pass(tmp_path):
    check(tmp_path, "probes/__init__.py", "__all__ = ['Step']")
    source = "import torch\nfrom tokensan.probes.adapters.vllm import b\n"
    source += "from tokensan.probes import Step"
    assert check(tmp_path, "probes/adapters/vllm/a.py", source).returncode == 0


def test_a_cycle_is_named_even_if_it_is_only_for_types(tmp_path):
    check(tmp_path, "tracer/a.py", "from tokensan.tracer.b import B")
    result = check(tmp_path, "tracer/b.py", "if TYPE_CHECKING:\n    from tokensan.tracer import a")
    assert "tracer/a.py -> tracer/b.py" in result.stderr


def test_a_crowded_folder_is_named(tmp_path):
    assert check(tmp_path, "cli/a.py", "").returncode == 0
    for number in range(13):
        (tmp_path / f"cli/file{number}.py").touch()
    assert check(tmp_path, "cli/a.py", "").stderr.startswith("cli: 14 source files")
