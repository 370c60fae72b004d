"""What the audit's comparison takes for noise, and what for a fault."""

import pytest
import torch

from tokensan.probes.diagnosis.audit.comparison import Layer, Match, Mismatch, compare


def result(live, fresh, stored_as=None, has_experts=False):
    layer = Layer((live,), (fresh,), None, stored_as)
    return compare([1], lambda _: layer, has_experts=has_experts, pool=lambda _: ())


@pytest.fixture
def fresh():
    return torch.randn(20, 64, generator=torch.Generator().manual_seed(0))


def test_neighbours_in_fp8_are_no_error_and_other_values_still_are(fresh):
    fresh = fresh.to(stored_as := torch.float8_e5m2)
    rounded_up = (fresh.view(torch.uint8) + 1).view(stored_as).float()
    assert result(rounded_up, fresh.float()).error > 0.15
    assert result(rounded_up, fresh.float(), stored_as) == Match(0)
    assert result(fresh.float().roll(1, 0), fresh.float(), stored_as).error > 1.2


@pytest.mark.parametrize(
    ("length", "factor", "found"), [(7, 1.5, Match), (8, 1.5, Mismatch), (1, 2.5, Mismatch)]
)
def test_with_experts_or_fp8_it_takes_a_run_or_a_large_error(fresh, length, factor, found):
    live = fresh.clone()
    live[3 : 3 + length] *= factor
    assert result(live, fresh)[:3] == (3, 1, length)
    assert type(result(live, fresh, has_experts=True)) is found
    assert type(result(live, fresh, torch.float8_e4m3fn)) is found


def test_a_nan_in_the_cache_is_a_mismatch_and_one_in_the_recomputation_shows_nothing(fresh):
    broken = fresh.index_fill(0, torch.tensor(5), torch.nan)
    assert result(broken, fresh, torch.float8_e5m2)[:5] == (5, 1, 1, None, "unknown")
    assert result(fresh, broken) is None
