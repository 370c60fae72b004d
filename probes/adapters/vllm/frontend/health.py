"""Makes `/health` fail while the server is broken for everyone."""

import sys
import weakref
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from tokensan.probes import STOP_REASON_PREFIX, Call, Probe
from tokensan.probes.adapters.kit import health
from tokensan.probes.adapters.vllm.requests import INTERNAL

ATTRIBUTE = "tokensan_health"
_POOLING_TASKS = ("embed", "classify")


class Health(health.Health):
    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._engine = weakref.proxy(engine)
        self._hides_stats = False

    def note_outputs(self, outputs: Iterable[Any]) -> None:
        for each in outputs:
            has_result = each.new_token_ids or each.pooling_output is not None
            if has_result and not str(each.stop_reason).startswith(STOP_REASON_PREFIX):
                self.note_success()

    def _replicas(self) -> Iterable[int | None]:
        ranks = getattr(self._engine.engine_core, "engine_ranks_managed", ())
        return ranks if len(ranks) > 1 else [None]

    async def _is_paused(self) -> bool:
        return bool(await self._engine.is_sleeping() or await self._engine.is_paused())

    def _has_died(self) -> bool:
        return bool(self._engine.errored)

    async def _is_failed(self, text: str, request_id: str, replica: int | None) -> bool:
        engine, vllm = self._engine, sys.modules["vllm"]
        self._hide_stats()
        tokenizer = engine.renderer.tokenizer
        prompt = {"prompt_token_ids": tokenizer.encode(text) if tokenizer else [*text.encode()]}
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


def _start(call: Call) -> None:
    engine = call["self"]
    if not engine.model_config.is_encoder_decoder:  # it takes no prompt of text alone
        setattr(engine.output_processor, ATTRIBUTE, Health(engine))


def _guard_check(check_health: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
    async def probed(self: Any, *args: Any, **kwargs: Any) -> None:
        await check_health(self, *args, **kwargs)
        health = getattr(self.output_processor, ATTRIBUTE, None)
        if health is None:
            return
        await health.try_new_weights()
        if await health.fails():
            raise self.dead_error  # the one that vLLM's routes answer with 503

    return probed


_MODULE = "vllm.v1.engine.async_llm"
PROBES = [
    Probe("health", _MODULE, "AsyncLLM.__init__", after=_start, optional=True),
    Probe("health routes", _MODULE, "AsyncLLM.check_health", wrap=_guard_check, optional=True),
]
