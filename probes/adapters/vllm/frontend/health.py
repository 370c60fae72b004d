"""Makes `/health` fail while the server is broken for everyone.

Clients choose their prompts, so their failures prove nothing. After one, the front end sends two
short prompts of its own to each replica. The server is broken if the guard has to fail them all.
"""

import asyncio
import contextvars
import itertools
import secrets
import sys
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from tokensan.probes import STOP_REASON_PREFIX, Call, Probe, dispensable
from tokensan.probes.adapters.vllm.requests import INTERNAL
from tokensan.probes.guard.scheduling.health import announce_health

ATTRIBUTE = "tokensan_health"
_PROMPTS = ("Hello", "1 2 3")
_POOLING_TASKS = ("embed", "classify")
_SECONDS_BETWEEN_TRIALS = 1.0
_SECONDS_TO_WAIT = 0.8  # for a trial, in a call of `/health`. Kubernetes allows it one second


class Health:
    def __init__(self, engine: Any) -> None:
        self.is_in_doubt = False  # a request has failed, and none has got through since
        self.is_broken = False
        self._engine = weakref.proxy(engine)
        self._prefix = f"tokensan-health-{secrets.token_hex(8)}"
        self._trial: asyncio.Task[None] | None = None
        self._next_trial = 0.0
        self._hides_stats = False

    def note_failure(self, request_id: str) -> None:
        if not request_id.startswith(self._prefix):
            self.is_in_doubt = True
            self._start_trial()

    def note_outputs(self, outputs: Iterable[Any]) -> None:
        for each in outputs:
            has_result = each.new_token_ids or each.pooling_output is not None
            if has_result and not str(each.stop_reason).startswith(STOP_REASON_PREFIX):
                self._conclude(is_broken=False)

    async def fails(self) -> bool:
        if self.is_in_doubt:
            await asyncio.wait([self._start_trial()], timeout=_SECONDS_TO_WAIT)
        return self.is_broken

    def _start_trial(self) -> asyncio.Task[None]:
        if self._trial is None or self._trial.done():
            # In no HTTP call's context, or that call would be given the trial's error.
            self._trial = contextvars.Context().run(asyncio.create_task, self._try_prompts())
        return self._trial

    async def _try_prompts(self) -> None:
        await asyncio.sleep(self._next_trial - time.monotonic())
        with dispensable("the trial of the server's health"):
            try:
                await self._judge()
            except Exception:
                if not self._engine.errored:
                    raise
        self._next_trial = time.monotonic() + _SECONDS_BETWEEN_TRIALS

    async def _judge(self) -> None:
        engine = self._engine
        for replica, text in itertools.product(_replicas(engine), _PROMPTS):
            if not self.is_in_doubt or await engine.is_sleeping() or await engine.is_paused():
                return
            if not await self._is_failed(text, replica):
                self._conclude(is_broken=False)
        self._conclude(is_broken=self.is_in_doubt)

    async def _is_failed(self, text: str, replica: int | None) -> bool:
        engine, vllm = self._engine, sys.modules["vllm"]
        self._hide_stats()
        tokenizer = engine.renderer.tokenizer
        prompt = {"prompt_token_ids": tokenizer.encode(text) if tokenizer else [*text.encode()]}
        request_id = f"{self._prefix}-{secrets.token_hex(4)}"
        if engine.model_config.runner_type == "pooling":
            tasks = [each for each in await engine.get_supported_tasks() if each in _POOLING_TASKS]
            if not tasks:
                return False
            params = vllm.PoolingParams(task=tasks[0], extra_kwargs=dict(INTERNAL))
            replies = engine.encode(prompt, params, request_id)
        else:
            params = vllm.SamplingParams(temperature=0, max_tokens=1, extra_args=dict(INTERNAL))
            replies = engine.generate(prompt, params, request_id, data_parallel_rank=replica)
        try:
            *_, last = [each async for each in replies]
        except Exception as error:  # a pooling request has no finish reason
            if str(error.__cause__ or error).startswith(STOP_REASON_PREFIX):
                return True
            raise
        return isinstance(last.outputs, list) and last.outputs[0].finish_reason == "error"

    def _conclude(self, *, is_broken: bool) -> None:
        if is_broken != self.is_broken:
            announce_health(is_healthy=not is_broken)
        self.is_broken = self.is_in_doubt = is_broken

    def _hide_stats(self) -> None:
        """Keep the trials out of vLLM's request metrics."""
        if self._hides_stats:
            return
        self._hides_stats, processor, prefix = True, self._engine.output_processor, self._prefix

        def for_clients_only(update: Callable[..., None]) -> Callable[..., None]:
            def probed(state: Any, *args: Any, **kwargs: Any) -> None:
                if not state.request_id.startswith(prefix):
                    update(state, *args, **kwargs)

            return probed

        for name in ("_update_stats_from_output", "_update_stats_from_finished"):
            setattr(processor, name, for_clients_only(getattr(processor, name)))


def _replicas(engine: Any) -> Iterable[int | None]:
    """Return the data-parallel ranks that this front end sends requests to."""
    ranks = getattr(engine.engine_core, "engine_ranks_managed", ())
    return ranks if len(ranks) > 1 else [None]


def _start(call: Call) -> None:
    engine = call["self"]
    if not engine.model_config.is_encoder_decoder:  # it takes no prompt of text alone
        setattr(engine.output_processor, ATTRIBUTE, Health(engine))


def _guard_check(check_health: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
    async def probed(self: Any, *args: Any, **kwargs: Any) -> None:
        await check_health(self, *args, **kwargs)
        health = getattr(self.output_processor, ATTRIBUTE, None)
        if health is not None and await health.fails():
            raise self.dead_error  # the one that vLLM's routes answer with 503

    return probed


_MODULE = "vllm.v1.engine.async_llm"
PROBES = [
    Probe("health", _MODULE, "AsyncLLM.__init__", after=_start, optional=True),
    Probe("health routes", _MODULE, "AsyncLLM.check_health", wrap=_guard_check, optional=True),
]
