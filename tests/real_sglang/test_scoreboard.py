"""SGLang's column of `make faults`."""

import pytest

from tests.faults import on_sglang

# Each kind needs servers of its own, so `make test-sglang` takes one in three.
KINDS = [
    pytest.param(kind, marks=[pytest.mark.wide] * bool(index % 3))
    for index, kind in enumerate(on_sglang.KINDS)
]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: f"{kind.number} {kind.name}")
def test_a_fault_that_harms_sglang_is_named_and_contained(start, kind):
    result = on_sglang.score_kind(kind, start)
    assert result.misses == [], result.report
