"""Carries to the supervisor heartbeats, and the records that the trace folder could not take."""

import contextlib
import errno
import os
import socket
import sys
import tempfile
from collections import deque

SUPERVISOR_VARIABLE = "TOKENSAN_SUPERVISOR"  # "key host address", set only by `tokensan run`
MAX_LINE_BYTES = 60_000 if sys.platform == "linux" else 2000
_BACKLOG = 4096


def is_supervised() -> bool:
    return SUPERVISOR_VARIABLE in os.environ


def is_supervised_on_this_host() -> bool:
    """Return whether the supervisor is here. Ray sends its variable to other hosts too."""
    return _supervisor()[1] == os.uname().nodename


def _supervisor() -> tuple[str, str, str]:
    key, host, address, *_ = (*os.environ.get(SUPERVISOR_VARIABLE, "").split(" ", 2), "", "")
    return key, host, address


def _socket_address(address: str) -> str:
    return "\0" + address[1:] if address.startswith("@") else address


class Receiver:
    def __init__(self) -> None:
        name = f"tokensan-{os.urandom(8).hex()}"
        # An abstract address needs no disk, which is the point. It has no permissions either, so a
        # datagram must start with a key that only the command's environment holds.
        abstract = sys.platform == "linux"
        self._address = f"@{name}" if abstract else os.path.join(tempfile.gettempdir(), name)
        self._key = os.urandom(16).hex()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(_socket_address(self._address))
        self._socket.setblocking(False)

    def variables(self) -> dict[str, str]:
        return {SUPERVISOR_VARIABLE: f"{self._key} {os.uname().nodename} {self._address}"}

    def fileno(self) -> int:
        return self._socket.fileno()

    def receive(self) -> list[bytes]:
        key = self._key.encode()
        lines = []
        with contextlib.suppress(BlockingIOError):
            for _ in range(_BACKLOG):
                datagram = self._socket.recv(len(key) + MAX_LINE_BYTES)
                if datagram.startswith(key):
                    lines.append(datagram[len(key) :])
        return lines

    def close(self) -> None:
        self._socket.close()
        if not self._address.startswith("@"):
            with contextlib.suppress(OSError):
                os.unlink(self._address)


class Sender:
    """Waits only if asked to. The kernel may queue as few as ten datagrams; the rest stay here."""

    def __init__(self) -> None:
        self.backlog: deque[bytes] = deque(maxlen=_BACKLOG)

    def send(self, line: bytes) -> bool:
        """Says whether there is a supervisor to take the line, now or later."""
        if not is_supervised():
            return False
        self.backlog.append(line)
        return self.flush()

    def flush(self, patience: float = 0) -> bool:
        if not self.backlog:
            return True
        key, _, address = _supervisor()
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.connect(_socket_address(address))
                channel.settimeout(patience)
                while self.backlog:
                    channel.send(key.encode() + self.backlog[0])
                    self.backlog.popleft()
        except (BlockingIOError, TimeoutError):
            pass
        except OSError as error:
            if error.errno != errno.ENOBUFS:  # the supervisor is dead, or on another host
                self.backlog.clear()
                return False
        return True
