"""Receives the verdicts of the ranks whose output the engine discards."""

from collections import deque

from tokensan.probes.guard.side_channel import Inbox
from tokensan.probes.guard.verdict import Verdict

_REMEMBERED_STEPS = 64


class OtherRanks:
    def __init__(self) -> None:
        self._inbox = Inbox()
        self.address = self._inbox.address
        self._early: list[Verdict] = []
        self._known: deque[set[Verdict]] = deque(maxlen=_REMEMBERED_STEPS)

    def news(self, own: list[Verdict], step: int) -> list[Verdict]:
        """Return the verdicts up to `step` that the output's rank did not reach itself."""
        if own:
            self._known.append(set(map(_comparable, own)))
        waiting = self._early + self._inbox.receive()
        if not waiting:
            return []
        self._early = [verdict for verdict in waiting if (verdict.step or 0) > step]
        due = {_comparable(each): each for each in waiting if (each.step or 0) <= step}
        return [each for key, each in due.items() if not any(key in known for known in self._known)]


def _comparable(verdict: Verdict) -> Verdict:
    return verdict._replace(id_reuse=0)  # each rank counts only the faults that it saw
