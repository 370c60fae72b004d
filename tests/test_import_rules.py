import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts/check_imports.py"


def check(root, file, source):
    (root / file).parent.mkdir(parents=True)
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
    source = (
        "import torch\nfrom tokensan.probes.adapters.vllm import b\nfrom tokensan import tracer"
    )
    assert check(tmp_path, "probes/adapters/vllm/a.py", source).returncode == 0
