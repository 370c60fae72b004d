"""Gives each site its place on the findings board, for good: captured graphs hold the numbers."""

from typing import Any

from tokensan.kernels.guard.board import SITES
from tokensan.probes.guard.sites import Site, Table
from tokensan.tracer.records import Event

_TARGET_HOPS = [
    Event.ASYNC_OUTPUT,
    Event.MODEL_INPUTS,
    Event.EMBEDDING,
    Event.RECOVERED,
    Event.SAMPLER_OUTPUT,
    Event.NEXT_TOKEN,
]
_DRAFTER_HOPS = [Event.NEXT_TOKEN, Event.ROTATION, Event.EMBEDDING, Event.DRAFT_OUTPUT]
# Tables take half of the board at most. The rest share these two, and lose only their names.
_OTHER_TABLES = [
    Site(Event.EMBEDDING, "torch.embedding", table=Table(positional=positional))
    for positional in (False, True)
]


class SiteNumbers:
    def __init__(self) -> None:
        self._sites: list[Site] = []
        self._numbers: dict[Site, int] = {}
        self._table_sites = 0
        for site in _OTHER_TABLES:
            self.number(site)

    def number(self, site: Site) -> int:
        number = self._numbers.get(site)
        if number is not None:
            return number
        sites = [site]
        if site.table is not None:
            if self._table_sites >= SITES // 2:
                return self._numbers[_OTHER_TABLES[site.table.positional]]
            sites.append(site._replace(drafter=True))  # a drafter may share the target's table
            self._table_sites += 2
        if len(self._sites) + len(sites) > SITES:
            raise ValueError(f"the guard has room for {SITES} sites")
        number = self._numbers[site] = len(self._sites)
        self._sites += sites
        return number

    def in_hop_order(self, numbers: list[int]) -> list[tuple[int, Site]]:
        """As an id passes them: a replayed graph leaves no other record of the order."""
        return sorted(((number, self._sites[number]) for number in numbers), key=_hop_order)


def _hop_order(numbered: tuple[int, Site]) -> tuple[bool, int]:
    _, site = numbered
    order: list[Any] = _DRAFTER_HOPS if site.drafter else _TARGET_HOPS
    return site.drafter, order.index(site.event) if site.event in order else len(order)
