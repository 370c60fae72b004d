"""Decides what each step computes, and turns what it sampled into outputs.

It may plan a step while the last one is in flight. It then counts placeholders for the tokens to
come, as if every draft were accepted, and takes back the surplus when the result arrives.
"""

import math
from collections import deque

from tokensan.engine.config import EngineConfig
from tokensan.engine.hooks import Hooks
from tokensan.engine.scheduling.blocks import BlockPool
from tokensan.engine.scheduling.plan import Plan, Result, Work
from tokensan.engine.scheduling.request import Output, Request


class Scheduler:
    def __init__(self, config: EngineConfig, num_blocks: int, hooks: Hooks) -> None:
        self.pool = BlockPool(num_blocks, config.block_size, config.enable_prefix_caching)
        self.requests: dict[str, Request] = {}  # all that have not ended
        self.running: list[Request] = []
        self.num_preemptions = 0
        self._config = config
        self._hooks = hooks
        self._waiting: deque[Request] = deque()
        self._released: list[str] = []
        self._outputs: list[Output] = []
        self._delivered: dict[str, int] = {}
        self._steps = 0

    def add(self, request: Request) -> None:
        self.requests[request.id] = request
        self._waiting.append(request)

    def add_hidden(self, request: Request) -> None:
        """Queue a request first. It gives no output, and leaves the prefix cache alone."""
        request.is_hidden, request.cacheable = True, False
        self.requests[request.id] = request
        self._waiting.appendleft(request)

    def schedule(self) -> Plan | None:
        """Running requests first, oldest first; then waiting ones, while there is room."""
        work: list[Work] = []
        budget = self._config.max_num_batched_tokens
        preemptions = self.num_preemptions
        for request in self.running:  # which shrinks from its end as requests are preempted
            if not budget:
                break
            if len(request.token_ids) + request.num_placeholders >= request.max_length:
                continue  # the step in flight may be its last
            while (share := self._share(request, budget)) is None:
                self.preempt(youngest := self.running[-1])
                if youngest is request:
                    break
            if share is not None:
                work.append(share)
                budget -= share.num_tokens + share.max_drafts
        while budget and self.num_preemptions == preemptions and (share := self._admit(budget)):
            work.append(share)
            budget -= share.num_tokens + share.max_drafts
        if not work:
            return None
        self._steps += 1
        released, self._released = self._released, []
        return Plan(self._steps, work, released)

    def update(self, plan: Plan, results: list[Result]) -> None:
        self._delivered = {}
        self._hooks.before_delivery(self)
        for work, result in zip(plan.work, results, strict=True):
            if work.request.id in self.requests:
                self._settle(work, result)
        self._hooks.after_delivery(self)

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        self._hooks.outputs(outputs)
        return outputs

    def preempt(self, request: Request) -> None:
        """Take a running request's blocks. It keeps its tokens, and computes their KV again."""
        self._stop_running(request, None)
        self._waiting.appendleft(request)
        request.was_preempted = True
        self.num_preemptions += 1

    def retry(self, request_id: str) -> int | None:
        """Preempt a request and discard its steps in flight. Return the last step's number."""
        request = self.requests.get(request_id)
        if request is None or request not in self.running:
            return None
        request.steps_to_discard = request.steps_in_flight
        self.preempt(request)
        return self._steps

    def abort(self, request_id: str) -> None:
        if request := self.requests.get(request_id):
            self._finish(Output(request, finish_reason="abort"))

    def fail(self, request_id: str, reason: str) -> None:
        """End one request with finish reason `error`. No token still in flight reaches it."""
        if request := self.requests.get(request_id):
            self._finish(Output(request, finish_reason="error", stop_reason=reason))

    def evict(self, request_id: str) -> None:
        """Keep a request's KV, which may not be what its ids say, from being reused."""
        if request := self.requests.get(request_id):
            self.pool.evict(request)

    def is_running(self, request_id: str) -> bool:
        return request_id in self.requests

    def delivered(self, request_id: str) -> int:
        """Return how many tokens of the latest step the request took."""
        return self._delivered.get(request_id, 0)

    def progress(self) -> list[tuple[str, int, bool]]:
        """Return the id, the output tokens and the end of each request that the step served."""
        served = (output for output in self._outputs if output.token_ids)
        return [
            (each.request.id, each.request.num_generated, bool(each.finish_reason))
            for each in served
        ]

    def _admit(self, budget: int) -> Work | None:
        if not self._waiting or len(self.running) >= self._config.max_num_seqs:
            return None
        request = self._waiting[0]
        if request.steps_in_flight:
            return None  # preempted so lately that it has yet to hear its last tokens
        cached = request.num_computed = self.pool.take_prefix(request)
        # Room for all its tokens, or it would only be preempted part of the way through them.
        if not self.pool.grow(request, len(request.token_ids) + self._config.num_drafts):
            self.pool.release(request)
            return None
        if not request.num_generated:
            request.num_cached = cached
        self.running.append(self._waiting.popleft())
        return self._share(request, budget, is_new=True)

    def _share(self, request: Request, budget: int, *, is_new: bool = False) -> Work | None:
        """Return the request's next work, or None if there are no blocks for it."""
        length = len(request.token_ids) + request.num_placeholders
        start = request.num_computed
        count = min(length - start, budget)
        samples = start + count == length
        drafts = 0
        if samples and count == 1 and not is_new:
            drafts = min(self._config.num_drafts, budget - 1, request.max_length - length - 1)
        # A drafter writes KV beyond the target's last position.
        if not self.pool.grow(request, start + count + drafts + self._config.num_drafts):
            return None
        request.num_computed += count + drafts
        request.num_placeholders += (1 + drafts) * samples
        request.steps_in_flight += 1
        token_ids = list(request.token_ids) if is_new else None
        return Work(request, start, count, drafts, samples, list(request.blocks), token_ids)

    def _settle(self, work: Work, result: Result) -> None:
        request = work.request
        request.steps_in_flight -= 1
        if request.steps_to_discard:
            request.steps_to_discard -= 1
            request.num_placeholders -= (1 + work.max_drafts) * work.samples
            return
        if work.samples and not result.token_ids:
            self._fail_for_want_of_a_token(request, result.top_logit)
            return
        output = Output(request)
        if work.samples:
            request.num_placeholders -= 1 + work.max_drafts
            request.num_computed -= 1 + work.max_drafts - len(result.token_ids)
            request.num_drafted += result.num_drafts
            request.num_accepted += len(result.token_ids) - 1
        for token in result.token_ids:
            output.token_ids.append(token)
            output.finish_reason, output.stop_reason = request.append(token)
            if output.finish_reason:
                break
        output.logprobs = result.logprobs[: len(output.token_ids)]
        self._delivered[request.id] = len(output.token_ids)
        if request.blocks:
            self.pool.offer(request, min(result.end, len(request.token_ids)))
        if output.finish_reason:
            self._finish(output)
        elif output.token_ids:
            output.text = request.text.take(final=False)
            self._outputs.append(output)

    def _fail_for_want_of_a_token(self, request: Request, top_logit: float) -> None:
        """Fail a request that got no token: to try again would give the same empty row."""
        if top_logit == -math.inf:
            cause = "the request's constraints masked every logit"
            request.is_at_fault = True
        elif math.isfinite(top_logit):
            cause = "the sampler returned no valid id"
        else:
            cause = "the logits held a NaN or an infinity"
            self.evict(request.id)
        self.fail(request.id, f"no token for output position {request.num_generated}: {cause}")

    def _finish(self, output: Output) -> None:
        request = self.requests.pop(output.request.id)
        if request in self.running:
            self._stop_running(request, output.finish_reason)
        else:
            self._waiting.remove(request)
        output.text = request.text.take(final=True)
        if not request.is_hidden:
            self._outputs.append(output)
        self._hooks.request_end(request, output.finish_reason)

    def _stop_running(self, request: Request, finish_reason: str | None) -> None:
        self._hooks.release(request, finish_reason)
        self.running.remove(request)
        self.pool.release(request)
        self._released.append(request.id)
