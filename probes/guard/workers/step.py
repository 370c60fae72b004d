"""One engine step, and the checks that an adapter can make in it.

No check reads a device tensor on the host. Each repairs in place as the step's policy says. What it
found is reported at once on the direct path, and at `Session.collect` on the device path.
"""

from __future__ import annotations

import functools
import math
import operator
import os
import sys
from array import array
from collections.abc import Iterable, MutableSequence, Sequence
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from tokensan.kernels.guard.board import WINDOW, Finding, Health, window_start
from tokensan.kernels.guard.interface import Pass, Rows, Sampled
from tokensan.probes.attaching.own_errors import AdapterError, dispensable
from tokensan.probes.guard.sites import Role, Site
from tokensan.probes.guard.verdict import Verdict
from tokensan.probes.guard.workers import planting
from tokensan.probes.guard.workers.findings import Findings
from tokensan.probes.guard.workers.step_state import StepState
from tokensan.tracer.policies import Policy
from tokensan.tracer.settings import settings

ID_TYPES = (torch.int32, torch.int64)
_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_ONE_A_REQUEST = Rows()
_ENDED_BY_PLACEHOLDER = Sampled()
_UNSEEN = Finding.of_row(Health.UNSEEN)
# Reading an enum's member takes a twentieth of a whole check's time.
_INPUT, _SAMPLED, _TARGET = Role.INPUT, Role.SAMPLED, Pass.TARGET

running: dict[int, Step] = {}  # the step that each thread is in
os.register_at_fork(after_in_child=running.clear)


def current_step() -> Step | None:
    """Return the step or dummy run that this thread is in, if any."""
    return running.get(get_ident())


class Step(StepState):
    """Inside `with step:`, embedding lookups count as the step's, and a crash is recorded.

    An engine that runs a step in several calls enters it once for each.
    """

    memo: Any = None  # for the adapter's own use
    awaits_sampled = False  # logits were scanned, and their ids are still to be checked
    ran: frozenset[int] = frozenset()  # if it is watched: the numbers of the sites that it passed
    expected: frozenset[str] = frozenset()

    def __init__(
        self,
        findings: Findings,
        device: torch.device,
        buffer: int,
        policy: Policy,
        number: int | None = None,
        is_call: bool = False,
    ) -> None:
        StepState.__init__(self, buffer, policy, number, is_call)
        self.findings = findings
        self.device = device
        self._outer: list[Step | None] = []
        findings.give_buffer(self)

    def __enter__(self) -> Step:
        self.findings.on(self.device).enter(self)  # a replayed graph runs no Python
        thread = get_ident()
        self._outer.append(running.get(thread))
        running[thread] = self
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (outer := self._outer.pop()) is None:
            running.pop(get_ident(), None)
        else:
            running[get_ident()] = outer
        if isinstance(error, Exception):
            with dispensable("the record of a crash"):
                self.findings.crashed(error)

    def check_inputs(
        self, site: Site, ids: Tensor, bound: int, rows: Rows = _ONE_A_REQUEST
    ) -> None:
        """Check a model's input ids. Its lookups then find each id's request by the same `rows`."""
        layout_role = Pass.DRAFTER if site.drafter else _TARGET
        self._launch("check_ids", site, _INPUT, ids, bound, rows, layout_role=layout_role)

    def begin_drafter(self, device: torch.device, *, decoding: bool = False) -> None:
        """Count the lookups that follow as the drafter's, so that none of them fails a request.

        They name no request until `check_inputs` has seen the drafter's inputs. `decoding` is for
        its later passes, which have one id for each request and then padding.
        """
        requests = len(self.batch.request_ids) if decoding else 0
        self.findings.on(device).launch(self, "begin_drafter", requests)

    def check_ids(self, site: Site, ids: Tensor, bound: int, rows: Rows = _ONE_A_REQUEST) -> None:
        """Check ids between the sampler and a model: [requests], [requests, drafts] or flat.

        Right after `scan_logits` they are the ids that were sampled from those logits.
        """
        if site.drafter or rows.all_drafts:
            self._launch("check_ids", site, Role.DRAFT, ids, bound, rows)
        elif rows is _ONE_A_REQUEST and (
            site.role is Role.SAMPLED or (site.role is None and self.awaits_sampled)
        ):
            self.check_sampled(site, ids, bound)
        else:
            self._launch("check_ids", site, Role.NEXT_TOKEN, ids, bound, rows)

    def observe_ids(self, site: Site, ids: Tensor, bound: int, rows: Rows = _ONE_A_REQUEST) -> None:
        """Look at candidates, such as recovered tokens, with no repair.

        A bad one is a fault only if `check_sampled` finds it in use, and is then named as origin.
        """
        self._launch("check_ids", site, Role.CANDIDATE, ids, bound, rows, repair=False)

    def scan_logits(
        self, logits: Tensor, *, last: bool = True, first_row: int = 0, repair: bool = False
    ) -> None:
        """Scan logits as the sampler sees them: each request's last row, or the drafts' rows.

        `repair` zeroes a broken row, for a sampler that would die of it.
        """
        if not isinstance(logits, Tensor) or logits.dim() != 2:
            raise AdapterError(f"scan_logits takes [rows, vocabulary] logits, not {_kind(logits)}")
        self.awaits_sampled = True
        if planting.pending and len(logits) == len(self.batch.request_ids):
            self._plant([planting.LOGITS], logits)
        if settings().logits:
            self.logits_width = logits.shape[-1]
            device = self.findings.on(logits.device)
            device.launch(
                self, "scan_logits", logits, last=last, first_row=first_row, repair=repair
            )

    def scan_model_logits(self, logits: Tensor, *, first_row: int = 0) -> None:
        """Scan all logits rows as the model gave them, in addition to `scan_logits`.

        Top-k can hide a model's NaN, and an extreme temperature would be blamed for it.
        """
        if settings().logits:
            device = self.findings.on(logits.device)
            device.launch(self, "scan_model_logits", logits, first_row=first_row)

    def check_hidden_states(self, site: Site, states: Tensor, ends: Tensor) -> None:
        """Look for NaN in a model's [tokens, width] output, in a step where some tokens have no
        live logits row. It fails no request, but has the KV of those tokens zeroed."""
        if settings().logits and states.dim() == 2 and states.dtype in _FLOAT_TYPES:
            sites = self.findings.sites
            number = sites.known.get((site, Role.HIDDEN))
            if number is None:
                number = sites.add(site, Role.HIDDEN, is_lookup=False)
            device = self.findings.on(states.device)
            if device.launch(self, "check_hidden_states", number, states, ends):
                self.findings.read(self)

    def check_result(
        self, site: Site, request_id: str, values: Tensor, *, may_be_masked: bool = False
    ) -> None:
        """Check numbers on the host that are about to go to a client, such as an embedding.

        With `may_be_masked`, as logprobs may, -inf is no fault.
        """
        if settings().logits and values.is_floating_point() and values.numel():
            low, high = map(float, torch.aminmax(values))
            if not high < math.inf or (low == -math.inf and not may_be_masked):
                self.findings.read_up_to(self)
                health = Health.MODEL_NAN if math.isnan(high) else Health.MODEL_INFINITE
                site = site._replace(role=Role.RESULT)
                self.findings.report(self, site, Finding.of_row(health), request_id, {})

    def condemn(self, site: Site, request_id: str, **own_fields: Any) -> None:
        """Report that the weights or the KV that a request is computed from are wrong."""
        self.findings.report(self, site._replace(role=Role.STATE), _UNSEEN, request_id, own_fields)

    def condemn_late(self, site: Site, request_id: str, **own_fields: Any) -> Verdict | None:
        """Do as `condemn` after the step's verdicts were collected, and return this one."""
        site = site._replace(role=Role.STATE)
        with self.findings.lock:
            return self.findings.judge.judge(self, site, _UNSEEN, request_id, own_fields)

    def check_sampled(
        self, site: Site, ids: Tensor, bound: int, sampled: Sampled = _ENDED_BY_PLACEHOLDER
    ) -> None:
        """Check the sampler's output, [requests] or [requests, width]. Only it can cut a row."""
        if isinstance(ids, Tensor) and ids.dim() == 1:
            ids = ids.unsqueeze(-1)
        self.awaits_sampled = False
        self._launch("check_sampled", site, _SAMPLED, ids, bound, sampled)

    def check_lookup(self, site: Site, ids: Tensor, bound: int, **own_fields: Any) -> Tensor:
        """Return ids that are safe to embed, in any shape, and leave `ids` as they are."""
        number = self.findings.sites.known.get((site, _INPUT))
        if number is None:
            number = self.findings.sites.add(site, Role.INPUT, is_lookup=True)
        own_fields["shape"], own_fields["dtype"] = ids.shape, ids.dtype
        self.own_fields[number] = self.own_fields[number + 1] = own_fields  # and the drafter's
        flat = ids if ids.dim() == 1 else ids.reshape(-1)
        device = self.findings.on(ids.device)
        safe: Tensor
        safe, found = device.launch(
            self, "check_lookup", number, flat, bound, owned=not self.is_call
        )
        if found:
            self.findings.read(self)
        return ids if safe is flat else safe.view(ids.shape)

    def check_host_ids(
        self,
        site: Site,
        request_id: str | None,
        ids: MutableSequence[int],
        bound: int,
        padding: Sequence[int] = (),
        **own_fields: Any,
    ) -> bool:
        """Check and repair one request's live ids in a list or array. Returns whether any was bad.

        `padding` is the rest of their row, which the record shows too.
        """
        if not isinstance(ids, list | array):
            raise AdapterError(f"check_host_ids takes a list, to repair in place, not {_kind(ids)}")
        if planting.pending and ids:
            self._plant(site[:2], [ids], request_ids=[request_id])
        if not ids or (min(ids) >= 0 and max(ids) < bound):
            return False
        bad = [column for column, value in enumerate(ids) if not 0 <= value < bound]
        finding = Finding.of_id(ids[bad[0]], bound)._replace(
            bad_ids=len(bad),
            column=bad[0],
            length=len(ids),
            low=min(ids),
            high=max(ids),
            window=(*ids, *padding)[window_start(bad[0]) :][:WINDOW],
        )
        site = site._replace(role=site.role or Role.HISTORY)
        self.findings.report(self, site, finding, request_id, own_fields)
        for column in bad if self.repair else ():
            ids[column] = self.replacement(ids[column], bound)
        return True

    def check_output(
        self,
        site: Site,
        request_ids: Sequence[str],
        rows: Sequence[list[int]],
        bound: int,
        tokenizer_size: int = sys.maxsize,
    ) -> None:
        """Check a whole step's output in Python lists, and notice ids that decode to no text."""
        ids: list[int] = functools.reduce(operator.iadd, rows, [])  # twice as fast as `chain`
        if not ids or (min(ids) >= 0 and max(ids) < min(bound, tokenizer_size)):
            return
        self.findings.read_up_to(self)  # so that a chain begins where its id was born
        for request_id, row in zip(request_ids, rows, strict=False):
            is_bad = self.check_host_ids(site, request_id, row, bound)
            if not is_bad and row and max(row) >= tokenizer_size:
                self.findings.judge.notice_no_text(self, site, request_id, max(row), tokenizer_size)

    def assign_rows(self, site: Site, request_ids: Sequence[str]) -> None:
        """Name the requests in the rows of a site that sees only a part of the batch."""
        self.own_rows[site[:2]] = request_ids

    def expect(self, stages: Iterable[str]) -> None:
        """Name the stages that this step has to pass, which is checked if it is `watched`."""
        self.expected = self.expected.union(stages)

    def _launch(
        self, check: str, site: Site, role: Role, ids: Tensor, bound: int, *args: Any, **kwargs: Any
    ) -> None:
        findings = self.findings
        number = findings.sites.known.get((site, role))
        if number is None:
            _validate(site, ids, bound)
            number = findings.sites.add(site, role, is_lookup=False)
        if self.watched:
            self.ran |= {number}
        if planting.pending:
            self._plant(site[:2], ids, getattr(args[0], "ends", None))
        device = findings.devices.get(ids.device) or findings.on(ids.device)
        if device.launch(self, check, number, ids, bound, *args, **kwargs):
            findings.read(self)

    def _plant(
        self,
        names: Sequence[Any],
        values: Any,
        ends: Tensor | None = None,
        request_ids: Sequence[str | None] = (),
    ) -> None:
        if self.number is not None:  # never in a warm-up
            request_ids, client_id = (
                request_ids or self.batch.request_ids,
                self.findings.judge.client_id,
            )
            planting.plant(names, values, request_ids, self.number, ends, client_id)


def _validate(site: Site, ids: Tensor, bound: int) -> None:
    """Refuse wrong arguments at a site's first check, so that later steps do not pay for it."""
    if not isinstance(site, Site):
        raise AdapterError(f"a check takes a `Site`, not {_kind(site)}")
    if not isinstance(ids, Tensor) or ids.dtype not in ID_TYPES or ids.dim() not in (1, 2):
        raise AdapterError(f"{site.function} must give 1-D or 2-D int32 or int64, not {_kind(ids)}")
    if bound < 1:
        raise AdapterError(f"{site.function} must give a bound of 1 or more, not {bound}")


def _kind(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of {value.dtype} and shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
