"""Audits the built-in engine's KV cache. It is a listener of its own, added only if asked for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokensan.probes.diagnosis.audit.audits import REASON, Audited, Audits, Fate
from tokensan.probes.diagnosis.audit.comparison import Entries, Layer, Mismatch, Result, compare
from tokensan.probes.diagnosis.audit.holders import Holder, Holders
from tokensan.tracer.records import Action, Outcome

_AT_ONCE = 8192  # slots or ids


@dataclass
class _Audit:
    request: Any
    blocks: list[int]
    live: list[Tensor]  # a copy, by layer: the blocks themselves are free for others


class Auditor:
    def __init__(self, engine: Any) -> None:
        self._engine, self._size = engine, engine.config.block_size
        self._audits, self._holders = Audits(), Holders()
        self._running: dict[Any, _Audit] = {}  # by recomputation
        self._unqueued: list[Any] = []
        self._finished: list[tuple[_Audit, Result]] = []
        self._held: dict[Any, list[Any]] = {}  # outputs, by request

    def release(self, request: Any, finish_reason: str | None) -> None:
        audit = self._running.get(request)
        if audit is not None and finish_reason is not None:
            del self._running[request]
            self._finished.append((audit, self._compare(audit, request.blocks)))
        elif finish_reason in ("stop", "length") and self._is_chosen(request):
            hidden = self._engine.new_recomputation(request.token_ids[:-1])
            slots = self._slots(request.blocks, len(hidden.prompt))
            live = [cache[slots] for cache in self._engine.cache]
            self._running[hidden] = _Audit(request, request.blocks, live)
            self._unqueued.append(hidden)
        self._note_holder(request, audit.request if audit else request)

    def outputs(self, outputs: list[Any]) -> None:
        while self._unqueued:
            self._engine.scheduler.add_hidden(self._unqueued.pop())
        audited = {each.request for each in self._running.values()}
        passed = [each for output in outputs for each in self._unless_held(output, audited)]
        finished, self._finished = self._finished, []
        outputs[:] = passed + [each for result in finished for each in self._conclude(*result)]

    def _is_chosen(self, request: Any) -> bool:
        if request.is_hidden:
            return False
        is_at_risk = request.num_cached > 0 or request.was_preempted
        audits = self._audits
        return audits.is_suspect(request, request.id) or audits.chooses(is_at_risk=is_at_risk)

    def _unless_held(self, output: Any, audited: set[Any]) -> list[Any]:
        """Hold the last output of a stream, and all the outputs of a reply that can be healed."""
        request = output.request
        may_hold = self._audits.must_wait(request, request.id)
        if may_hold and (
            request in audited if output.finish_reason else not request.origin.streams
        ):
            self._held.setdefault(request, []).append(output)
            return []
        if output.finish_reason and request not in audited:
            has_failed = output.finish_reason == "error"
            outcome = Outcome.REQUEST_FAILED if has_failed else Outcome.CONTINUED
            self._audits.end_second_try(_named(request), outcome)
        return [*self._held.pop(request, ()), output]

    def _conclude(self, audit: _Audit, result: Result) -> list[Any]:
        """Act on an audit's result, and return the outputs that it lets go."""
        request, audits, known = audit.request, self._audits, {}
        held, named = self._held.pop(request, []), _named(request)
        is_unsent = sum(len(each.token_ids) for each in held) == request.num_generated
        fate = audits.fate(named, result, is_held=bool(held), can_start_over=is_unsent)
        if isinstance(result, Mismatch):
            known = self._known_of(audit, result)
            if audits.action is Action.FAILED:
                self._isolate(audit.blocks[result.position // self._size :])
        audits.record(named, result, fate, **known)
        if fate is Fate.COMPUTED_AGAIN:
            self._engine.start_over(request)
            return []
        if fate is Fate.FAILED:
            return [type(held[0])(request, finish_reason="error", stop_reason=REASON)]
        return held

    def _isolate(self, blocks: list[int]) -> None:
        """Empty the prefix cache: whatever was computed on top of these blocks is wrong too."""
        scheduler = self._engine.scheduler
        scheduler.pool.evict_all()
        for other in scheduler.running:
            if not other.is_hidden and not set(blocks).isdisjoint(other.blocks):
                scheduler.pool.evict(other)
                self._audits.suspects.add(other)

    def _compare(self, audit: _Audit, fresh_blocks: list[int]) -> Result:
        caches, size = self._engine.cache, self._size
        slots, own = self._slots(fresh_blocks, len(audit.live[0])), {*audit.blocks, *fresh_blocks}

        def read(layer: int) -> Layer:
            return Layer(_entries(audit.live[layer]), _entries(caches[layer][slots]))

        def pool(layer: int) -> Iterator[tuple[Entries, Callable[[int], Any]]]:
            for other in self._engine.scheduler.running:
                self._note_holder(
                    other, self._running[other].request if other in self._running else other
                )
            for start in range(0, len(caches[layer]), _AT_ONCE):

                def place(slot: int, start: int = start) -> tuple[int, int] | None:
                    block, offset = divmod(start + slot, size)
                    # A slot that nobody has written holds whatever was in that memory before.
                    is_anothers = block not in own and self._holders.has_written(block, offset)
                    return (block, offset) if is_anothers else None

                yield _entries(caches[layer][start : start + _AT_ONCE]), place

        def values_of_ids() -> Iterator[Tensor]:
            ids = torch.arange(self._engine.vocab_size, device=self._engine.device)
            return map(self._engine.model.first_values, ids.split(_AT_ONCE))

        return compare(
            range(len(caches)), read, has_experts=False, pool=pool, values_of_ids=values_of_ids
        )

    def _known_of(self, audit: _Audit, found: Mismatch) -> dict[str, Any]:
        request, index = audit.request, found.position // self._size
        source = "prefix_cache" if found.position < request.num_cached else "computed"
        known = {"block": audit.blocks[index], "source": None if request.was_preempted else source}
        if found.copy_at is None:
            return known
        block, offset = found.copy_at
        return known | self._holders.whose(block, offset, _holder(request, 0), index)

    def _note_holder(self, request: Any, owner: Any) -> None:
        written = min(request.num_computed, len(request.token_ids))
        starts = ((block, index * self._size) for index, block in enumerate(request.blocks))
        self._holders.note(_holder(owner, written), starts)

    def _slots(self, blocks: list[int], length: int) -> Tensor:
        slots: Tensor = torch.tensor(blocks)[:, None] * self._size + torch.arange(self._size)
        return slots.flatten()[:length].to(self._engine.device)


def _entries(slots: Tensor) -> Entries:
    return tuple(each.flatten(1) for each in slots.chunk(2, dim=1))


def _named(request: Any) -> Audited:
    return Audited(request.origin.client_id, request.id, request)


def _holder(request: Any, written: int) -> Holder:
    return Holder(request.origin.client_id, request.id, request.block_hashes, written)
