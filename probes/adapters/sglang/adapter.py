"""Follows SGLang's scheduler loop: its start, its arrivals, and each step's launch and delivery."""

import contextlib
import dataclasses
import functools
import weakref
from array import array
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from cachetools import FIFOCache

from tokensan.probes import (
    STOP_REASON_PREFIX,
    Adapter,
    Batch,
    Call,
    Event,
    Policy,
    Probe,
    Site,
    Stage,
    Stamp,
    Step,
    Verdict,
    contained,
    current_policy,
)
from tokensan.probes.adapters.sglang import (
    checks,
    health,
    hidden_requests,
    kv,
    offline,
    origins,
    quarantine,
    ranks,
    results,
    routes,
    weight_changes,
)
from tokensan.probes.adapters.sglang.audit import auditor
from tokensan.probes.adapters.sglang.kv import srt
from tokensan.probes.adapters.sglang.requests import may_overflow, misfit_of_embeds, text_of
from tokensan.probes.adapters.sglang.scheduler import Launch, Port
from tokensan.probes.attaching.patching import announce, attach
from tokensan.probes.pytorch.embeddings.layers import name_layers
from tokensan.tracer.policies import Stake
from tokensan.tracer.records import Action
from tokensan.tracer.settings import settings
from tokensan.tracer.write.writer import say

_check_results = contained("a step's results", results.check)
_SHARED_KV = Site(Event.KV_MISMATCH, "Scheduler.process_batch_result")
_INHERITED = dict.fromkeys(("position", "length", "layer", "error", "block", "owner"))
_PROMPT = Site(Event.PROMPT, "Scheduler._add_request_to_queue")


class Guard:
    """The guard of this process's scheduler."""

    def __init__(self, scheduler: Any) -> None:
        port = self.port = Port(scheduler)
        self.scheduler, self.vocab_size = scheduler, scheduler.model_config.vocab_size
        self.agreed_policy = self.sent_policy = current_policy()
        self.extreme: weakref.WeakSet[Any] = weakref.WeakSet()  # requests that may overflow
        self.weights = weight_changes.follow(scheduler)
        algorithm = scheduler.spec_algorithm
        drafts_blocks = algorithm.is_dflash_family() or algorithm.is_dspark() or algorithm.is_dfly()
        self.drafts_a_tree = not (algorithm.is_none() or drafts_blocks)
        self.has_draft_model = self.drafts_a_tree and not algorithm.is_ngram()
        found = ADAPTER.coverage()
        modes = _observed_modes(port, drafts_blocks)
        self.only_observes = bool(modes)
        self.of_sharers: list[Verdict] = []  # in the step that is being delivered
        self.verdicts: FIFOCache[int, list[Verdict]] = FIFOCache(port.steps.maxsize)
        is_copy = port.parallel.attn_tp_rank > 0 or port.parallel.attn_cp_rank > 0
        is_first = not is_copy and port.parallel.pp_rank == 0
        self.proposes_policy = is_first and "control messages" in found.attached
        notes = [f"with {mode}, prompts are guarded and steps only observed" for mode in modes]
        if _verifies_in_graphs(port) and not modes:
            say("SGLang's post-verify graphs are used only under the policy `trace`")
        records = not is_copy and port.parallel.pp_rank == port.parallel.pp_size - 1
        lacking = [auditor.UNKNOWN] * (not {*found.attached} >= _FOR_RECOMPUTING)
        obstacles = [*modes, *lacking, *origins.unclear_rows(scheduler)]
        port.origins.set_up(records=records, obstacles=obstacles)
        self.auditor: auditor.Auditor | None = None
        if settings().audit:
            start = contained("the start of the KV audit", auditor.start, auditor.UNKNOWN)
            audit = start(port, self._agreed_policy, [*modes, *lacking], records)
            if isinstance(audit, str):
                notes.append(f"with {audit}, no request's KV is audited")
            else:
                self.auditor = audit
        self.session = ADAPTER.session(
            port,
            port.runner.device,
            found=dataclasses.replace(found, can_repair=found.can_repair and not modes),
            unguarded=[*notes, *_unguarded(port)],
            audits=True,
            model=port.model,
            max_requests=port.runner.req_to_token_pool.size,
            vocab_size=self.vocab_size,
            find_request=port.find,
            steps_in_flight=port.parallel.pp_size + 1,
            max_sampled_width=scheduler.server_args.speculative_num_draft_tokens or 1,
            decodes=scheduler.is_generation,
            is_copy=not records,
        )

    @functools.cached_property
    def groups(self) -> list[Any]:
        """Return the ranks that must agree on verdicts. The scheduler has none yet at the start."""
        return [] if self.only_observes else ranks.groups_of(self.scheduler)

    def admits(self, req: Any) -> bool:
        misfit = misfit_of_embeds(req, self.scheduler.model_config.hidden_size)
        if misfit and self.agreed_policy is not Policy.TRACE:
            self.scheduler._reject_bad_request(req, STOP_REASON_PREFIX + misfit)
            return False
        if self.scheduler.is_generation and may_overflow(req):
            self.extreme.add(req)
        self.port.reqs[req.rid] = self.port.arriving = req
        # A copy: the next pipeline stage is sent the same array, and must act on it alike.
        text = text_of(req, self.scheduler.tokenizer)
        ids = text[:]
        try:
            self.session.check_prompt(_PROMPT, req.rid, ids, self.vocab_size, self._next_stamp())
        finally:
            self.port.arriving = None
        if ids != text and not _keeps_its_ids(req):
            columns = zip(req.origin_input_ids, text, ids, strict=True)
            repaired = array("q", [given if old == new else new for given, old, new in columns])
            req.origin_input_ids = repaired
            if req.multimodal_inputs is None:
                req.origin_input_ids_unpadded = repaired
        return not req.finished()

    @contextlib.contextmanager
    def launching(self, call: Call) -> Iterator[None]:
        batch, is_decode = call["batch"], call["batch"].forward_mode.is_decode()
        with contextlib.ExitStack() as inside:
            # A step's buffer must be set up in the order of the stream that checks its ids.
            with self._forward_stream():
                step = inside.enter_context(self._new_step(batch, is_decode))
                if self.weights.are_in_doubt:
                    unreported = step.repair or not is_decode
                    self.weights.before_step(step, step.memo.reqs if unreported else ())
                if is_decode and self.has_draft_model:
                    is_chain = self.scheduler.server_args.speculative_eagle_topk == 1
                    step.begin_drafter(step.device, decoding=is_chain)
            if self.port.origins.open:
                inside.enter_context(self.port.origins.launching(batch))
            yield

    @contextlib.contextmanager
    def delivering(self, call: Call) -> Iterator[None]:
        batch, port = call["batch"], self.port
        verdicts = self._agreed_verdicts(batch, call["result"])
        step = port.steps[batch.forward_iter]
        outside, port.delivering, step.memo.result = port.delivering, step.memo, call["result"]
        try:
            verdicts = [_prepare(self, verdict, batch) or verdict for verdict in verdicts]
            verdicts += self.of_sharers
            with self.session.delivery(step, verdicts):
                yield
            if self.auditor is not None:
                self.auditor.after_delivery()
        finally:
            port.delivering, step.memo.result, self.of_sharers = outside, None, []

    def prepare(self, verdict: Verdict, batch: Any) -> Verdict:
        """Do for a verdict what the ledger leaves to the engine, and return it for the ledger."""
        port, request_id = self.port, verdict.request_id or ""
        recomputed = []
        for sharer in port.isolate(verdict, batch) if verdict.needs_quarantine else ():
            if port.retry(sharer) is not None:
                recomputed.append(sharer)
            elif not verdict.saw_nan:  # a NaN would fail it anyway
                self._condemn(port.steps[batch.forward_iter], sharer, verdict)
        is_spoilt = verdict.spoils_step and request_id not in port.delivering.retried
        if is_spoilt and port.is_running(request_id):
            port.evict(request_id)
            if port.retry(request_id) is None:
                return verdict._replace(action=Action.FAILED, stake=Stake.ONLY_TOKEN)
            recomputed.append(request_id)
        for each in recomputed:
            self.session.note_recomputed(each, self.scheduler.forward_ct)
        return verdict

    def _condemn(self, step: Step, request_id: str, cause: Verdict) -> None:
        """Fail a request that holds the KV of a faulty step, and cannot be computed again."""
        kind = "wrong_token" if cause.replaced_input else "unknown"
        mismatch = _INHERITED | {"source": "prefix_cache", "kind": kind}
        if verdict := step.condemn_late(_SHARED_KV, request_id, kv_mismatch=mismatch):
            self.of_sharers.append(verdict)

    def withhold_from_grammars(self, call: Call) -> None:
        """A verify step has grammars read the tokens of the step before it, ahead of delivery."""
        verdicts = self._agreed_verdicts(call["batch"], call["result"])
        launch = self.port.steps[call["batch"].forward_iter].memo
        if launch is not self.port.delivering:
            unfit = (each for each in verdicts if each.action is Action.FAILED or each.spoils_step)
            launch.hidden.update(each.request_id for each in unfit)

    def own_verdicts(self, batch: Any, result: Any) -> list[Verdict]:
        step = self.port.steps[batch.forward_iter]
        self._wait_for(result)
        if self.groups and not step.findings.is_clean():
            # A drafter's findings are read a step late, but a step that one spoils cannot wait.
            self.session.read(step)
            step.findings.read(step, lambda site: site.event == checks.DRAFTS.event)
        _check_results(step, self.scheduler, batch, result)
        verdicts, reqs = self.session.collect(step), self.port.reqs
        return [each for each in verdicts if not _is_hidden(reqs.get(each.request_id or ""))]

    def hide_rows(self, call: Call) -> None:
        batch = call["batch"]
        if hidden := self.port.steps[batch.forward_iter].memo.hidden:
            rows = zip(call.result, batch.reqs, strict=True)
            call.result = [is_live and req.rid not in hidden for is_live, req in rows]

    def settle(self, call: Call) -> None:
        self.port.settle(call["running_batch"], call["last_batch"])

    def settle_early(self, call: Call) -> None:
        """A request that is to be retracted may be in no batch, so SGLang takes itself for idle.

        It would then let a client flush the cache, and free the request's slots a second time.
        """
        self.port.settle(self.scheduler.running_batch, self.scheduler.last_batch)

    def propose_policy(self, call: Call) -> None:
        """Send a switch with the requests, so that every rank takes it in the same step."""
        if self.proposes_policy and (policy := current_policy()) is not self.sent_policy:
            call["local_reqs"], call.memo = [*(call["local_reqs"] or ()), policy], policy

    def note_policy_sent(self, call: Call) -> None:
        if call.memo is not None and call.result:  # SGLang may skip a round of receiving
            self.sent_policy = call.memo

    def take_messages(self, call: Call) -> None:
        messages, recomputations = call["recv_reqs"], self.port.recomputations
        if messages or hidden_requests.ALL or recomputations.held:
            for policy in (each for each in messages if isinstance(each, Policy)):
                self.agreed_policy = policy
            call["recv_reqs"] = [each for each in messages if not isinstance(each, Policy)]
            call["recv_reqs"] = recomputations.make_way(call["recv_reqs"])

    def _agreed_verdicts(self, batch: Any, result: Any) -> list[Verdict]:
        """Whatever goes wrong on this rank, it takes its part in the exchange, and only once."""
        if batch.forward_iter not in self.verdicts:
            own = _own_verdicts(self, batch, result) or []
            self.verdicts[batch.forward_iter] = ranks.agree(own, self.groups)
        return self.verdicts[batch.forward_iter]

    def _agreed_policy(self) -> Policy:
        return self.agreed_policy

    def _next_stamp(self) -> Stamp:
        return Stamp(self.scheduler.forward_ct + 1, self.agreed_policy.value)

    def _new_step(self, batch: Any, is_decode: bool) -> Step:
        rids, stamp = [req.rid for req in batch.reqs], self._next_stamp()
        # An idle rank's steps, under data-parallel attention, show nothing of the probes.
        step = self.session.step(rids, stamp=stamp, is_decode=is_decode if rids else None)
        step.memo = Launch(
            dict(zip(rids, batch.reqs, strict=True)), self.vocab_size, self.drafts_a_tree
        )
        step.memo.may_overflow = bool(self.extreme) and not self.extreme.isdisjoint(batch.reqs)
        self.port.steps[stamp.number] = step
        # Logprobs are gathered by every row's id, so then none may go unchecked.
        if not is_decode and batch.chunked_req in batch.reqs and not batch.return_logprob:
            row = batch.reqs.index(batch.chunked_req)
            step.batch = Batch(rids, discarded=[each == row for each in range(len(rids))])
            step.memo.discarded = torch.arange(len(rids), device=step.device) == row
        if step.watched:
            step.expect(self._stages(is_decode))
        return step

    def _stages(self, is_decode: bool) -> Iterator[Stage]:
        parallel = self.port.parallel
        yield Stage.OUTPUT
        if self.drafts_a_tree or self.scheduler.spec_algorithm.is_none():
            yield Stage.INPUTS
            if parallel.pp_rank == 0:
                yield Stage.EMBEDDING
        if self.scheduler.is_generation and parallel.pp_rank == parallel.pp_size - 1:
            yield from (Stage.LOGITS, Stage.SAMPLED)
        if is_decode and self.drafts_a_tree and parallel.pp_size == 1:
            yield Stage.DRAFTS
            if self.has_draft_model:
                yield Stage.DRAFTER_EMBEDDING

    def _forward_stream(self) -> Any:
        overlaps = srt("managers.scheduler").get_schedule().launches_before_result
        return self.scheduler.forward_stream_ctx if overlaps else contextlib.nullcontext()

    def _wait_for(self, result: Any) -> None:
        """Make the wait that SGLang is about to make for a step's tokens."""
        if (copy_done := getattr(result, "copy_done", None)) is not None:
            copy_done.synchronize()
        elif self.session.device.type != "cpu":
            self.scheduler.device_module.current_stream().synchronize()


_own_verdicts = contained("a step's verdicts", Guard.own_verdicts)
_prepare = contained("a faulty step's KV", Guard.prepare)


def _keeps_its_ids(req: Any) -> bool:
    """A refused turn stays as it is, so that a session cannot go on from its substitute."""
    return bool(req.finished())


def _is_hidden(req: Any) -> bool:
    return req is not None and req in hidden_requests.ALL


def _observed_modes(port: Port, drafts_blocks: bool) -> list[str]:
    """Return the modes in use in which a repair could not be followed by its request's failure."""
    module = srt("managers.scheduler")
    modes = {
        "pipeline parallelism": port.parallel.pp_size > 1,
        "disaggregation": module.get_disagg().disaggregation_mode != "null",
        "a diffusion model": port.scheduler.server_args.dllm_algorithm is not None,
        "a drafter of the DFlash family": drafts_blocks,
        "verification in a graph": _verifies_in_graphs(port)
        and "verification in a graph" not in ADAPTER.coverage().attached,
    }
    return [mode for mode, is_on in modes.items() if is_on]


def _verifies_in_graphs(port: Port) -> bool:
    return getattr(port.scheduler.draft_worker, "_post_verify_graphs", None) is not None


def _unguarded(port: Port) -> Iterator[str]:
    for pool in (name for runner in port.runners() for name in kv.unknown_pools(runner)):
        yield f"a NaN's KV is not zeroed: the layout of {pool} is not known"


_guard: Guard | None = None


def _start(call: Call) -> Step:
    """Start before any graph is captured, so that the checks inside graphs are captured too."""
    global _guard
    if _guard is None or _guard.scheduler is not call["self"]:
        _guard = Guard(call["self"])
    return _guard.session.dummy


def _hook(method: Callable[[Guard, Call], Any]) -> Callable[[Call], Any]:
    return lambda call: _guard and method(_guard, call)


def _check_arrivals(add_to_queue: Callable[..., None]) -> Callable[..., None]:
    admits = contained(_PROMPT.function, Guard.admits, default=True)
    rekey = contained("a request's cache key", lambda guard, req: guard.port.quarantine.rekey(req))

    def probed(self: Any, req: Any, is_retracted: bool = False, *args: Any, **kwargs: Any) -> None:
        if _guard is None or is_retracted or admits(_guard, req):
            if _guard is not None:
                rekey(_guard, req)
            add_to_queue(self, req, is_retracted, *args, **kwargs)

    return probed


def attach_to_layers(module: ModuleType) -> None:
    ADAPTER.attach()
    name_layers(getattr(module, checks.LAYER, ()))


def attach_to_scheduler(module: ModuleType) -> None:
    ADAPTER.attach()
    attach(ADAPTER.probes, module)
    if "start" in (found := ADAPTER.coverage()).missing:  # then no `Guard` will say so
        announce(ADAPTER.name, found, ["no step is checked, and no request is named or failed"])


_SCHEDULER, _PARTS = "sglang.srt.managers.scheduler", "sglang.srt.managers.scheduler_components"
_RESULTS, _PROCESSOR = f"{_PARTS}.batch_result_processor", "SchedulerBatchResultProcessor"

# fmt: off
ADAPTER = Adapter("SGLang", [
    Probe("start", _SCHEDULER, "Scheduler.init_all_cuda_graphs", around=_start, essential=True,
          needs=("get_parallel", "get_disagg", "get_schedule")),
    Probe("prompts", _SCHEDULER, "Scheduler._add_request_to_queue", ("req", "is_retracted"),
          wrap=_check_arrivals, essential=True, needs=("Scheduler._reject_bad_request",)),
    Probe("launch", _SCHEDULER, "Scheduler.run_batch", ("batch",),
          around=_hook(Guard.launching), essential=True),
    Probe("delivery", _SCHEDULER, "Scheduler.process_batch_result", ("batch", "result"),
          around=_hook(Guard.delivering), essential=True,
          needs=("FINISH_ABORT", "RequestRetirer.abort")),
    Probe("withheld rows", _RESULTS, f"{_PROCESSOR}._rows_still_in_batch", ("batch",),
          after=_hook(Guard.hide_rows), essential=True),
    Probe("grammars", _RESULTS, f"{_PROCESSOR}.resolve_output_ids", ("result", "batch"),
          before=_hook(Guard.withhold_from_grammars)),
    Probe("scrubbing and retries", _SCHEDULER, "Scheduler.get_next_batch_to_run",
          ("running_batch", "last_batch"), before=_hook(Guard.settle), essential=True,
          needs=("RequestRetirer.retract", "Scheduler.still_in_batch")),
    Probe("retries before a flush", _SCHEDULER, "Scheduler.ingest_requests",
          before=_hook(Guard.settle_early), essential=True),
    Probe("retries in a pause", _SCHEDULER, "Scheduler.pause_generation",
          after=_hook(Guard.settle_early)),
    Probe("control messages", _SCHEDULER, "Scheduler.process_input_requests", ("recv_reqs",),
          before=_hook(Guard.take_messages)),
    Probe("policy broadcast", f"{_PARTS}.request_receiver",
          "SchedulerRequestReceiver.recv_requests", ("local_reqs",),
          before=_hook(Guard.propose_policy), after=_hook(Guard.note_policy_sent)),
    *hidden_requests.PROBES,
    *quarantine.PROBES,
    *weight_changes.PROBES,
    *checks.PROBES,
    *results.PROBES,
    *offline.PROBES,
    *routes.PROBES,
    *health.PROBES,
], scheduler=lambda port: port)
# fmt: on
_FOR_RECOMPUTING = {"control messages", *(each.name for each in hidden_requests.PROBES)}
