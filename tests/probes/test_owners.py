"""Whose fault a bad id is where no batch row says so, and where the ranks do not agree."""

import pytest

from tests.support.bare_guard import DRAFTS, TOKENS, BareGuard, V, configured
from tokensan.probes import Ledger, Policy
from tokensan.tracer.records import Action


@pytest.fixture
def bare(tmp_path):
    with configured(tmp_path):
        yield BareGuard(tmp_path)


def verdicts_of_a_lookup(bare, policy=Policy.DROP):
    step = bare.begin(["a", "b", "c"], policy)
    step.check_lookup(TOKENS, bare.tensor([1, V, 2, V + 1]), V)
    return [(each.request_id, each.value, each.action) for each in bare.collect(step)]


def test_each_prompt_that_holds_a_bad_id_of_the_lookup_fails(bare):
    bare.prompts = {"a": [1, V], "c": [V + 1]}
    assert verdicts_of_a_lookup(bare) == [("a", V, Action.FAILED), ("c", V + 1, Action.FAILED)]


def test_with_no_owner_a_repair_costs_every_request_that_it_may_have_reached(bare):
    assert verdicts_of_a_lookup(bare) == [(name, V, Action.FAILED) for name in "abc"]
    assert [each["suspects"] for each in bare.records(TOKENS.event)] == [3] * 3


def test_with_no_owner_and_no_repair_nobody_is_named(bare):
    assert verdicts_of_a_lookup(bare, Policy.TRACE) == [(None, V, Action.OBSERVED)]


def test_a_row_that_only_one_rank_cuts_fails_its_request(bare):
    step = bare.begin(["a"])
    bare.sample(step, [[1, V]])
    (cut,) = bare.collect(step)
    assert cut.action is Action.DROPPED and Ledger.join([[[cut], [cut]]]) == [cut]
    (alone,) = Ledger.join([[[], [cut]]])
    assert (alone.action, alone.taints_cache) == (Action.FAILED, True)


def test_a_draft_that_only_one_rank_replaces_spoils_its_step(bare):
    step = bare.begin(["a"])
    step.check_ids(DRAFTS, bare.tensor([[V]]), V)
    (draft,) = bare.collect(bare.begin(["a"]))
    joined = (Ledger.join([ranks]) for ranks in ([[draft], [draft]], [[draft], []]))
    assert [each.spoils_step for (each,) in joined] == [False, True]
