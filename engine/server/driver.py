"""Drives the engine on a thread of its own, for front ends that live on an event loop."""

import asyncio
import functools
import logging
import queue
import threading
from collections.abc import AsyncIterator, Callable, Sequence

from tokensan.engine.core import Engine
from tokensan.engine.errors import EngineDead, QueueFull
from tokensan.engine.sampling.params import SamplingParams
from tokensan.engine.scheduling.request import Origin, Output, Request

logger = logging.getLogger(__name__)


class Stream:
    """The outputs of the requests made for one call, with the index of each."""

    def __init__(self, requests: list[Request], abort: Callable[[str], None]) -> None:
        self.requests = requests
        self.arrivals: asyncio.Queue[Output | EngineDead] = asyncio.Queue()
        self._unfinished = {request.id: index for index, request in enumerate(requests)}
        self._abort = abort

    async def __aiter__(self) -> AsyncIterator[tuple[int, Output]]:
        while self._unfinished:
            output = await self.arrivals.get()
            if isinstance(output, EngineDead):
                raise output
            index = self._unfinished[output.request.id]
            if output.finish_reason:
                del self._unfinished[output.request.id]
            yield index, output

    def abort(self) -> None:
        for request_id in self._unfinished:
            self._abort(request_id)


class Driver:
    """Every method is for the event loop. The engine's thread only takes commands."""

    def __init__(self, engine: Engine, on_death: Callable[[], None]) -> None:
        self.engine = engine
        self.death: EngineDead | None = None
        self._on_death = on_death
        self._loop = asyncio.get_running_loop()
        self._streams: dict[str, Stream] = {}
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine")
        self._thread.start()

    @property
    def num_requests(self) -> int:
        return len(self._streams)

    async def check_health(self) -> None:
        """Raise `EngineDead` if no request can be served."""
        if self.death is not None:
            raise self.death

    async def submit(
        self, prompts: Sequence[str | list[int]], params: SamplingParams, n: int, origin: Origin
    ) -> Stream:
        """Start `n` samples of each prompt, or raise and start none."""

        def build() -> list[Request]:  # tokenizing and compiling a grammar can be slow
            seeds = [None if params.seed is None else params.seed + i for i in range(n)]
            return [
                self.engine.new_request(prompt, params.model_copy(update={"seed": seed}), origin)
                for prompt in prompts
                for seed in seeds
            ]

        self._check_room(len(prompts) * n)
        stream = Stream(await asyncio.to_thread(build), self._abort)
        self._check_room(len(stream.requests))
        for request in stream.requests:
            self._streams[request.id] = stream
            self._commands.put(functools.partial(self.engine.scheduler.add, request))
        return stream

    def abort_client(self, client_id: str) -> None:
        for stream in set(self._streams.values()):
            if stream.requests[0].origin.client_id == client_id:
                stream.abort()

    async def stop(self) -> None:
        self._commands.put(None)
        await asyncio.to_thread(self._thread.join)

    def _check_room(self, count: int) -> None:
        if self.death is not None:
            raise self.death
        config = self.engine.config
        if len(self._streams) + count > config.max_num_seqs + config.max_queued_requests:
            raise QueueFull(f"the queue is full: it holds {config.max_queued_requests} requests")

    def _abort(self, request_id: str) -> None:
        self._commands.put(functools.partial(self.engine.scheduler.abort, request_id))

    def _run(self) -> None:
        try:
            while self._obey():
                if outputs := self.engine.step():
                    self._loop.call_soon_threadsafe(self._deliver, outputs)
        except BaseException as error:
            logger.exception("the engine has stopped")
            self._loop.call_soon_threadsafe(self._die, error)

    def _obey(self) -> bool:
        """Run the commands that have come, waiting for one if there is nothing else to do."""
        must_wait = not self.engine.is_busy
        while must_wait or not self._commands.empty():
            if (command := self._commands.get()) is None:
                return False
            command()
            must_wait = False
        return True

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            request = output.request
            self._streams[request.id].arrivals.put_nowait(output)
            if output.finish_reason:
                del self._streams[request.id]
            if output.finish_reason == "error":
                logger.error("request %r failed: %s", request.origin.client_id, output.stop_reason)

    def _die(self, error: BaseException) -> None:
        # The error's text stays in the log: it may be about another client's request.
        self.death = EngineDead(f"the engine has stopped ({type(error).__name__})")
        for stream in set(self._streams.values()):
            stream.arrivals.put_nowait(self.death)
        self._streams.clear()
        self._on_death()
