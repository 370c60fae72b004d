"""One engine step, and the checks that an adapter can make in it.

No check reads a device tensor on the host. Each repairs in place as the step's policy says; what
it found is reported at once on the direct path, and at `Guard.collect` on the device path.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tokensan.kernels.guard.board import WINDOW, Finding, Health, Repair, window_start
from tokensan.kernels.guard.interface import Pass, Rows, Sampled
from tokensan.probes.guard.sites import Batch, Site
from tokensan.tracer.policies import Policy
from tokensan.tracer.settings import settings

if TYPE_CHECKING:
    from tokensan.probes.guard.session import Guard

_REPAIRS = {Policy.TRACE: Repair.NONE, Policy.CLAMP: Repair.CLAMP}
_ONE_A_REQUEST = Rows()
_NO_BATCH = Batch()


class Step:
    def __init__(
        self, guard: Guard, buffer: int, policy: Policy, number: int | None, watched: bool = False
    ) -> None:
        self._guard = guard
        self.buffer = buffer
        self.policy = policy
        # `assert` repairs too: the error is raised on the host, never by a device-side assert.
        self.repair = _REPAIRS.get(policy, Repair.REPLACE)
        self.number = number
        self.watched = watched
        self.ran: set[Site] = set()  # if it is watched
        self.is_collected = False
        self.batch = _NO_BATCH
        self.logits_width = 0
        self.own_fields: dict[Site, dict[str, Any]] = {}  # for a site's record, should it have one
        self.recovered: dict[int, tuple[Site, Finding]] = {}  # bad candidates, by row
        self.sampled: dict[int, Finding] = {}

    def check_inputs(self, site: Site, ids: Tensor, bound: int, rows: Rows) -> None:
        """Flat ids on their way into a model, whose lookups are then told apart by `rows.ends`."""
        role = Pass.DRAFTER if site.drafter else Pass.TARGET
        self._guard.launch(self, "check_ids", site, ids, bound, rows, layout_role=role)

    def begin_drafter(self, device: torch.device, *, decoding: bool = False) -> None:
        """Count the lookups that follow as the drafter's, so that none of them fails a request.

        They name no request until `check_inputs` has seen the drafter's inputs. `decoding` is for
        its later passes, which have one id for each request and then padding.
        """
        requests = len(self.batch.request_ids) if decoding else 0
        self._guard.on(device).launch(self, "begin_drafter", requests)

    def check_ids(self, site: Site, ids: Tensor, bound: int, rows: Rows = _ONE_A_REQUEST) -> None:
        """Ids between the sampler and a model: [requests], [requests, drafts] or flat."""
        self._guard.launch(self, "check_ids", site, ids, bound, rows)

    def observe_ids(self, site: Site, ids: Tensor, bound: int, rows: Rows) -> None:
        """Like `check_ids`, with no repair. At the event RECOVERED they are candidates: a bad one
        is a fault only if `check_sampled` then finds it in use, and is reported as its origin."""
        self._guard.launch(self, "check_ids", site, ids, bound, rows, repair=False)

    def scan_logits(self, logits: Tensor, *, last: bool = True, first_row: int = 0) -> None:
        """Logits as the sampler sees them: each request's last row, or those that verify drafts."""
        if settings().logits:
            self.logits_width = logits.shape[-1]
            device = self._guard.on(logits.device)
            device.launch(self, "scan_logits", logits, last=last, first_row=first_row)

    def check_sampled(self, site: Site, ids: Tensor, bound: int, sampled: Sampled) -> None:
        """The sampler's [requests, width] output: the one place where a row may be cut."""
        self._guard.launch(self, "check_sampled", site, ids, bound, sampled)

    def check_lookup(self, site: Site, ids: Tensor, bound: int) -> Tensor:
        """Ids of any shape about to be embedded. Returns safe ones and leaves `ids` alone."""
        self.own_fields.setdefault(site, {}).update(shape=ids.shape, dtype=ids.dtype)
        flat = ids if ids.dim() == 1 else ids.reshape(-1)
        owned = self is not self._guard.calls
        safe: Tensor = self._guard.launch(self, "check_lookup", site, flat, bound, owned=owned)
        return ids if safe is flat else safe.view(ids.shape)

    def check_host_ids(
        self,
        site: Site,
        request_id: str | None,
        ids: list[int],
        bound: int,
        padding: Sequence[int] = (),
        **own_fields: Any,
    ) -> bool:
        """One request's live ids in a host list, repaired in place. Returns whether any was bad.

        `padding` is the rest of their row, which the record shows too.
        """
        if not ids or (min(ids) >= 0 and max(ids) < bound):
            return False
        bad = [column for column, value in enumerate(ids) if not 0 <= value < bound]
        finding = Finding(
            row=-1,
            bad_ids=len(bad),
            column=bad[0],
            value=ids[bad[0]],
            bound=bound,
            health=Health.UNSEEN,
            start=0,
            length=len(ids),
            drafts=-1,
            sequence_length=-1,
            owned_rows=0,
            low=min(ids),
            high=max(ids),
            window=(*ids, *padding)[window_start(bad[0]) :][:WINDOW],
        )
        for column in bad if self.repair is not Repair.NONE else ():
            ids[column] = self.replacement(ids[column], bound)
        self._guard.report(self, site, finding, request_id, own_fields)
        return True

    def replacement(self, value: int, bound: int) -> int:
        """The id that a repair puts in a bad one's place."""
        return min(max(value, 0), bound - 1) if self.repair is Repair.CLAMP else 0
