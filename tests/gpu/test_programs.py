"""Plain programs on a GPU, each in a process of its own: a device-side assert ends the context."""

import sys

import pytest

from tests.support import wrapped

pytestmark = pytest.mark.usefixtures("gpu")

PROGRAM = """
import torch, torch.nn.functional as F
table, ids = torch.ones(3, 5, device="cuda"), torch.tensor([0, 4, 5], device="cuda")
print({expression}.sum().item())
"""


def finish(tmp_path, expression, *flags):
    (tmp_path / "program.py").write_text(PROGRAM.format(expression=expression))
    return wrapped.finish(wrapped.wrapped([sys.executable, "program.py"], *flags), tmp_path)


def test_a_loss_is_checked_before_its_kernel_by_default(tmp_path):
    done = finish(tmp_path, "F.cross_entropy(table, ids)")
    assert "label 5 is outside [0, 5)" in done.stderr and "device-side assert" in done.stderr
    done = finish(tmp_path, "F.cross_entropy(table, ids)", "--policy", "assert")
    assert "label 5 is outside [0, 5)" in done.stderr and "device-side assert" not in done.stderr


@pytest.mark.parametrize(
    "expression", ["table.gather(1, ids[:, None])", "table[:, ids]", "F.one_hot(ids, 5)"]
)
def test_the_report_of_an_assert_names_the_switch_that_then_explains_it(tmp_path, expression):
    assert "TOKENSAN_CHECK_INDICES=1" in finish(tmp_path, expression).stderr
    done = finish(tmp_path, expression, "--check-indices", "--policy", "assert")
    assert "5 is outside [0, 5)" in done.stderr and "device-side assert" not in done.stderr
