"""Merges the verdicts of the other ranks with those that came with a step's output."""

from collections import deque
from typing import Any

from tokensan.probes.adapters.vllm.delivery import Delivery
from tokensan.probes.guard.ledger import Ledger
from tokensan.probes.guard.ranks.side_channel import Inbox
from tokensan.probes.guard.sites import Verdict
from tokensan.tracer.policies import HARMLESS, Stake
from tokensan.tracer.records import Action

_REMEMBERED_STEPS = 64


class OtherRanks:
    def __init__(self) -> None:
        self._inbox = Inbox()
        self.address = self._inbox.address
        self._early: list[Verdict] = []
        self._known: deque[set[Verdict]] = deque(maxlen=_REMEMBERED_STEPS)

    def add_to(
        self, own: list[Verdict], step: int, ledger: Ledger, scheduler: Any
    ) -> list[Verdict]:
        """Returns the verdicts up to `step` that the output's rank did not reach itself."""
        if own:
            self._known.append(set(own))
        waiting = self._early + self._inbox.receive()
        if not waiting:
            return []
        self._early = [verdict for verdict in waiting if (verdict.step or 0) > step]
        delivery, news = Delivery(scheduler), []
        for verdict in dict.fromkeys(waiting):
            if (verdict.step or 0) > step or any(verdict in known for known in self._known):
                continue
            if verdict.stake in HARMLESS or verdict.request_id is None:
                news.append(verdict)
            elif verdict.step == step or delivery.is_running(verdict.request_id):
                news.append(_as_disagreement(verdict))
            elif verdict.action is not Action.OBSERVED:
                ledger.note_too_late(verdict)
        return news


def _as_disagreement(verdict: Verdict) -> Verdict:
    """The ranks now hold different ids for this request, so it cannot go on."""
    action = Action.FAILED if verdict.action is Action.DROPPED else verdict.action
    return verdict._replace(action=action, stake=Stake.ONLY_TOKEN, column=0, taints_cache=True)
