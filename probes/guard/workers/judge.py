"""Turns a finding into a verdict, and then has it explained."""

import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from cachetools import LRUCache

from tokensan.kernels.guard.board import Finding
from tokensan.probes.attaching.own_errors import dispensable
from tokensan.probes.guard.sites import Request, Role, Site
from tokensan.probes.guard.verdict import Label, Verdict
from tokensan.probes.guard.workers.decision import decide
from tokensan.probes.guard.workers.sighting import FindRequest, Sighting
from tokensan.probes.guard.workers.step_state import StepState, serials
from tokensan.tracer.text import shortened

_REMEMBERED_REQUESTS = 4096
# One trace holds all of a process's engines, so they count the uses of a request id together.
_id_uses: LRUCache[str, int] = LRUCache(_REMEMBERED_REQUESTS)
_id_uses_lock = threading.RLock()


class Explainer(Protocol):
    """Writes the records. Whatever it does or raises, the verdict stands."""

    def explain(self, verdict: Verdict, seen: Sighting) -> Label: ...

    def notice_padding(self, verdict: Verdict, seen: Sighting) -> None: ...

    def notice_no_text(self, seen: Sighting, tokenizer_size: int) -> None: ...


@dataclass
class _Use:
    """A faulty request's use of its id, which a client may give to a later request too."""

    number: int
    ended_at: int = sys.maxsize  # in steps from this serial on, the id is another request's


class Judge:
    def __init__(self, explainer: Explainer, find_request: FindRequest | None = None) -> None:
        self._explainer = explainer
        self._find_request = find_request or (lambda request_id: None)
        self._uses: LRUCache[str, _Use] = LRUCache(_REMEMBERED_REQUESTS)

    def judge(
        self,
        step: StepState,
        site: Site,
        finding: Finding,
        request_id: str | None,
        fields: dict[str, Any],
    ) -> Verdict | None:
        """Return the verdict on a finding, or None if nobody reads its id. It never raises."""
        if site.role is Role.CANDIDATE:
            step.candidates[finding.row] = site, finding
            return None
        seen = Sighting(step, site, finding, request_id, fields)
        is_of_a_row = request_id is None and not step.is_call
        if is_of_a_row and seen.is_discarded and site.role in (Role.SAMPLED, Role.DRAFT):
            return None
        if seen.is_in_padding:
            with dispensable("the record of a finding"):
                self._explainer.notice_padding(decide(seen), seen)
            return None
        seen.read_request(self.find)
        verdict = decide(seen, self._id_reuse(seen))
        with dispensable("the record of a finding"):
            return verdict._replace(label=self._explainer.explain(verdict, seen))
        return verdict

    def notice_no_text(
        self, step: StepState, site: Site, request_id: str, value: int, tokenizer_size: int
    ) -> None:
        seen = Sighting(step, site, Finding.of_id(value, tokenizer_size), request_id, {})
        seen.client_id = self.client_id(request_id)
        self._explainer.notice_no_text(seen, tokenizer_size)

    def end(self, request_ids: Iterable[str]) -> None:
        """Note that in the steps that begin from now on, these ids name new requests."""
        for request_id in request_ids:
            if (use := self._uses.get(shortened(request_id))) is not None:
                use.ended_at = min(use.ended_at, next(serials))

    def find(self, request_id: str) -> Request | None:
        with dispensable("the look-up of a request"):
            return self._find_request(request_id)
        return None

    def client_id(self, request_id: str) -> str:
        request = self.find(request_id)
        return request.client_id if request else request_id

    def _id_reuse(self, seen: Sighting) -> int:
        if seen.request_id is None:
            return 0
        use = self._uses.get(request_id := shortened(seen.request_id))
        if use is None or seen.step.serial >= use.ended_at:
            with _id_uses_lock:
                number = _id_uses.get(request_id, -1) + 1
                if seen.site.role is Role.HIDDEN or (seen.request and seen.request.is_internal):
                    return number  # no incident begins with it
                _id_uses[request_id] = number
            use = self._uses[request_id] = _Use(number)
        return use.number
