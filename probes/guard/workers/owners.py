"""Finds the owner of a bad id in a lookup whose ids do not lie in the batch's order.

Some vision models take the image markers out of the batch before they embed the rest. A repaired
id must still cost its request, so where no prompt shows the owner, every suspect is taken for it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tokensan.kernels.guard.board import Finding
from tokensan.probes.attaching.own_errors import dispensable
from tokensan.probes.guard.sites import Index, Request, Role, Site
from tokensan.probes.guard.workers.step_state import StepState


class Owner(NamedTuple):
    request_id: str | None
    finding: Finding  # with the owner's own bad id
    fields: dict[str, Any]  # for its record


def find_owners(
    step: StepState, site: Site, finding: Finding, find: Callable[[str], Request | None]
) -> list[Owner]:
    """Return the requests to hold to a finding, or none if its row says whose it is."""
    is_targets_input = site.role is Role.INPUT and not site.drafter
    if finding.owned_rows or finding.row < 0 or step.is_call or not is_targets_input:
        return []
    finding = finding._replace(drafts=0)  # its column is not a place in any request's row
    requests = {each: find(each) for each in step.batch.request_ids}
    with dispensable("the search for a bad id's owner"):
        # A finding has only the first bad id, and two prompts may each hold one.
        owners = [
            Owner(request_id, finding._replace(value=value, window=(value,)), {})
            for request_id, request in requests.items()
            if site.index is Index.TOKEN and (value := _bad_id(request, finding.bound)) is not None
        ]
        if finding.value in {owner.finding.value for owner in owners}:
            return owners
    if len(requests) > 1 and not step.repair:
        return []
    fields = {"suspects": len(requests)} if len(requests) > 1 else {}
    return [Owner(request_id, finding, fields) for request_id in requests]


def _bad_id(request: Request | None, bound: int) -> int | None:
    """Return the first id of a prompt that is out of range and is no marker."""
    if request is None:
        return None
    ids = request.without_markers() if request.without_markers else request.prompt
    return next((int(each) for each in ids if not 0 <= each < bound), None)
