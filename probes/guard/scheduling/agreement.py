"""Joins the verdicts of ranks that compute the same thing, and should have seen the same."""

from collections import Counter
from collections.abc import Sequence

from tokensan.probes.guard.verdict import Verdict
from tokensan.tracer.policies import HARMLESS, Stake
from tokensan.tracer.records import Action


def joined(ranks: Sequence[list[Verdict]]) -> list[Verdict]:
    """Return each verdict once. One that some rank lacks means that the ranks hold other ids."""
    by_rank = [{_key(verdict): verdict for verdict in verdicts} for verdicts in ranks]
    votes = Counter(key for verdicts in by_rank for key in verdicts)
    first = {key: verdict for verdicts in by_rank[::-1] for key, verdict in verdicts.items()}
    return [
        first[key] if count == len(ranks) else as_disagreement(first[key])
        for key, count in votes.items()
    ]


def as_disagreement(verdict: Verdict) -> Verdict:
    """Return what follows from a repair that only some ranks made."""
    if verdict.stake is Stake.DRAFT:  # the ranks add up the embeddings of different drafts
        return verdict._replace(spoils_step=verdict.action is not Action.OBSERVED)
    if verdict.stake in (*HARMLESS, Stake.RESULT, Stake.STATE):
        return verdict
    action = Action.FAILED if verdict.action is Action.DROPPED else verdict.action
    return verdict._replace(action=action, stake=Stake.ONLY_TOKEN, column=0, taints_cache=True)


def _key(verdict: Verdict) -> tuple[object, ...]:
    return verdict.step, verdict.request_id, verdict.site, verdict.stake, verdict.column
