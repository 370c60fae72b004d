"""Compiling needs no GPU. It shows that the kernels are valid for one, not that they run right."""

import ast
import json
import sys
from pathlib import Path

import pytest

from tests.support.wrapped import finish

KERNELS = Path(__file__).parents[2] / "kernels"


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")
@pytest.mark.parametrize(
    "target",
    [
        ("cuda", "70"),
        pytest.param(("cuda", "80"), marks=pytest.mark.wide),
        pytest.param(("cuda", "90"), marks=pytest.mark.wide),
        pytest.param(("hip", "gfx942"), marks=pytest.mark.wide),
    ],
    ids="-".join,
)
def test_every_kernel_compiles_and_the_guards_only_in_their_trials(tmp_path, target):
    script = Path(__file__).with_name("compile_for.py")
    result = finish([sys.executable, script, *target], tmp_path, TRITON_CACHE_DIR=tmp_path)
    assert result.returncode == 0, result.stderr
    before, after = json.loads(result.stdout)
    assert len(before) >= 9
    assert all(before.values()), "a kernel was never launched"
    assert after == before


def test_no_kernel_is_annotated_with_any():
    """Before Python 3.11 it is no class, and Triton refuses it as an unknown function."""
    nodes = [node for path in KERNELS.rglob("*.py") for node in ast.parse(path.read_text()).body]
    kernels = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.decorator_list]
    assert len(kernels) >= 9
    for kernel in kernels:
        assert "Any" not in {getattr(node, "id", None) for node in ast.walk(kernel)}, kernel.name
