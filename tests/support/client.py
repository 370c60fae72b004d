"""The tests' one HTTP client, for servers that they started on 127.0.0.1."""

import collections
import contextlib
import json
import random
import socket

import requests
import urllib3

PATIENCE = 400  # Seconds. Only a hang, never a slow machine, should use it up.
CUT_OFF = (OSError, urllib3.exceptions.HTTPError)  # No server is there, or it went away.
TIMED_OUT = (requests.ReadTimeout, urllib3.exceptions.ReadTimeoutError)

# Below those that the kernel hands out, and apart: SGLang also binds its own port + 233 to + 239.
_PORTS = range(10_000, 22_000, 20)
_claims = collections.deque()


def free_port():
    """A port for a server that binds it later. Its UDP twin is held, to keep other tests off it."""
    while len(_claims) > 50:
        _claims.popleft().close()
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        with claim, socket.socket() as probe, contextlib.suppress(OSError):
            claim.bind(("127.0.0.1", port))
            probe.bind(("127.0.0.1", port))
            _claims.append(claim.dup())
            return port
    raise OSError("no port is free")


def fetch(port, path, body=None, *, query=None, timeout=PATIENCE, **headers):
    """Sends a GET, or a POST of `body` as JSON unless it is bytes.

    Whatever its `status`, the response is an open file. Closing it hangs up.
    """
    with requests.Session() as session:
        session.trust_env = False  # No proxy.
        return session.request(
            "GET" if body is None else "POST",
            f"http://127.0.0.1:{port}{path}",
            params=query,
            data=body if isinstance(body, bytes | None) else json.dumps(body),
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity", **headers},
            timeout=(PATIENCE, timeout),
            stream=True,
        ).raw


def messages(response):
    """Yields the JSON of a whole reply, or of each event of a stream as it arrives."""
    lines = (line.removeprefix(b"data: ") for line in response)
    return (json.loads(line) for line in lines if line.startswith(b"{"))


def page(port, path, **query):
    """The text of a page, which is empty unless the server answers with status 200."""
    try:
        with fetch(port, path, query=query) as response:
            return response.read().decode() if response.status == 200 else ""
    except CUT_OFF:
        return ""
