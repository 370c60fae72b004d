"""The gauge of a stalled engine, worked out from its heartbeats at each scrape."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tokensan.tracer.write.heartbeat import BEAT_SECONDS, Beat

_SILENT_SECONDS = 3 * BEAT_SECONDS
_HELP = "Seconds since the last step while requests wait, or since the engine froze. Otherwise 0."


@dataclass
class _Engine:
    name: str
    process: psutil.Process
    moved: float  # when it last ran a step or had no requests
    heard: float = 0
    is_waiting: bool = False

    def age(self, now: float) -> float:
        # A frozen engine cannot say that requests have come, so its silence counts even if idle.
        is_stalled = self.is_waiting or now - self.heard > _SILENT_SECONDS
        return now - self.moved if is_stalled else 0

    @property
    def is_alive(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE
        return False


class Stalls(Collector):
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._engines: dict[tuple[int, int], _Engine] = {}
        self._lock = threading.Lock()  # scrapes come on other threads

    def hear(self, beat: Beat) -> None:
        now, key = self._clock(), (beat.pid, beat.number)
        with self._lock, contextlib.suppress(psutil.Error):  # the process may have ended since
            if beat.is_last:
                self._engines.pop(key, None)
                return
            if key not in self._engines:
                self._forget_the_dead()
                self._engines[key] = _Engine(beat.engine, psutil.Process(beat.pid), now)
            engine = self._engines[key]
            engine.heard, engine.is_waiting = now, beat.is_waiting
            if not beat.is_waiting:
                engine.moved = now

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the greatest age among each kind of engine's replicas."""
        ages: dict[str, float] = {}
        with self._lock:
            self._forget_the_dead()
            for engine in self._engines.values():
                ages[engine.name] = max(ages.get(engine.name, 0), engine.age(self._clock()))
        gauge = GaugeMetricFamily("tokensan_last_step_age_seconds", _HELP, labels=["engine"])
        for name, age in ages.items():
            gauge.add_metric([name], age)
        yield gauge

    def _forget_the_dead(self) -> None:
        self._engines = {key: each for key, each in self._engines.items() if each.is_alive}
