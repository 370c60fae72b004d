"""vLLM's column of `make faults`."""

import pytest

from tests.faults import on_vllm

# The others repeat what test_triggers.py and test_planted_faults.py show.
KINDS = [
    pytest.param(kind, marks=[pytest.mark.wide] * (kind.number not in (10, 11, 12, 16)))
    for kind in on_vllm.KINDS
]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: f"{kind.number} {kind.name}")
def test_a_fault_that_harms_vllm_is_named_and_contained(start, kind):
    result = on_vllm.score_kind(kind, start)
    assert result.misses == [], result.report
    assert (result.unguarded == "request hangs") == (kind.number == 8)


@pytest.mark.parametrize("name", on_vllm.LOOK_ALIKES)
def test_a_look_alike_occurs_and_raises_no_alarm(start, name):
    result = on_vllm.score_look_alike(name, start)
    assert result.occurrences > 0
    assert result.false_alarms == 0
