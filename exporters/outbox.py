"""A bounded queue of spans, and the thread that sends them, so that nobody waits on a collector.

The SDK's batch processor would do, but it neither tells what was lost nor keeps to a deadline at
exit on every version that vLLM allows.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable

from tokensan.exporters.destinations import Destination
from tokensan.exporters.spans import Span

BATCH_SIZE = 128  # far below gRPC's 4 MB a message
CAPACITY = 20_000  # spans: some 40 MB


class Outbox:
    """Spans that cannot be sent are given up, since the trace still has their records."""

    def __init__(self, destination: Destination, on_loss: Callable[[int, str], None]) -> None:
        self._destination = destination
        self._on_loss = on_loss  # takes a number of spans and the reason
        self._waiting: deque[Span] = deque()
        self._in_flight = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._send_for_ever, name="spans", daemon=True).start()

    def __len__(self) -> int:
        return len(self._waiting) + self._in_flight

    def put(self, spans: Iterable[Span]) -> None:
        """Takes all of an incident's spans, or none."""
        spans = list(spans)
        with self._changed:
            if len(self) < CAPACITY:
                self._waiting.extend(spans)
                self._changed.notify_all()
                return
        self._on_loss(len(spans), f"{self._destination} is not keeping up")

    def drain(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not len(self), timeout)
            left = len(self)
        if left:
            self._on_loss(left, f"{self._destination} did not take all spans before the exit")

    def _send_for_ever(self) -> None:
        send = self._connect()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                self._in_flight = min(len(self._waiting), BATCH_SIZE)
                batch = [self._waiting.popleft() for _ in range(self._in_flight)]
            try:
                send(batch)
            except Exception as error:
                self._on_loss(getattr(error, "lost", None) or len(batch), str(error))
            with self._changed:
                self._in_flight = 0
                self._changed.notify_all()

    def _connect(self) -> Callable[[list[Span]], None]:
        try:
            from tokensan.exporters.collector import Collector  # slow to import, hence here

            return Collector(self._destination).send
        except Exception as error:
            reason = str(error)
        self._on_loss(0, reason)
        return lambda batch: self._on_loss(len(batch), reason)
