"""The supervisor's end of a heartbeat, for engines that a test forks from another supervisor."""

import contextlib

from tokensan.tracer.write.heartbeat import Beat
from tokensan.tracer.write.supervisor_link import Receiver


class Heartbeats(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._receiver = self.enter_context(contextlib.closing(Receiver()))
        # Nothing listens on the port: an engine only asks whether one is set.
        self.variables = self._receiver.variables() | {"TOKENSAN_METRICS_PORT": "9464"}

    def take(self):
        """The beats that have come since the last call."""
        return [*filter(None, map(Beat.parse, self._receiver.receive()))]
