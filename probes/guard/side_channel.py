"""Carries verdicts to the scheduler from the ranks whose output the engine discards.

A local datagram socket with no file behind it, used only on a fault. Anyone on the host can see
its name, so a message must also hold a secret that only the engine's own processes are told.
"""

import hmac
import json
import secrets
import socket

from tokensan.probes.guard.verdict import Label, Verdict
from tokensan.tracer.policies import Stake
from tokensan.tracer.records import Action, Cause
from tokensan.tracer.write.writer import warn_once

# The kernel queues few datagrams, so one carries many verdicts.
_VERDICTS_A_MESSAGE = 128
_MAX_BYTES = 1 << 18
_MAX_MESSAGES_A_STEP = 1024
_SEND_SECONDS = 1.0


class Inbox:
    def __init__(self) -> None:
        name, secret = f"tokensan-{secrets.token_hex(8)}", secrets.token_hex(16)
        self.address = f"{name}/{secret}"
        self._secret = secret.encode()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.bind(f"\0{name}")

    def receive(self) -> list[Verdict]:
        verdicts = []
        for _ in range(_MAX_MESSAGES_A_STEP):
            try:
                secret, _, body = self._socket.recv(_MAX_BYTES).partition(b" ")
            except BlockingIOError:
                break
            if hmac.compare_digest(secret, self._secret):
                verdicts += [_decode(Verdict(*fields)) for fields in json.loads(body)]
        return verdicts


def send(address: str, verdicts: list[Verdict]) -> None:
    name, _, secret = address.partition("/")
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(_SEND_SECONDS)
            for start in range(0, len(verdicts), _VERDICTS_A_MESSAGE):
                part = verdicts[start : start + _VERDICTS_A_MESSAGE]
                body = json.dumps(part, default=lambda stake: stake.name)
                sender.sendto(f"{secret} {body}".encode(), f"\0{name}")
    except OSError:
        warn_once(
            "side channel",
            "warning: this rank cannot reach the scheduler; a bad id that no other rank sees is "
            "repaired and recorded, but does not fail its request",
        )


def _decode(sent: Verdict) -> Verdict:
    label = Label(*sent.label)
    return sent._replace(
        action=Action(sent.action),
        stake=Stake[str(sent.stake)],
        label=label._replace(cause=Cause(label.cause)),
    )
