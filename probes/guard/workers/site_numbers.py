"""Gives each site its place on the findings board, for good: captured graphs hold the numbers."""

from tokensan.kernels.guard.board import MAX_SITES, SITES
from tokensan.probes.attaching.own_errors import AdapterError
from tokensan.probes.guard.sites import Index, Role, Site, Table
from tokensan.tracer.records import Event

# Tables have the start of the first page, so that capturing a lookup never allocates one.
_TABLE_SITES = SITES // 2


class SiteNumbers:
    def __init__(self) -> None:
        self.known: dict[tuple[Site, Role], int] = {}  # by the site and the role of its check
        self._sites: dict[int, Site] = {}
        self._tables = self._others = 0
        # Tables that find no room share these, and lose only their names.
        self._nameless = [
            self._add_table(
                Site(Event.EMBEDDING, "torch.embedding", False, Table(), Role.INPUT, each)
            )
            for each in (Index.TOKEN, Index.POSITION)
        ]

    def add(self, site: Site, role: Role, *, is_lookup: bool) -> int:
        """Number a site. It takes `role`, that of the check made there, unless it has its own."""
        complete = site._replace(role=site.role or role)
        if is_lookup and self._tables < _TABLE_SITES:
            number = self._add_table(complete)
        elif is_lookup:
            return self._nameless[site.index is not Index.TOKEN]
        elif _TABLE_SITES + self._others < MAX_SITES:
            number = _TABLE_SITES + self._others
            self._sites[number] = complete
            self._others += 1
        else:
            raise AdapterError(f"an engine may have {self._others} sites: make each `Site` once")
        self.known[site, role] = number
        return number

    def __getitem__(self, number: int) -> Site:
        return self._sites[number]

    def in_hop_order(self, numbers: list[int]) -> list[int]:
        """Sort sites as an id passes them. A replayed graph leaves no other record of the order."""
        return sorted(numbers, key=lambda number: _hop_order(self._sites[number]))

    def _add_table(self, site: Site) -> int:
        """Number a table twice, since a drafter may share it: its lookups get the second."""
        number = self._tables
        self._sites[number], self._sites[number + 1] = site, site._replace(drafter=True)
        self._tables += 2
        return number


def _hop_order(site: Site) -> tuple[bool, int, bool]:
    starts_drafting = site.drafter and site.role is Role.NEXT_TOKEN
    return site.drafter, 0 if starts_drafting else site.role or 0, site.table is not None
