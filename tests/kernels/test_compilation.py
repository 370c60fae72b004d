"""Compiling needs no GPU. It shows that the kernels are valid for one, not that they run right."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.wrapped import finish


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")
@pytest.mark.parametrize(
    "target", [("cuda", "70"), ("cuda", "80"), ("cuda", "90"), ("hip", "gfx942")], ids="-".join
)
def test_every_kernel_compiles_and_the_guards_never_compile_again(tmp_path, target):
    script = Path(__file__).with_name("compile_for.py")
    result = finish([sys.executable, script, *target], tmp_path, TRITON_CACHE_DIR=tmp_path)
    assert result.returncode == 0, result.stderr
    before, after = json.loads(result.stdout)
    assert len(before) >= 9
    assert all(before.values()), "a kernel was never launched"
    assert after == before
