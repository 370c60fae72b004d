"""SGLang's column of `make faults`."""

import pytest

from tests.faults import on_sglang


@pytest.mark.parametrize("kind", on_sglang.KINDS, ids=lambda kind: f"{kind.number} {kind.name}")
def test_a_fault_that_harms_sglang_is_named_and_contained(start, kind):
    result = on_sglang.score_kind(kind, start)
    assert result.misses == [], result.report
