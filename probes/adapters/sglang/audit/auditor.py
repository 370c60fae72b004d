"""Begins an audit as a request ends, and acts on its result."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from tokensan.probes import Adapter, Call, Policy, Probe, contained
from tokensan.probes.adapters.sglang import hidden_requests
from tokensan.probes.adapters.sglang.audit.copies import Cache, Copy
from tokensan.probes.adapters.sglang.audit.provenance import Provenance
from tokensan.probes.adapters.sglang.audit.replies import Replies
from tokensan.probes.adapters.sglang.health import is_a_health_check
from tokensan.probes.adapters.sglang.kv import srt
from tokensan.probes.adapters.sglang.scheduler import Port
from tokensan.probes.diagnosis.audit.audits import WHAT, Audited, Audits, Fate
from tokensan.probes.diagnosis.audit.comparison import Mismatch, Result, worst
from tokensan.tracer.records import Action, Outcome

UNKNOWN = "a version that tokensan does not know"


class _Audit(NamedTuple):
    req: Any
    length: int
    copy: Copy | None  # None if this rank failed to make it


class Auditor:
    def __init__(
        self, port: Port, cache: Cache, policy: Callable[[], Policy], *, records: bool
    ) -> None:
        self._port, self._scheduler, self._cache = port, port.scheduler, cache
        self._audits, self._replies = Audits(policy, records=records), Replies(port.scheduler)
        self._provenance = Provenance(cache, port.runner)
        self._open: dict[Any, _Audit] = {}  # by the hidden request
        self._compared: list[tuple[_Audit, Result]] = []  # in the step that is being delivered
        self._is_chosen: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        port.recomputations.before_weight_update = self._note_new_weights

    def note_arrival(self, call: Call) -> None:
        arrival = call["recv_req"]
        if (req := self._made_from(arrival)) is None:  # it was refused
            self._audits.end_second_try(Audited(arrival.rid, arrival.rid), Outcome.REQUEST_FAILED)
        elif req.session is None and not req.stream and not is_a_health_check(req):
            self._replies.arrivals[req] = arrival
            # SGLang sends a part of even such a reply now and then.
            if self._audits.must_wait(req, req.rid):
                self._replies.withhold(req)

    def before_output(self, call: Call) -> None:
        for req in call["reqs"]:
            if req.finished():
                self._choose(req)

    def before_release(self, call: Call) -> None:
        """A request's KV is whole here, and its last output may be either sent or yet to come."""
        req = call["req"]
        if req in self._open:
            del self._port.recomputations.running[req]
            if _is_aborted(req):  # maybe between steps, with no delivery to come
                self._give_up(req, "")
            else:
                self._compare(req)
        elif req not in hidden_requests.ALL:
            if self._choose(req):
                self._begin(req)
            if req.kv.holds_kv:
                self._provenance.remember(req)

    def after_release(self, call: Call) -> None:
        req = call["req"]
        if req.defer_output and self._is_chosen.get(req):
            audits = [*self._open.values(), *(audit for audit, _ in self._compared)]
            if any(each.req is req for each in audits):
                self._replies.hand_over(req)
            else:
                self._replies.send_now(req)

    def after_delivery(self) -> None:
        compared, self._compared = self._compared, []
        for audit, result in compared:
            known = contained(WHAT, self._known_of, {})(audit, result)
            self._act(audit.req, result, **known)

    def _made_from(self, arrival: Any) -> Any:
        """The port does not yet know a request that waits for its grammar."""
        known = self._port.reqs.get(arrival.rid)
        if known is not None and known.owner_list is not None:
            return known
        compiling = self._scheduler.grammar_manager.grammar_queue
        return next((each for each in compiling if each.rid == arrival.rid), None)

    def _choose(self, req: Any) -> bool:
        """Decide once whether a request that has ended is audited, and whether its reply waits."""
        if req not in self._is_chosen and req not in hidden_requests.ALL:
            self._is_chosen[req] = req.defer_output = False
            if self._is_wanted(req):
                self._is_chosen[req] = True
                if self._audits.must_wait(req, req.rid) and not req.finished_output:
                    self._replies.withhold(req)
        return self._is_chosen.get(req, False)

    def _is_wanted(self, req: Any) -> bool:
        audits = self._audits
        if _is_aborted(req):
            has_failed = getattr(req.finished_reason, "status_code", None) is not None
            outcome = Outcome.REQUEST_FAILED if has_failed else Outcome.CONTINUED
            audits.end_second_try(_named(req), outcome)
            return False
        if is_a_health_check(req):
            return False
        is_at_risk = req.cached_tokens > 0 or req.retraction_count > 0
        waiting = (each.length for each in self._open.values())
        if not (
            audits.is_suspect(req, req.rid)
            or audits.chooses(is_at_risk=is_at_risk, waiting=waiting)
        ):
            return False
        must_be_held = req in audits.suspects and req.beam_group is None
        if not req.kv.holds_kv or (self._is_blocked(req) and not must_be_held):
            self._act(req, None)
            return False
        return True

    def _is_blocked(self, req: Any) -> bool:
        obstacle = hidden_requests.obstacle(self._scheduler, req, _length(req))
        return bool(obstacle or self._port.recomputations.held)

    def _begin(self, req: Any) -> None:
        length = _length(req)
        if self._is_blocked(req):
            self._compared.append((_Audit(req, length, None), None))
            return
        copy = contained(WHAT, self._cache.copy)(req, length)
        hidden = self._port.recomputations.add(req, length, self._give_up)
        self._port.reqs[hidden.rid] = hidden
        self._open[hidden] = _Audit(req, length, copy)

    def _compare(self, hidden: Any) -> None:
        """Whatever goes wrong on this rank, it takes its part in the exchange."""
        audit = self._open.pop(hidden)
        results = self._port.on_every_rank(contained(WHAT, self._own_result)(audit, hidden))
        if None in results:  # it may have written a NaN
            self._port.quarantine.note_unpublished_nan(hidden)
        self._compared.append((audit, worst(results)))

    def _own_result(self, audit: _Audit, hidden: Any) -> Result:
        if audit.copy is None:
            return None
        pool = functools.partial(self._pool, audit.req)
        found = self._cache.compare(audit.copy, hidden, pool)
        if isinstance(found, Mismatch) and found.kind == "unknown":
            is_stale = self._provenance.is_older_than_weights(audit.req, audit.copy, found)
            return found._replace(kind="stale_weights") if is_stale else found
        return found

    def _pool(self, victim: Any, layer: int) -> Any:
        return self._provenance.pool(victim, self._clients_with_kv(), layer)

    def _clients_with_kv(self) -> list[Any]:
        live = self._port.live()
        return [each for each in live if each.kv.holds_kv and each not in hidden_requests.ALL]

    def _note_new_weights(self) -> None:
        contained(WHAT, self._provenance.note_new_weights)(self._clients_with_kv())

    def _give_up(self, hidden: Any, why: str) -> None:
        self._act(self._open.pop(hidden).req, None)

    def _known_of(self, audit: _Audit, found: Result) -> dict[str, Any]:
        if not isinstance(found, Mismatch) or audit.copy is None:
            return {}
        source = self._provenance.source_of(audit.req, audit.copy, found, self._clients_with_kv())
        return {"source": source, "owner": found.copy_at}

    def _act(self, req: Any, result: Result, **known: Any) -> None:
        audits, replies = self._audits, self._replies
        is_held, can_start_over = replies.is_awaited(req), replies.can_start_over(req)
        fate = audits.fate(_named(req), result, is_held=is_held, can_start_over=can_start_over)
        if isinstance(result, Mismatch) and audits.action is Action.FAILED:
            contained(WHAT, self._isolate)(req, result, fate)
        audits.record(_named(req), result, fate, **known)
        replies.let_go(req, fate)

    def _isolate(self, req: Any, found: Mismatch, fate: Fate) -> None:
        start = -1 if found.kind == "stale_weights" else found.position
        self._audits.suspects.update(self._port.quarantine.distrust(req, start, self._port.live()))
        if (session := req.session) is None:
            return
        if not session.streaming:
            if fate is Fate.FAILED:
                session.turns.pop(req.rid, None)
        elif fate is Fate.FAILED:  # SGLang has added the turn to the history, and cannot undo that
            closing = srt("managers.io_struct").CloseSessionReqInput(session_id=session.session_id)
            self._scheduler.session_controller.close(closing)
        elif turns := [each for each in self._port.live() if each.session is session]:
            self._audits.suspects.update(turns)
        else:
            self._scheduler.tree_cache.release_session(session.session_id)


def _named(req: Any) -> Audited:
    return Audited(req.rid, req.rid, req)


def _is_aborted(req: Any) -> bool:
    end = req.finished_reason
    return end is None or isinstance(end, srt("managers.scheduler").FINISH_ABORT)


def _length(req: Any) -> int:
    """Return how many tokens of a request that has ended have KV: all but its last."""
    return len(req.origin_input_ids) + max(len(req.output_ids_through_stop) - 1, 0)


def start(
    port: Port, policy: Callable[[], Policy], obstacles: list[str], records: bool
) -> Auditor | str:
    """Attach the audit's probes, which no other server pays for. Or return why not."""
    cache = Cache(port.runner, is_whole=port.parallel.tp_size == 1)
    modes = {
        "an embedding model": not port.scheduler.is_generation,
        "context parallelism": port.parallel.attn_cp_size > 1,
        "a KV cache in this layout": not cache.layers,
    }
    if mode := next(iter([*obstacles, *(each for each, is_on in modes.items() if is_on)]), None):
        return mode
    auditor = Auditor(port, cache, policy, records=records)
    adapter = Adapter(WHAT, _probes(auditor))
    adapter.attach()
    if adapter.coverage().missing:
        adapter.detach()
        return UNKNOWN
    return auditor


def _probes(auditor: Auditor) -> list[Probe]:
    scheduler, parts = "sglang.srt.managers.scheduler", "sglang.srt.managers.scheduler_components"
    # fmt: off
    return [
        Probe("arrivals", scheduler, "Scheduler._handle_generate_request", ("recv_req",),
              after=auditor.note_arrival,
              needs=("Scheduler.defer_response", "DeferredResponses._abort_response")),
        Probe("outputs", f"{parts}.output_streamer", "SchedulerOutputStreamer.stream_output",
              ("reqs",), before=auditor.before_output),
        Probe("releases", f"{parts}.request_retirer", "RequestRetirer.release", ("req",),
              before=auditor.before_release, after=auditor.after_release,
              needs=("RequestRetirer.settle_output",)),
    ]
    # fmt: on
